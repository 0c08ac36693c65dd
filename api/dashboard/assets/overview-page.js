// The fleet at a glance. A key that is not an admin's gets its own work instead.

import { get } from "./api.js";
import { batchTable, isOpen } from "./batch-parts.js";
import { select, switcher } from "./controls.js";
import { h } from "./dom.js";
import { fleetFigures, problems } from "./fleet-figures.js";
import { fleetModels } from "./fleet-models.js";
import { historyCharts } from "./history-charts.js";
import { card, empty, heading, loaded } from "./panels.js";
import { poll } from "./polling.js";
import { go, href } from "./router.js";
import { loadSavings, savings } from "./savings.js";

const RANGES = { "15m": 900, "1h": 3600, "6h": 21_600, "24h": 86_400, "7d": 604_800 };
const BATCHES_READ = 100;
const BATCHES_SHOWN = 5;

export function overviewPage(route, signal) {
  const { model } = route.query;
  const range = Object.hasOwn(RANGES, route.query.range) ? route.query.range : "15m";
  const asked = { seconds: RANGES[range], ...(model && { model }) };
  const fleet = poll(signal, 2, () => get("v1/fleet"));
  const history = poll(signal, range === "15m" ? 5 : 30, () => get("v1/fleet/history", asked));
  const batches = poll(signal, 3, () => get("v1/batches", { limit: BATCHES_READ }));
  const saved = poll(signal, 30, () => loadSavings(model));

  function draw() {
    const underWay = openBatches(batches.data?.data ?? []);
    if (fleet.error?.code === "admin_required")
      return [heading("Overview"), forTenants(), underWay];
    const controls = [
      modelFilter(route.query, fleet.data?.models ?? []),
      switcher("Range", route, "range", Object.keys(RANGES), range),
    ];
    return [
      heading("Overview", null, controls),
      loaded(fleet, (data) => forAdmins(data, history, route, underWay)),
      saved.data && savings(saved.data),
    ];
  }
  return { title: "Overview", draw };
}

function forAdmins(fleet, history, { query, models: names }, underWay) {
  const models = fleet.models.filter(({ name }) => !query.model || name === query.model);
  const charts = history.data ? historyCharts(history.data, names) : [];
  return [
    problems(fleet),
    fleetFigures(fleet, models),
    history.data ? h("div.pair", charts.slice(0, 2)) : h("div.card.awaited", loaded(history)),
    fleetModels(models, names),
    underWay,
    h("div.pair", charts.slice(2)),
  ];
}

function forTenants() {
  const link = (section) => h("a", { href: href(section) }, section);
  const advice = [
    "This key shows its own ",
    link("requests"),
    ", ",
    link("batches"),
    " and ",
    link("usage"),
    ".",
  ];
  return h("div.card", empty("The fleet needs an admin key", advice, "key"));
}

function modelFilter(query, models) {
  const onchange = (event) => go(href("", { ...query, model: event.target.value }));
  const choices = [["", "All models"], ...models.map(({ name }) => [name, name])];
  return h("form", select({ "aria-label": "Model", onchange }, choices, query.model));
}

function openBatches(batches) {
  const shown = batches.filter(isOpen).slice(0, BATCHES_SHOWN);
  const all = h("a.aside", { href: href("batches") }, "All batches");
  return shown.length > 0 && card("Batches under way", all, batchTable(shown));
}
