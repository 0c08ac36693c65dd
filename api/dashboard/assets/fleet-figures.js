// The fleet's headline figures, and what is wrong with the service as a whole.

import { h } from "./dom.js";
import { NONE, compact, count, duration, plural } from "./format.js";
import { callout, figures } from "./panels.js";
import { sum } from "./series.js";

export function fleetFigures(fleet, models) {
  const total = (valueOf) => sum(models, valueOf);
  const rate = (name) =>
    models.some((model) => model.rates) ? compact(total((m) => m.rates?.[name])) : NONE;
  const perSecond = (name) => [rate(name), h("small", "/s")];
  const replicas = models.flatMap((model) => model.replicas);
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  return figures(
    ["Queued", count(total((model) => model.queued)), longestWait(models)],
    ["Running", count(total((model) => model.running)), onKafka(fleet)],
    ["Throughput", perSecond("ending"), `${rate("arriving")} arriving a second`],
    ["Tokens", perSecond("tokens"), "prompts and answers"],
    [
      "Replicas",
      [count(ready), h("small", `of ${count(total((m) => m.desired_replicas))}`)],
      blocked(models, replicas),
    ],
  );
}

function longestWait(models) {
  const seconds = Math.max(0, ...models.map((model) => model.oldest_wait_seconds ?? 0));
  const paused = sum(models, (model) => model.paused);
  if (seconds) return `the oldest for ${duration(seconds)}`;
  return paused ? `${count(paused)} paused` : "nothing waits";
}

function onKafka({ intake_lag: lag }) {
  if (lag === null) return "Kafka's backlog is unknown";
  return lag ? `${count(lag)} more still on Kafka` : "intake is up to date";
}

function blocked(models, replicas) {
  const held = models.filter((model) => model.blocked_reason).length;
  if (held) return h("span.tone-warn", `${plural(held, "model")} held back`);
  const accelerators = sum(replicas, (replica) => replica.accelerators);
  return accelerators ? `on ${plural(accelerators, "accelerator")}` : "nothing is blocked";
}

export function problems(fleet) {
  const sentences = [
    ...fleet.problems.map((text) => ["bad", text]),
    ...fleet.pauses.map((p) => ["warn", pauseText(p)]),
  ];
  return (
    sentences.length > 0 &&
    h(
      "div.problems",
      sentences.map(([tone, text]) => callout(tone, withCode(text))),
    )
  );
}

function pauseText(pause) {
  const names = ["tenant", "model", "source", "batch"].filter((name) => pause[name]);
  const subject = names.map((name) => `${name} ${pause[name]}`).join(", ") || "all work";
  return `A pause on ${subject} holds ${plural(pause.unfinished, "request")}.`;
}

/** The service puts commands and settings in backticks. */
export const withCode = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
