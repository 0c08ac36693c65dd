// When a request was accepted, started and ended, and how its time was split.

import { h } from "./dom.js";
import { hasEnded } from "./following.js";
import { duration, instant, plural, secondsBetween } from "./format.js";
import { placeInQueue } from "./request-list.js";

export function timeline(request) {
  const { created_at: created, started_at: started, finished_at: finished } = request;
  const waited = created && Math.max(0, secondsBetween(created, started ?? finished ?? undefined));
  const ran = started && Math.max(0, secondsBetween(started, finished ?? undefined));
  const share = (kind, seconds) =>
    seconds > 0 &&
    h("i", { class: kind, style: { width: `${(100 * seconds) / (waited + ran)}%` } });
  const steps = [
    step("Accepted", created, "done", waitNote(request, waited)),
    (started || !hasEnded(request)) &&
      step("Started", started, started && "busy", started && runNote(request, ran)),
    hasEnded(request)
      ? step(request.status, finished, request.status, `${duration(waited + ran)} in all`)
      : step("Ended"),
  ];
  return h(
    "div.timeline",
    h("div.progress", share("idle", waited), share("busy", ran)),
    h("ol", steps),
  );
}

function step(name, at, kind, note) {
  const when = at && h("time", { datetime: at }, instant(at));
  return h("li", { class: kind || "ahead" }, h("strong", name), when, note && h("p", note));
}

function waitNote(request, waited) {
  if (request.status === "pending") return "On Kafka, and not in the ledger yet";
  const place = request.paused_reason ?? placeInQueue(request);
  return [`Waited ${duration(waited)}`, place].filter(Boolean).join(". ");
}

function runNote({ attempts, status }, ran) {
  if (status === "queued") return `Queued again after ${plural(attempts, "attempt")}`;
  return `Ran ${duration(ran)}${attempts > 1 ? `, with ${attempts} attempts` : ""}`;
}
