// A live page of the requests that match a selector.

import { get } from "./api.js";
import { pager } from "./controls.js";
import { h } from "./dom.js";
import { clip, count, duration, plural, secondsBetween, shortId } from "./format.js";
import { badge, empty, loaded, table, time } from "./panels.js";
import { poll } from "./polling.js";
import { href, requestHref } from "./router.js";

const PAGE_SIZE = 25;

const COLUMNS = [
  ["Request", "mono", ({ id }) => h("a", { href: requestHref(id), title: id }, shortId(id))],
  ["Status", "", (request) => requestBadge(request)],
  ["Model", "wide clipped", (request) => request.model],
  ["Custom id", "wide clipped", (request) => request.custom_id],
  ["Outcome", "wide outcome", outcome],
  ["Tokens", "number wide", (request) => count(request.usage?.total_tokens)],
  [
    "Took",
    "number wide",
    ({ created_at: from, finished_at: to }) => to && duration(secondsBetween(from, to)),
  ],
  ["Accepted", "number", (request) => time(request.created_at)],
];

export const requestBadge = ({ status, paused }) => badge(paused ? "paused" : status);

export function placeInQueue({ position, eta_seconds: eta }) {
  if (position == null) return null;
  return `Position ${count(position)}${eta == null ? "" : `, ETA ${duration(eta)}`}`;
}

/** Returns the function that draws it. Blank criteria are left out. */
export function requestList(route, criteria, signal) {
  const query = Object.fromEntries(Object.entries(criteria).filter(([, value]) => value));
  const load = async (shown) => {
    const fresh = await get("v1/requests", { ...query, limit: PAGE_SIZE });
    return shown?.data.length && isBeingRead() ? inPlace(shown, fresh) : fresh;
  };
  const source = poll(signal, 2, load);
  return () => loaded(source, (page) => listing(page, route, Object.keys(query).length > 0));
}

function isBeingRead() {
  const selection = getSelection();
  const isSelected =
    !selection.isCollapsed && document.querySelector(".requests")?.contains(selection.anchorNode);
  const isPointedAt =
    matchMedia("(hover: hover)").matches && document.querySelector(".requests tbody:hover");
  return isSelected || isPointedAt || document.querySelector(".requests tbody:focus-within");
}

/** Updates the rows in place, so that none moves while it is being read. */
function inPlace(shown, fresh) {
  const byId = new Map(fresh.data.map((request) => [request.id, request]));
  return {
    ...shown,
    data: shown.data.map((request) => byId.get(request.id) ?? request),
    isHeld: true,
  };
}

function listing(page, route, isSearch) {
  const rows = page.data.length
    ? h(
        "div.requests",
        table("Requests", COLUMNS, page.data, ({ id }) => id),
      )
    : nothing(page, isSearch);
  const note = `${plural(page.data.length, "request")}, ${page.isHeld ? "held still while you read" : "newest first"}`;
  return [
    rows,
    (page.data.length > 0 || page.has_more || route.query.after) && pager(route, page, note),
  ];
}

function nothing(page, isSearch) {
  if (page.has_more)
    return empty(
      "No match so far",
      "A search stops after a second. “Older” goes on from there.",
      "search",
    );
  if (isSearch)
    return empty(
      "No request matches",
      "A request that is still on Kafka is not listed yet.",
      "search",
    );
  return empty("No requests yet", [
    h("a", { href: href("try") }, "Try a prompt"),
    ", or post one to ",
    h("code", "/v1/requests"),
    ".",
  ]);
}

function outcome(request) {
  if (request.status === "failed") return h("span.tone-bad", request.error.code);
  return request.text ? clip(request.text, 160) : placeInQueue(request);
}
