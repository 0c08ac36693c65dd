// The tenant's batches, newest first.

import { get } from "./api.js";
import { batchTable } from "./batch-parts.js";
import { pager } from "./controls.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { empty, heading, loaded } from "./panels.js";
import { poll } from "./polling.js";

const PAGE_SIZE = 25;

export function batchesPage(route, signal) {
  const { after } = route.query;
  const batches = poll(signal, 2, () =>
    get("v1/batches", { limit: PAGE_SIZE, ...(after && { after }) }),
  );
  const draw = () => [
    heading("Batches"),
    h(
      "div.card",
      loaded(batches, (page) => listing(page, route)),
    ),
  ];
  return { title: "Batches", draw };
}

function listing(page, route) {
  if (page.data.length || route.query.after) {
    return [
      batchTable(page.data),
      pager(route, page, plural(page.data.length, "batch", "batches")),
    ];
  }
  return empty("No batches yet", [
    "Upload a file and post it to ",
    h("code", "/v1/batches"),
    ", as with OpenAI's SDK.",
  ]);
}
