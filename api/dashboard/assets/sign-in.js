// Ask for a key.

import { field, input, onSubmit } from "./controls.js";
import { h } from "./dom.js";
import { callout } from "./panels.js";

// Other characters can't go in an HTTP header.
const KEY = {
  type: "password",
  required: true,
  pattern: "\\s*[!-~]+\\s*",
  title: "A key, with no spaces",
};

export function signInPage(refusal, useKey) {
  const form = h(
    "form.card.sign-in",
    { onsubmit: onSubmit(({ key }) => useKey(key.trim())) },
    h("h1", { tabindex: -1 }, "Sign in"),
    h("p.muted", "This service needs an API key. It is kept in this tab only, until you close it."),
    refusal && h("div", { role: "alert" }, callout("bad", refusal)),
    field("API key", input("key", null, KEY)),
    h("button.button.primary", "Sign in"),
    h("p.muted", "The operator makes one with ", h("code", "queue-service keys create"), "."),
  );
  return { title: "Sign in", draw: () => form };
}
