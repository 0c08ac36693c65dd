// Turn rows into what a chart draws.

const COLOURS = 6;

export const sum = (rows, valueOf) => rows.reduce((total, row) => total + (valueOf(row) ?? 0), 0);

/** A model keeps its colour on every page. */
export const colourOf = (name, models) =>
  models.includes(name) ? models.indexOf(name) % COLOURS : "other";

/** The rows' values, added up for each of `times`. A row has a `time`. */
export function totals(rows, times, valueOf) {
  const byTime = new Map(times.map((time) => [time, 0]));
  for (const row of rows) {
    if (byTime.has(row.time)) byTime.set(row.time, byTime.get(row.time) + valueOf(row));
  }
  return [...byTime.values()];
}

/** One series for each row's `model`. Past the number of colours, the smallest share one. */
export function byModel(rows, times, valueOf, models) {
  const all = [...Map.groupBy(rows, (row) => row.model)].map(([name, own]) => ({
    name,
    colour: colourOf(name, models),
    values: totals(own, times, valueOf),
  }));
  if (all.length <= COLOURS && models.length <= COLOURS) return all;
  const ranked = all.toSorted((a, b) => sum(b.values, Number) - sum(a.values, Number));
  const largest = all.filter((series) => ranked.indexOf(series) < COLOURS);
  const rest = ranked.slice(COLOURS);
  const values = times.map((_, index) => sum(rest, (series) => series.values[index]));
  const others = rest.length ? [{ name: `${rest.length} more`, colour: "other", values }] : [];
  return [...largest.map((series, colour) => ({ ...series, colour })), ...others];
}
