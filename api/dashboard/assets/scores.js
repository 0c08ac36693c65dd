// The texts and the scores of a request to /v1/rerank or /v1/score.

import { h } from "./dom.js";
import { count } from "./format.js";
import { table } from "./panels.js";

const MAX_ROWS = 50;

/** Queries and documents as messages, or null for another endpoint's body. */
export function scoredMessages(body) {
  const queries = body.query ?? body.queries ?? body.text_1 ?? body.data_1;
  const documents = body.documents ?? body.items ?? body.text_2 ?? body.data_2;
  if (queries == null || documents == null) return null;
  const named = (role, given) =>
    [given].flat().map((item, index, all) => ({
      role: all.length > 1 ? `${role} ${index}` : role,
      content: item.content ?? item,
    }));
  const [asked, found] = [named("query", queries), named("document", documents)];
  if (asked.length === 1) return [...asked, ...found];
  return asked.flatMap((query, index) => [query, found[index]]);
}

/** The scores in the answer's order, or null if it has none. */
export function scoreTable(response) {
  const rows = response?.results ?? response?.data;
  const scoreOf = (row) => row?.relevance_score ?? row?.score;
  if (!Array.isArray(rows) || typeof scoreOf(rows[0]) !== "number") return null;
  const columns = [
    ["Document", "", (row) => String(row.index)],
    ["Score", "number", (row) => scoreOf(row).toPrecision(4)],
  ];
  const more = rows.length - MAX_ROWS;
  return [
    table("Scores", columns, rows.slice(0, MAX_ROWS), (row) => String(row.index)),
    more > 0 && h("p.muted", `${count(more)} more are not shown.`),
  ];
}
