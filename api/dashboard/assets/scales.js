// Where the ticks of an axis go.

import { day, minute, second } from "./format.js";

const MAX_TIME_TICKS = 6;
const DAY = 86_400_000;
const TIME_STEPS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400, 21_600, 43_200]
  .map((seconds) => seconds * 1000)
  .concat([1, 2, 7, 14, 28].map((days) => days * DAY));

/** Round values from zero to `highest` or just past it. */
export function valueTicks(highest, isWhole) {
  const rough = Math.max((highest || 1) / 4, isWhole ? 1 : 0);
  const magnitude = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((n) => n * magnitude).find((size) => size >= rough);
  return Array.from({ length: Math.ceil((highest || 1) / step) + 1 }, (_, index) => index * step);
}

/** Round times in the reader's zone, as `[time, label]`. */
export function timeTicks(start, end) {
  const step = TIME_STEPS.find((size) => (end - start) / size <= MAX_TIME_TICKS) ?? end - start;
  const zone = new Date(end).getTimezoneOffset() * 60_000;
  const label = step >= DAY ? day : step >= 60_000 ? minute : second;
  const ticks = [];
  for (let at = Math.ceil((start - zone) / step) * step + zone; at <= end; at += step) {
    ticks.push([at, label(at)]);
  }
  return ticks;
}
