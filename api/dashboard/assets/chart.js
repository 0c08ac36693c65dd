// A chart over time, with axes, a legend, and values under the pointer or the arrow keys.

import { h } from "./dom.js";
import { compact, moment } from "./format.js";
import { layersOf, marks } from "./marks.js";
import { card } from "./panels.js";
import { timeTicks, valueTicks } from "./scales.js";
import { redraw } from "./screen.js";

/** The title of the chart that is being read, and the time. */
let reading = null;

/**
 * `spec` has `title`, `unit`, `kind` ("lines", "areas" or "bars"), `start`, `end`, `step` and `times`
 * in milliseconds, and `series` of `{name, colour, values}`. `isWhole`, `ticks` and `when` are optional.
 */
export function chart(spec) {
  const body = spec.times.length
    ? plot(spec)
    : h("p.no-plot", "Nothing was recorded in this range yet.");
  return card(spec.title, [h("span.unit", spec.unit), legend(spec.series)], h("div.chart", body));
}

export const swatch = (colour) => h("span.swatch", { class: `colour-${colour}` });

function legend(series) {
  return h(
    "ul.legend",
    series.map(({ name, colour }) => h("li", swatch(colour), h("span", name))),
  );
}

function plot(spec) {
  const layers = layersOf(spec);
  const ticks = valueTicks(Math.max(0, ...layers.flatMap((layer) => layer.highs)), spec.isWhole);
  const x = (time) => rounded((100 * (time - spec.start)) / (spec.end - spec.start));
  const y = (value) => rounded(100 - (100 * value) / ticks.at(-1));
  const index = reading?.title === spec.title ? nearest(spec.times, reading.time) : null;
  const at = index !== null && x(spec.times[index]);
  const picture = h(
    "svg",
    { "aria-hidden": "true" },
    ticks.map((value) => valueTick(value, y)),
    h(
      "g.times",
      (spec.ticks ?? timeTicks(spec.start, spec.end)).map((tick) => timeTick(tick, x)),
    ),
    marks(spec, layers, x, y),
    index !== null && cursor(spec, layers, index, at, y),
  );
  return h("div.plot", reader(spec, index), picture, index !== null && tooltip(spec, index, at));
}

const rounded = (value) => Math.round(value * 100) / 100;

function valueTick(value, y) {
  const level = `${y(value)}%`;
  return [
    h("line.grid", { x1: 0, x2: "100%", y1: level, y2: level }),
    h("text", { x: -8, y: level, dy: "0.32em", "text-anchor": "end" }, compact(value)),
  ];
}

function timeTick([time, label], x) {
  const anchor = x(time) > 96 ? "end" : "middle";
  return h("text", { x: `${x(time)}%`, y: "100%", dy: 19, "text-anchor": anchor }, label);
}

function cursor({ kind }, layers, index, at, y) {
  const dot = ({ colour, highs }) =>
    h("circle", { class: `colour-${colour}`, cx: `${at}%`, cy: `${y(highs[index])}%`, r: 3.5 });
  const rule = h("line.cursor", { x1: `${at}%`, x2: `${at}%`, y1: 0, y2: "100%" });
  return [rule, kind !== "bars" && layers.toReversed().map(dot)];
}

function tooltip({ times, series, when = moment }, index, at) {
  const row = ({ name, colour, values }) =>
    h("div", swatch(colour), h("span", name), h("b", compact(values[index])));
  const style = at > 50 ? { right: `${100 - at}%` } : { left: `${at}%` };
  return h("div.tooltip", { style }, h("p", when(times[index])), series.map(row));
}

/** To a screen reader the chart is a slider over time, whose value is that step's figures. */
function reader({ title, unit, start, end, times, series, when = moment }, index) {
  const last = times.length - 1;
  const shown = index ?? last;
  const figures = series.map(({ name, values }) => `${name} ${compact(values[shown])}`).join(", ");
  const read = (time) => {
    reading = time === null ? null : { title, time };
    redraw();
  };
  const point = (event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    read(start + ((event.clientX - left) / width) * (end - start));
  };
  const onkeydown = (event) => {
    const next = { ArrowLeft: shown - 1, ArrowRight: shown + 1, Home: 0, End: last }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    read(times[next] ?? times[shown]);
  };
  return {
    role: "slider",
    tabindex: 0,
    "aria-label": `${title}, ${unit}`,
    "aria-valuemin": 0,
    "aria-valuemax": last,
    "aria-valuenow": shown,
    "aria-valuetext": `${when(times[shown])}: ${figures}`,
    onkeydown,
    onpointerdown: point,
    onpointermove: point,
    onpointerleave: (event) => event.pointerType === "mouse" && read(null),
    onfocus: () => read(times[shown]),
    onblur: () => read(null),
  };
}

function nearest(times, time) {
  const distances = times.map((other) => Math.abs(other - time));
  return distances.indexOf(Math.min(...distances));
}
