// The charts of /v1/fleet/history.

import { chart } from "./chart.js";
import { byModel, totals } from "./series.js";

/** Backlog, throughput, tokens and replicas, in that order. */
export function historyCharts(history, models) {
  const rows = history.models.flatMap(({ name, points }) =>
    points.map((point) => ({ ...point, model: name, time: Date.parse(point.at) })),
  );
  const axis = timeAxis(rows, history);
  const stacked = (valueOf) => ({
    ...axis,
    kind: "areas",
    series: byModel(rows, axis.times, valueOf, models),
  });
  const line = (name, colour, valueOf) => ({
    name,
    colour,
    values: totals(rows, axis.times, valueOf),
  });
  const flow = [
    line("ending", "good", (row) => row.ending),
    line("arriving", "other", (row) => row.arriving),
  ];
  return [
    { title: "Backlog", unit: "queued requests", isWhole: true, ...stacked((row) => row.queued) },
    { title: "Throughput", unit: "requests a second", ...axis, kind: "lines", series: flow },
    { title: "Tokens", unit: "a second", ...stacked((row) => row.tokens) },
    { title: "Replicas", unit: "ready", isWhole: true, ...stacked((row) => row.ready_replicas) },
  ].map(chart);
}

/** From the first sample on, so that a new service's chart is not a sliver at the edge. */
function timeAxis(rows, history) {
  const times = [...new Set(rows.map((row) => row.time))].sort((a, b) => a - b);
  const step = history.step_seconds * 1000;
  const now = Date.parse(history.end);
  const end = now - times.at(-1) > 3 * step ? now : times.at(-1);
  return { times, step, end, start: Math.min(times[0], end - 4 * step) };
}
