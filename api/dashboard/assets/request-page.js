// One request: what was asked, the answer as it comes, and its timeline.

import { answer, cancelButton } from "./answer.js";
import { get, path, post } from "./api.js";
import { button, copyButton } from "./controls.js";
import { h } from "./dom.js";
import { follow, hasEnded } from "./following.js";
import { asText, count, shortId } from "./format.js";
import { bounded, card, facts, heading, json, loaded, tags } from "./panels.js";
import { loadOnce } from "./polling.js";
import { requestBadge } from "./request-list.js";
import { batchHref, go, href, requestHref } from "./router.js";
import { scoredMessages } from "./scores.js";
import { redraw } from "./screen.js";
import { timeline } from "./timeline.js";

const MAX_MESSAGES = 50;

export function requestPage({ id }, signal) {
  const source = follow(signal, id);
  let envelope = null;
  const clock = setInterval(() => source.data && !hasEnded(source.data.request) && redraw(), 1000);
  signal.addEventListener("abort", () => clearInterval(clock));

  function show(seen) {
    const { request } = seen;
    // A request that is still on Kafka has no envelope to fetch yet.
    if (request.status !== "pending")
      envelope ??= loadOnce(signal, () => get(path`v1/requests/${id}/envelope`));
    const main = [
      card(
        "Prompt",
        null,
        envelope ? loaded(envelope, prompt) : h("p.loading", "Waiting for intake…"),
      ),
      card(
        "Answer",
        request.text && copyButton("answer", request.text),
        answer(seen),
        request.response && json("Response", request.response),
      ),
    ];
    const side = [
      card("Timeline", null, timeline(request)),
      card("Details", null, requestFacts(request)),
    ];
    return h("div.split", h("div.stack", main), h("div.stack", side));
  }

  function draw() {
    const request = source.error ? null : source.data?.request;
    const title = [
      "Request",
      h("span.actions", { role: "status" }, request && requestBadge(request)),
    ];
    return [
      heading(title, [h("span.mono", id), copyButton("id", id)], request && action(request)),
      loaded(source, show),
    ];
  }
  return { title: shortId(id), draw };
}

function action(request) {
  const retry = async () => go(requestHref((await post(path`v1/requests/${request.id}/retry`)).id));
  return hasEnded(request) ? button("Retry", "retry", retry) : cancelButton(request);
}

function prompt(envelope) {
  if (!envelope.body)
    return h("p.loading", "The request failed on arrival, so its body was not kept.");
  const scored = scoredMessages(envelope.body);
  const messages = scored ?? messagesOf(envelope.body);
  const hidden = messages.length - MAX_MESSAGES;
  const note = (which) => hidden > 0 && h("p.muted", `${count(hidden)} ${which} are not shown.`);
  const message = ({ role, content }) =>
    h(
      "div.message",
      h("span.role", asText(role)),
      h("div.text", { dir: "auto" }, bounded(textOf(content))),
    );
  return [
    h(
      "div.messages",
      { tabindex: 0 },
      scored
        ? [messages.slice(0, MAX_MESSAGES).map(message), note("more")]
        : [note("earlier ones"), messages.slice(-MAX_MESSAGES).map(message)],
    ),
    json("Envelope", envelope),
  ];
}

/** Handles the body of a chat, a completion, embeddings or a response. */
function messagesOf({ messages, prompt, input, instructions }) {
  const given = messages ?? prompt ?? input ?? [];
  const items = Array.isArray(given) && typeof given[0] !== "number" ? given : [given];
  const asMessage = (item) =>
    item?.role
      ? { role: item.role, content: item.content ?? item.tool_calls }
      : { role: "input", content: item };
  return [
    ...(instructions ? [{ role: "system", content: instructions }] : []),
    ...items.map(asMessage),
  ];
}

function textOf(content) {
  const partText = (part) => asText(part.text ?? `[${part.type}]`);
  const hasParts = Array.isArray(content) && content.every((part) => part?.type);
  return hasParts ? content.map(partText).join("\n") : asText(content ?? "");
}

function requestFacts(request) {
  const { usage, batch_id: batch, retry_of: original } = request;
  const search = (name) =>
    request[name] && h("a", { href: href("requests", { [name]: request[name] }) }, request[name]);
  const tagHref = (key, value) =>
    typeof value !== "object" &&
    value !== "" &&
    href("requests", { [`metadata.${key}`]: String(value) });
  const tokens = (value) => typeof value === "number" && count(value);
  return facts(
    ["Model", search("model")],
    ["Revision", request.revision && h("span.mono", request.revision)],
    ["Tenant", request.tenant],
    ["Custom id", search("custom_id")],
    ["Batch", batch && h("a.mono", { href: batchHref(batch) }, shortId(batch))],
    ["Retry of", original && h("a.mono", { href: requestHref(original) }, shortId(original))],
    ["Priority", request.priority],
    ["Attempts", request.attempts],
    ["Tokens in", tokens(usage?.prompt_tokens ?? usage?.input_tokens)],
    ["Tokens out", tokens(usage?.completion_tokens ?? usage?.output_tokens)],
    ["Finish reason", request.finish_reason],
    ["Metadata", tags(request.metadata, tagHref)],
  );
}
