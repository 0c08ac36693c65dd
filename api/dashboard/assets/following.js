// One request's status and text, live.

import { ApiError, path } from "./api.js";
import { readEvents } from "./events.js";
import { Source, inView, pause } from "./polling.js";

const RECONNECT_SECONDS = 1;
const PASSING = ["unavailable", "too_many_streams"];

export const hasEnded = ({ status }) => !["pending", "queued", "running"].includes(status);

/** A source of `{request, text, resets}`. */
export function follow(signal, id) {
  const source = new Source(signal);
  const seen = { request: null, text: "", resets: 0, lastId: null };
  (async () => {
    while (await inView(source)) {
      await listen(id, seen, source);
      if (seen.lastId === "done") return;
      await pause(RECONNECT_SECONDS, signal);
    }
  })();
  return source;
}

async function listen(id, seen, source) {
  // A browser has six connections to a host, and tabs in the background would use them up.
  const hidden = new AbortController();
  const signal = AbortSignal.any([source.signal, hidden.signal]);
  document.addEventListener("visibilitychange", () => hidden.abort(), { signal });
  try {
    for await (const sent of readEvents(path`v1/requests/${id}/events`, seen.lastId, signal)) {
      apply(seen, sent);
      if (seen.request) source.accept(seen);
    }
  } catch (error) {
    if (!signal.aborted) source.fail(error);
  } finally {
    hidden.abort();
  }
}

function apply(seen, { id, event, data }) {
  if (event === "error")
    throw new ApiError(PASSING.includes(data.error.code) ? 503 : 404, data.error);
  if (event === "status" || event === "done") seen.request = data;
  if (event === "delta") seen.text += data.text;
  if (event === "reset") Object.assign(seen, { text: "", resets: seen.resets + 1 });
  seen.lastId = id ?? seen.lastId;
}
