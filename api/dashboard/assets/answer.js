// A request's live text, and the buttons that act on the request.

import { path, post } from "./api.js";
import { button } from "./controls.js";
import { h } from "./dom.js";
import { hasEnded } from "./following.js";
import { bounded, callout } from "./panels.js";
import { placeInQueue } from "./request-list.js";
import { scoreTable } from "./scores.js";

export function answer({ request, text, resets }) {
  const scores = scoreTable(request.response);
  if (scores) return h("div.answer", scores);
  const shown = request.text ?? text;
  const isWriting = request.status === "running";
  return h(
    "div.answer",
    request.error &&
      callout(
        request.status === "failed" ? "bad" : "warn",
        h("code", request.error.code),
        " ",
        request.error.message,
      ),
    (shown || isWriting) &&
      h(
        "div.text",
        { class: isWriting && "writing", dir: "auto", "aria-busy": String(isWriting) },
        bounded(shown),
      ),
    h("p.muted", { role: "status" }, remark(request, shown, resets)),
  );
}

function remark(request, shown, resets) {
  if (request.error) return shown && "This text is not kept, since the request did not succeed.";
  if (resets) return "The answer was started over, and the earlier text was discarded.";
  if (shown || request.status === "running") return null;
  if (hasEnded(request)) return "The response has no text.";
  return request.paused
    ? "A pause holds this request."
    : `Waiting for a replica. ${placeInQueue(request) ?? ""}`;
}

export function cancelButton({ id }) {
  return button("Cancel", "cancel", () => post(path`v1/requests/${id}/cancel`), "danger");
}
