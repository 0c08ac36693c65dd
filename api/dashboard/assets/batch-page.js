// One batch: its progress, its files and its requests.

import { get, path, post } from "./api.js";
import { isOpen, percentDone, progressBar } from "./batch-parts.js";
import { button, copyButton, switcher } from "./controls.js";
import { h } from "./dom.js";
import { download } from "./downloads.js";
import { compact, count, duration, shortId } from "./format.js";
import {
  badge,
  callout,
  card,
  facts,
  figures,
  heading,
  loaded,
  table,
  tags,
  time,
} from "./panels.js";
import { poll } from "./polling.js";
import { requestList } from "./request-list.js";
import { batchHref, go } from "./router.js";

const SHOWN = ["all", "running", "succeeded", "failed"];
const FAULTS = [
  ["Line", "number", (fault) => fault.line],
  ["Code", "mono", (fault) => fault.code],
  ["Message", "prose", (fault) => fault.message],
];

export function batchPage(route, signal) {
  const { id, query } = route;
  const source = poll(
    signal,
    1,
    () => get(path`v1/batches/${id}`),
    (batch) => !isOpen(batch),
  );
  const status = SHOWN.includes(query.status) ? query.status : "all";
  const lines = requestList(
    route,
    { batch: id, status: status !== "all" && status, after: query.after },
    signal,
  );
  const filter = switcher("Status", { ...route, query: {} }, "status", SHOWN, status);
  const show = (batch) => [
    batch.paused_reason && callout("warn", batch.paused_reason),
    batchFigures(batch),
    faults(batch),
    card("Details", null, batchFacts(batch)),
    card("Requests", filter, lines()),
  ];
  const draw = () => [
    heading(
      ["Batch", source.data && badge(source.data.status)],
      [h("span.mono", id), copyButton("id", id)],
      actions(source),
    ),
    loaded(source, show),
  ];
  return { title: shortId(id), draw };
}

function actions({ data: batch }) {
  if (!batch) return null;
  const { id, output_file_id: output, error_file_id: errors } = batch;
  const save = (label, route, name) =>
    button(label, "download", () => download(route, `${id}_${name}.jsonl`));
  return [
    isOpen(batch) && save("Results so far", path`v1/batches/${id}/results`, "results"),
    output && save("Output", path`v1/files/${output}/content`, "output"),
    errors && save("Errors", path`v1/files/${errors}/content`, "errors"),
    errors && button("Retry failed lines", "retry", () => retry(id), "primary"),
    ["validating", "in_progress"].includes(batch.status) &&
      button("Cancel", "cancel", () => cancel(id), "danger"),
  ];
}

async function retry(id) {
  go(batchHref((await post(path`v1/batches/${id}/retry`)).id));
}

async function cancel(id) {
  const question = "Cancel this batch? No more lines start, and the answers so far are kept.";
  if (confirm(question)) await post(path`v1/batches/${id}/cancel`);
}

function batchFigures(batch) {
  const { request_counts: lines, usage, progress } = batch;
  const pace = progress && `at ${compact(progress.lines_per_second)} lines a second`;
  const took = duration(endOf(batch) - batch.created_at);
  return figures(
    ["Progress", [percentDone(batch), h("small", "%")], progressBar(batch)],
    ["Succeeded", count(lines.completed), `of ${count(lines.total)} lines`],
    ["Failed", count(lines.failed), "or cancelled, or expired"],
    isOpen(batch)
      ? ["Time left", duration(progress?.eta_seconds), pace]
      : ["Took", took, "from its creation"],
    [
      "Tokens",
      compact(usage.total_tokens),
      `${compact(usage.input_tokens)} in, ${compact(usage.output_tokens)} out`,
    ],
  );
}

const endOf = (batch) => batch[`${batch.status}_at`];

function batchFacts(batch) {
  const at = (seconds) => seconds && time(seconds * 1000);
  return facts(
    ["Model", batch.model],
    ["Endpoint", batch.endpoint],
    ["Created", at(batch.created_at)],
    ["Started", at(batch.in_progress_at)],
    isOpen(batch) ? ["Expires", at(batch.expires_at)] : ["Ended", at(endOf(batch))],
    [
      "Retry of",
      batch.retry_of && h("a.mono", { href: batchHref(batch.retry_of) }, shortId(batch.retry_of)),
    ],
    ["Metadata", tags(batch.metadata)],
  );
}

function faults({ errors }) {
  return (
    errors &&
    card(
      "Faults in the file",
      null,
      table("Faults", FAULTS, errors.data, (f) => errors.data.indexOf(f)),
    )
  );
}
