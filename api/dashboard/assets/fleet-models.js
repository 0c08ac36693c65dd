// Each model's backlog and replicas, and why it is or is not moving.

import { swatch } from "./chart.js";
import { h } from "./dom.js";
import { withCode } from "./fleet-figures.js";
import { compact, count, duration } from "./format.js";
import { badge, callout, card, empty, table } from "./panels.js";
import { href } from "./router.js";
import { colourOf } from "./series.js";

const MAX_PIPS = 24;
const MAX_REPLICA_ROWS = 200;

const POOLS = [
  ["Pool", "", (pool) => pool.accelerator ?? "Needs no accelerator"],
  ["Ready", "number", (pool) => `${pool.ready} of ${pool.desired}`],
  ["Bounds", "number", (pool) => `${pool.min} to ${pool.max}`],
  ["Why", "prose", (pool) => withCode(pool.blocked_reason ?? pool.reason)],
];
const REPLICAS = [
  ["Replica", "mono", (replica) => replica.name],
  ["State", "", (replica) => badge(replica.state)],
  ["Host", "wide", (replica) => replica.host],
  ["Revision", "mono wide clipped", (replica) => replica.revision],
  ["In flight", "number", (replica) => count(replica.in_flight)],
  ["Note", "prose", replicaNote],
];
const TENANTS = [
  ["Tenant", "", (tenant) => tenant.tenant],
  ["Queued", "number", (tenant) => count(tenant.queued)],
  ["Running", "number", (tenant) => count(tenant.running)],
  ["Paused", "number", (tenant) => count(tenant.paused)],
  ["Longest wait", "number", (tenant) => duration(tenant.oldest_wait_seconds)],
];

export function fleetModels(models, names) {
  const none = !models.length && empty("No models", "Add one under “models” in the settings.");
  return card("Models", null, none || models.map((model) => modelRow(model, names)));
}

function modelRow(model, names) {
  const summary = h(
    "summary",
    h(
      "span.name",
      swatch(colourOf(model.name, names)),
      h("strong", model.name),
      badge(model.condition),
    ),
    h("span.why", withCode(model.explanation)),
    pips(model),
    measure("queued", count(model.queued)),
    measure("running", count(model.running)),
    measure("ending/s", compact(model.rates?.ending)),
    measure("to drain", duration(model.eta_seconds)),
  );
  return h(
    "div.model",
    { key: model.name },
    h("details", summary, modelDetails(model)),
    holdups(model),
  );
}

const measure = (label, value) => h("span.measure", h("b", value), h("span", ` ${label}`));

function pips({ replicas, desired_replicas: desired }) {
  const states = replicas.map((replica) => replica.state);
  const ready = states.filter((state) => state === "ready").length;
  const length = Math.min(Math.max(states.length, desired), MAX_PIPS);
  const row = Array.from({ length }, (_, index) => h("i", { class: states[index] }));
  return h(
    "span.replicas",
    h("span.pips", row),
    h("span", `${count(ready)} of ${count(desired)} ready`),
  );
}

/** Shown outside the collapsed section, so that they are never missed. */
function holdups({ explanation, blocked_reason: blocked, rollout_error: rollout }) {
  return [
    blocked && !explanation.includes(blocked) && callout("warn", withCode(blocked)),
    rollout && callout("bad", h("strong", "The new version does not start. "), withCode(rollout)),
  ];
}

function modelDetails({ name, pools, replicas, tenants }) {
  const troubledFirst = replicas.toSorted((a, b) => (a.state === "ready") - (b.state === "ready"));
  const left = replicas.length - MAX_REPLICA_ROWS;
  return h(
    "div.model-details",
    pools.length > 0 && table("Pools", POOLS, pools, (pool) => pools.indexOf(pool)),
    replicas.length > 0 &&
      table("Replicas", REPLICAS, troubledFirst.slice(0, MAX_REPLICA_ROWS), (r) => r.name),
    left > 0 && h("p.muted", `And ${count(left)} more replicas.`),
    tenants.length > 0 && table("Backlog by tenant", TENANTS, tenants, (tenant) => tenant.tenant),
    h("p", h("a", { href: href("requests", { model: name }) }, "Your requests to this model")),
  );
}

function replicaNote({ error, outdated, waiting_seconds: waited }) {
  if (error) return withCode(error);
  if (waited !== null) return `Has waited ${duration(waited)} for a node.`;
  return outdated ? "On earlier settings, until its successor is ready." : null;
}
