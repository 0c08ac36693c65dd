// Search the tenant's requests. The URL's query is the API's selector.

import { field, input, onSubmit, select } from "./controls.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { heading } from "./panels.js";
import { requestList } from "./request-list.js";
import { batchHref, go, href, requestHref } from "./router.js";
import { notify } from "./screen.js";

const STATES = ["queued", "running", "succeeded", "failed", "cancelled", "expired"];
const METADATA = "metadata.";

export function requestsPage(route, signal) {
  const list = requestList(route, route.query, signal);
  const clear =
    Object.keys(route.query).length > 0 &&
    h("a.bare", { href: href("requests") }, "Clear the search");
  const draw = () => [heading("Requests", null, clear), searchForm(route), h("div.card", list())];
  return { title: "Requests", draw };
}

function searchForm({ query, models }) {
  const onchange = (event) => event.target.form.requestSubmit();
  const oneOf = (name, values) =>
    select({ name, onchange }, [["", "Any"], ...values.map((v) => [v, v])], query[name]);
  return h(
    "form.search",
    { role: "search", onsubmit: onSubmit(search) },
    field("Id", input("id", null, { placeholder: "req_…" })),
    field("Status", oneOf("status", STATES)),
    field("Model", oneOf("model", models)),
    field("Custom id", input("custom_id", query.custom_id)),
    field("Batch", input("batch", query.batch, { placeholder: "batch_…" })),
    field(
      "Metadata",
      input("metadata", metadataText(query), { placeholder: "key=value, key=value" }),
    ),
    h("button.button", icon("search"), "Search"),
  );
}

function search({ id: typed, metadata, batch, ...criteria }) {
  const id = typed.trim();
  if (id) return go(id.startsWith("batch_") ? batchHref(id) : requestHref(id));
  // A comma separates two pairs only where a key follows, so a value may hold one.
  const pairs = metadata.trim()
    ? metadata.split(/,(?=[^,=]+=)/).map((pair) => /^([^=]+)=(.+)$/.exec(pair))
    : [];
  if (pairs.includes(null))
    return notify("Write metadata as key=value, with commas between pairs.", "bad");
  const keys = Object.fromEntries(
    pairs.map(([, key, value]) => [METADATA + key.trim(), value.trim()]),
  );
  go(href("requests", { ...criteria, batch: batch.trim(), ...keys }));
}

function metadataText(query) {
  const pairs = Object.entries(query).filter(([name]) => name.startsWith(METADATA));
  return pairs.map(([name, value]) => `${name.slice(METADATA.length)}=${value}`).join(", ");
}
