// Send a prompt through the queue, and watch its answer.

import { answer, cancelButton } from "./answer.js";
import { post } from "./api.js";
import { act, busy, field, input, onSubmit, select } from "./controls.js";
import { h } from "./dom.js";
import { follow, hasEnded } from "./following.js";
import { duration, plural, secondsBetween, shortId } from "./format.js";
import { icon } from "./icons.js";
import { card, empty, heading, loaded } from "./panels.js";
import { requestBadge } from "./request-list.js";
import { requestHref } from "./router.js";

export function tryPage({ models }, signal) {
  let replaced = new AbortController();
  let source = null;

  async function send(fields) {
    const { id } = await post("v1/requests", envelopeOf(fields));
    replaced.abort();
    replaced = new AbortController();
    source = follow(AbortSignal.any([signal, replaced.signal]), id);
  }

  const draw = () => [
    heading("Try it", "A prompt from here goes through the queue like any other request."),
    h(
      "div.pair.trial",
      promptForm(models, (fields) => act("Send", () => send(fields))),
      outcome(source),
    ),
  ];
  return { title: "Try it", draw };
}

function envelopeOf({ model, system, prompt, max_tokens: limit, temperature }) {
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    { role: "user", content: prompt },
  ];
  const number = (text) => (text === "" ? undefined : Number(text));
  return { model, messages, max_tokens: number(limit), temperature: number(temperature) };
}

function promptForm(models, send) {
  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey))
      event.currentTarget.requestSubmit();
  };
  return h(
    "form.card.prompt",
    { onsubmit: onSubmit(send), onkeydown },
    field(
      "Prompt",
      h("textarea", {
        name: "prompt",
        rows: 8,
        required: true,
        dir: "auto",
        placeholder: "Why is the sky blue?",
      }),
    ),
    field(
      "System message",
      h("textarea", { name: "system", rows: 2, dir: "auto", placeholder: "Optional" }),
    ),
    h(
      "div.settings",
      field(
        "Model",
        select(
          { name: "model" },
          models.map((name) => [name, name]),
        ),
      ),
      field("Max tokens", input("max_tokens", 256, { type: "number", min: 1 })),
      field(
        "Temperature",
        input("temperature", null, {
          type: "number",
          min: 0,
          max: 2,
          step: "any",
          placeholder: "Default",
        }),
      ),
    ),
    h(
      "div.actions",
      h("button.button.primary", busy("Send"), "Send", icon("send")),
      h("span.muted", "or Ctrl+Enter"),
    ),
  );
}

function outcome(source) {
  if (!source)
    return card(
      "Answer",
      null,
      empty("Nothing sent yet", "The answer shows here as it is written.", "send"),
    );
  const request = source.data?.request;
  return card(
    "Answer",
    request && requestBadge(request),
    loaded(source, (seen) => [answer(seen), summary(seen.request)]),
  );
}

function summary(request) {
  const tokens = request.usage?.completion_tokens;
  const took = duration(secondsBetween(request.created_at, request.finished_at));
  const cost = h("span.muted", tokens != null && `${plural(tokens, "token")} in ${took}`);
  const link = h("a.mono", { href: requestHref(request.id) }, shortId(request.id));
  return h("footer.pager", link, hasEnded(request) ? cost : cancelButton(request));
}
