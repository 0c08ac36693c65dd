// Server-sent events over `fetch`. EventSource can't send a key, except in its URL.

import { open, unreachable } from "./api.js";

// The service sends a comment after 15 s of silence.
const SILENCE_SECONDS = 40;

/** Yields `{id, event, data}`, with no fields for a keep-alive, until the stream closes. */
export async function* readEvents(route, lastId, signal) {
  const stop = new AbortController();
  const query = lastId ? { last_event_id: lastId } : {};
  const deadline = () => setTimeout(() => stop.abort(), SILENCE_SECONDS * 1000);
  let timer = deadline();
  try {
    const reply = await open(route, { query, signal: AbortSignal.any([signal, stop.signal]) });
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    while (true) {
      const { done, value } = await reader.read().catch(() => Promise.reject(unreachable()));
      if (done) return;
      clearTimeout(timer);
      timer = deadline();
      const blocks = (rest + value).split("\n\n");
      rest = blocks.pop();
      yield* blocks.map(parse);
    }
  } finally {
    clearTimeout(timer);
    stop.abort();
  }
}

function parse(block) {
  const lines = block.split("\n").map((line) => /^(id|event|data): (.*)$/s.exec(line));
  const fields = Object.fromEntries(lines.filter(Boolean).map((match) => match.slice(1)));
  return { ...fields, data: fields.data && JSON.parse(fields.data) };
}
