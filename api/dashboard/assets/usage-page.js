// Tokens and cost, from /v1/usage.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { switcher } from "./controls.js";
import { h } from "./dom.js";
import { amount, compact, count, day, minute, utcDay } from "./format.js";
import { card, empty, figures, heading, loaded, table } from "./panels.js";
import { poll } from "./polling.js";
import { byModel } from "./series.js";

const HOUR = 3_600_000;
const RANGES = {
  "24h": {
    period: "hour",
    step: HOUR,
    steps: 24,
    label: minute,
    when: (at) => `${day(at)}, ${minute(at)}`,
  },
  "7d": {
    period: "day",
    step: 24 * HOUR,
    steps: 7,
    label: utcDay,
    when: (at) => `${utcDay(at)}, UTC`,
  },
  "30d": {
    period: "day",
    step: 24 * HOUR,
    steps: 30,
    label: utcDay,
    when: (at) => `${utcDay(at)}, UTC`,
  },
};
const ENDINGS = ["succeeded", "failed", "cancelled", "expired"];
const MAX_ROWS = 500;
const MAX_BARS = 10_000;

const COLUMNS = [
  ["Tenant", "clipped", (row) => row.tenant],
  ["Model", "clipped", (row) => row.model],
  ["Requests", "number", (row) => count(row.requests)],
  ["Failed", "number wide", (row) => count(row.failed)],
  ["Tokens in", "number wide", (row) => count(row.input_tokens)],
  ["Cached", "number wide", (row) => count(row.cached_tokens)],
  ["Tokens out", "number wide", (row) => count(row.output_tokens)],
  ["Cost", "number", (row) => amount(row.cost)],
];

export function usagePage(route, signal) {
  const range = Object.hasOwn(RANGES, route.query.range) ? route.query.range : "24h";
  const usage = poll(signal, 15, () => load(RANGES[range]));
  const draw = () => [
    heading("Usage", null, switcher("Range", route, "range", Object.keys(RANGES), range)),
    loaded(usage, (data) => report(data, RANGES[range], route.models)),
  ];
  return { title: "Usage", draw };
}

async function load({ period, step, steps }) {
  const first = (Math.floor(Date.now() / step) - steps + 1) * step;
  const since = new Date(first).toISOString();
  const [groups, periods] = await Promise.all([
    get("v1/usage", { since, group_by: "tenant,model", limit: MAX_ROWS }),
    get("v1/usage", { since, group_by: `${period},model`, limit: MAX_BARS }),
  ]);
  return {
    groups,
    periods,
    times: Array.from({ length: steps }, (_, index) => first + index * step),
  };
}

function report({ groups, periods, times }, range, models) {
  if (!groups.total.requests)
    return h("div.card", empty("No usage in this range", "A request counts once it has ended."));
  const more =
    groups.has_more && h("span.aside.muted", `The first ${MAX_ROWS}. /v1/usage has the rest.`);
  const keyOf = (row) => JSON.stringify([row.tenant, row.model]);
  return [
    usageFigures(groups.total),
    tokenChart(periods.data, times, range, models),
    card("By tenant and model", more, table("Usage", COLUMNS, groups.data, keyOf)),
  ];
}

function usageFigures(total) {
  const unpriced = total.unpriced_tokens
    ? `${compact(total.unpriced_tokens)} tokens have no price`
    : "at the settings' prices";
  const endings = ENDINGS.filter((name) => total[name]).map((n) => `${count(total[n])} ${n}`);
  return figures(
    ["Requests", count(total.requests), endings.join(", ")],
    ["Tokens in", compact(total.input_tokens), `${compact(total.cached_tokens)} from the cache`],
    [
      "Tokens out",
      compact(total.output_tokens),
      `${compact(total.reasoning_tokens)} for reasoning`,
    ],
    ["Cost", amount(total.cost), unpriced],
  );
}

function tokenChart(groups, times, { period, step, steps, label, when }, models) {
  const rows = groups
    .filter((group) => group.model)
    .map((group) => ({ ...group, time: Date.parse(group.start) }));
  const ticks = times
    .filter((_, index) => index % Math.ceil(steps / 7) === 0)
    .map((at) => [at, label(at)]);
  const axis = {
    times,
    step,
    ticks,
    when,
    start: times[0] - step / 2,
    end: times.at(-1) + step / 2,
  };
  const series = byModel(rows, times, (row) => row.total_tokens, models);
  return chart({
    title: "Tokens",
    unit: `by ${period}`,
    kind: "bars",
    isWhole: true,
    series,
    ...axis,
  });
}
