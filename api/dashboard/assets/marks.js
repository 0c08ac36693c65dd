// A chart's lines, areas and bars, on a canvas of 100 by 100 that is stretched to fit.

import { h } from "./dom.js";

const BAR_SHARE = 0.72;

/** Each series with the `lows` and `highs` that it is drawn between. */
export function layersOf({ kind, series, times }) {
  let floor = times.map(() => 0);
  return series.map((one) => {
    const lows = floor;
    const highs = one.values.map((value, index) => lows[index] + value);
    if (kind !== "lines") floor = highs;
    return { ...one, lows, highs };
  });
}

export function marks(spec, layers, x, y) {
  const draw = spec.kind === "bars" ? bars : curves;
  // Draw the bottom series last, so that a series of zeros does not paint over its neighbour's line.
  const groups = layers
    .toReversed()
    .map((layer) => h("g", { class: `colour-${layer.colour}` }, draw(spec, layer, x, y)));
  const canvas = {
    viewBox: "0 0 100 100",
    preserveAspectRatio: "none",
    width: "100%",
    height: "100%",
  };
  return h("svg.marks", { ...canvas, class: spec.kind }, groups);
}

function curves({ times, step }, { lows, highs }, x, y) {
  const trace = (run, values) =>
    run.map((index) => `${x(times[index])},${y(values[index])}`).join("L");
  const runs = unbrokenRuns(times, step);
  const area = runs.map((run) => `M${trace(run, highs)}L${trace(run.toReversed(), lows)}z`);
  // "h0" makes a dot of a lone point.
  const line = runs.map((run) => `M${trace(run, highs)}h0`);
  return [h("path.area", { d: area.join("") }), h("path.line", { d: line.join("") })];
}

function bars({ times, step }, { lows, highs }, x, y) {
  const half = (step * BAR_SHARE) / 2;
  const bar = (time, index) =>
    `M${x(time - half)},${y(lows[index])}V${y(highs[index])}H${x(time + half)}V${y(lows[index])}z`;
  return h("path.column", { d: times.map(bar).join("") });
}

/** Indexes of `times`, split where a step is missing. A line across would invent its values. */
function unbrokenRuns(times, step) {
  const runs = [];
  times.forEach((time, index) => {
    if (index === 0 || time - times[index - 1] > step * 1.5) runs.push([]);
    runs.at(-1).push(index);
  });
  return runs;
}
