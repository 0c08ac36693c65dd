// Each tenant's backlog, share, budget and keys. A key that is not an admin's sees only its own.

import { get, post } from "./api.js";
import { button, input, onSubmit } from "./controls.js";
import { h } from "./dom.js";
import { amount, compact, count, percent, plural, utcDay } from "./format.js";
import { badge, card, empty, heading, loaded, table } from "./panels.js";
import { poll } from "./polling.js";
import { go, href } from "./router.js";
import { notify } from "./screen.js";

const ABOUT = "Share is the part of all tokens in this hour and the last.";
const MAX_ROWS = 200;
const WARNING_SHARE = 0.8;

const COLUMNS = [
  ["Tenant", "clipped", (t) => [t.name, " ", t.paused && badge("paused")]],
  ["Queued", "number", (t) => count(t.queued)],
  ["Running", "number wide", (t) => count(t.running)],
  ["Weight", "number wide", (t) => compact(t.weight)],
  ["Share", "number wide", (t) => percent(t.share)],
  ["Rate", "wide", (t) => t.rate],
  ["Budget left", "", (t) => t.budget && budgetLeft(t.budget)],
  ["Keys", "number wide", (t) => count(t.keys)],
  ["Actions", "", actions],
];

export function tenantsPage({ query }, signal) {
  const tenants = poll(signal, 2, () => get("v1/tenants"));
  const onsubmit = onSubmit(({ name }) => go(href("tenants", { name })));
  const search = input("name", query.name, { "aria-label": "Name", placeholder: "Find a tenant" });
  const draw = () => [
    heading("Tenants", ABOUT, h("form", { onsubmit }, search)),
    loaded(tenants, ({ data }) => list(data.filter((t) => t.name.includes(query.name ?? "")))),
  ];
  return { title: "Tenants", draw };
}

/** In order of name, so that a row never moves under the pointer. */
function list(tenants) {
  if (!tenants.length) return h("div.card", empty("No tenant has such a name", null, "search"));
  const isBusy = (t) => t.queued || t.running || t.paused;
  const shown = tenants.length > MAX_ROWS ? tenants.filter(isBusy).slice(0, MAX_ROWS) : tenants;
  const text = `${count(shown.length)} busy of ${count(tenants.length)}. Find others by name.`;
  const note = shown.length < tenants.length && h("span.aside.muted", text);
  return card("All tenants", note, table("Tenants", COLUMNS, shown, (t) => t.name));
}

function budgetLeft(budget) {
  const [format, unit] = budget.unit === "tokens" ? [compact, " tokens"] : [amount, ""];
  const isLow = budget.spent >= WARNING_SHARE * budget.amount;
  const tone = budget.left ? isLow && "tone-warn" : "tone-bad";
  return [
    h("span", { class: tone }, format(budget.left)),
    h("span.muted.wide", ` of ${format(budget.amount)}${unit}, until ${utcDay(budget.resets_at)}`),
  ];
}

function actions({ name: tenant, paused, queued, running }) {
  const resume = async () => notify((await post("v1/resume", { tenant })).message);
  return h(
    "div.actions.unwrapped",
    paused
      ? button("Resume", "resume", resume)
      : button("Pause", "pause", () => post("v1/pause", { tenant })),
    queued + running > 0 && button("Cancel all", "cancel", () => cancelAll(tenant), "danger"),
  );
}

async function cancelAll(tenant) {
  if (!confirm(`Cancel all unfinished requests and batches of ${tenant}?`)) return;
  let [reply, total] = [{ has_more: true }, 0];
  while (reply.has_more) {
    reply = await post("v1/requests/cancel", { tenant, all: true, cursor: reply.cursor });
    total += reply.count;
  }
  const missed = reply.intake_behind ? " Any that are still on Kafka were left out." : "";
  notify(`Cancelled ${plural(total, "request")}.${missed}`, missed ? "bad" : undefined);
}
