// What the scheduler has saved in the last day.

import { get } from "./api.js";
import { h } from "./dom.js";
import { compact, percent } from "./format.js";
import { figures } from "./panels.js";

const DAY = 86_400_000;

export async function loadSavings(model) {
  const since = new Date(Date.now() - DAY).toISOString();
  return (await get("v1/usage", { since, group_by: "", ...(model && { model }) })).total;
}

export function savings({ input_tokens: prompts, cached_tokens: cached, on_time: met, expired }) {
  const figure = (label, part, whole) => [
    label,
    percent(whole ? part / whole : null),
    `${compact(part)} of ${compact(whole)} in the last 24 hours`,
  ];
  const reused = figure("Prompt tokens reused", cached, prompts);
  const deadlines = figure("Deadlines met", met, met + expired);
  return h("section", { "aria-label": "Savings" }, figures(reused, deadlines));
}
