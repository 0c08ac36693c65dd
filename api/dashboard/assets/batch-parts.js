// What the list of batches and a batch's own page share.

import { h } from "./dom.js";
import { compact, count, duration, shortId } from "./format.js";
import { badge, table, tags, time } from "./panels.js";
import { batchHref } from "./router.js";

export const isOpen = ({ status }) =>
  ["validating", "in_progress", "finalizing", "cancelling"].includes(status);

const COLUMNS = [
  [
    "Batch",
    "mono",
    (batch) => h("a", { href: batchHref(batch.id), title: batch.id }, shortId(batch.id)),
  ],
  ["Status", "", (batch) => badge(batch.status)],
  [
    "Progress",
    "progress-cell",
    (batch) => h("div", progressBar(batch), h("span", `${percentDone(batch)}%`)),
  ],
  [
    "Lines",
    "number wide",
    ({ request_counts: lines }) => [
      count(ended(lines)),
      h("span.muted", ` of ${count(lines.total)}`),
    ],
  ],
  [
    "Failed",
    "number wide",
    ({ request_counts: lines }) => (lines.failed ? h("span.tone-bad", count(lines.failed)) : null),
  ],
  ["Lines/s", "number wide", (batch) => compact(batch.progress?.lines_per_second)],
  ["Left", "number wide", (batch) => duration(batch.progress?.eta_seconds)],
  ["Metadata", "wide clipped", (batch) => tags(batch.metadata)],
  ["Created", "number wide", (batch) => time(batch.created_at * 1000)],
];

export const batchTable = (batches) => table("Batches", COLUMNS, batches, (batch) => batch.id);

const ended = (lines) => lines.completed + lines.failed;

/** Rounded down, so that 100 means all. */
export const percentDone = ({ request_counts: lines }) =>
  Math.floor((100 * ended(lines)) / (lines.total || 1));

export function progressBar(batch) {
  const lines = batch.request_counts;
  const part = (kind, value) =>
    h("i", { class: kind, style: { width: `${(100 * value) / (lines.total || 1)}%` } });
  const meaning = {
    role: "progressbar",
    "aria-label": "Lines that have ended",
    "aria-valuenow": percentDone(batch),
  };
  return h(
    "div.progress",
    meaning,
    part(isOpen(batch) ? "busy" : "good", lines.completed),
    part("bad", lines.failed),
  );
}
