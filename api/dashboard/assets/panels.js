// The pieces that pages are laid out with.

import { h } from "./dom.js";
import { NONE, asText, clip, count, instant, moment } from "./format.js";
import { icon } from "./icons.js";

const MAX_SHOWN_CHARACTERS = 200_000;
const TONES = {
  good: ["succeeded", "completed", "ready", "working"],
  busy: ["running", "in_progress", "finalizing", "starting", "scaling_up"],
  warn: [
    "expired",
    "cancelling",
    "draining",
    "paused",
    "waiting",
    "overloaded",
    "retrying",
    "no_accelerator",
  ],
  bad: ["failed", "stalled", "start_failed", "no_model", "no_workers", "no_replicas"],
};

export function heading(title, about, ...actions) {
  const words = h("div", h("h1", { tabindex: -1 }, title), about && h("p.about", about));
  return h("div.heading", words, h("div.actions", actions));
}

export function card(title, aside, ...content) {
  return h("section.card", { "aria-label": title }, h("header", h("h2", title), aside), content);
}

export function badge(state) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(state));
  return h("span.badge", { class: tone }, state.replaceAll("_", " "));
}

export function figures(...entries) {
  const figure = ([label, value, detail]) =>
    h("div.figure", h("dt", label), h("dd.value", value), h("dd.detail", detail));
  return h("dl.figures", entries.filter(Boolean).map(figure));
}

/** Entries without a value are left out. */
export function facts(...entries) {
  const fact = ([label, value]) => h("div", { key: label }, h("dt", label), h("dd", value));
  return h("dl.facts", entries.filter(([, value]) => value || value === 0).map(fact));
}

/** A column is `[title, classes, cell(row)]`. */
export function table(label, columns, rows, keyOf) {
  const titles = columns.map(([title, kind]) => h("th", { scope: "col", class: kind }, title));
  const cells = (row) =>
    columns.map(([, kind, cell]) => h("td", { class: kind }, cell(row) ?? NONE));
  const body = rows.map((row) => h("tr", { key: keyOf(row) }, cells(row)));
  return h(
    "div.scroll",
    h("table", { "aria-label": label }, h("thead", h("tr", titles)), h("tbody", body)),
  );
}

export function empty(title, advice, symbol = "empty") {
  return h("div.empty", icon(symbol), h("strong", title), h("p", advice));
}

export function callout(tone, ...content) {
  return h("div.callout", { class: tone }, icon("alert"), h("div", content));
}

/** Renders `show(data)` once the source has data, or else the reason that it has none. */
export function loaded(source, show) {
  if (source.error)
    return h("div", { role: "alert" }, empty("Can't show this", source.error.message, "alert"));
  return source.data ? show(source.data) : h("p.loading", { key: "loading" }, "Loading…");
}

export function time(value) {
  const date = new Date(value);
  return h("time", { datetime: date.toISOString(), title: instant(date) }, moment(date));
}

/** Long text is truncated, since megabytes of it make a browser slow. */
export function bounded(text) {
  const left = text.length - MAX_SHOWN_CHARACTERS;
  const note = left > 0 && h("span.muted", ` ${count(left)} more characters are not shown.`);
  return [clip(text, MAX_SHOWN_CHARACTERS), note];
}

const printed = new WeakMap();

export function json(title, value) {
  if (!printed.has(value)) printed.set(value, JSON.stringify(value, null, 2));
  return h(
    "details.json",
    h("summary", title),
    h("pre", { tabindex: 0 }, bounded(printed.get(value))),
  );
}

/** `hrefOf(key, value)` may make a link of each. */
export function tags(metadata, hrefOf = () => null) {
  const tag = ([key, value]) => {
    const href = hrefOf(key, value);
    return h(
      href ? "a.tag" : "span.tag",
      { href },
      h("span.muted", `${key}=`),
      clip(asText(value), 200),
    );
  };
  const entries = Object.entries(metadata ?? {});
  return entries.length ? h("span.tags", entries.map(tag)) : null;
}
