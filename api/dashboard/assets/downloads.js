// Save a reply as a file.

import { ApiError, apiKey, open, unreachable, urlOf } from "./api.js";
import { notify } from "./screen.js";

const MAX_BYTES = 2 ** 30;
const TIMEOUT_SECONDS = 1800;

/** A plain link streams to disk but can't carry a key. With one, the browser holds the file. */
export async function download(route, filename) {
  if (!apiKey.get()) return save(urlOf(route), filename);
  notify("Downloading…");
  const url = URL.createObjectURL(await fetchWhole(route));
  save(url, filename);
  notify(null);
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

function save(href, filename) {
  Object.assign(document.createElement("a"), { href, download: filename }).click();
}

async function fetchWhole(route) {
  const reply = await open(route, { signal: AbortSignal.timeout(TIMEOUT_SECONDS * 1000) });
  let size = 0;
  const isTooLarge = () => Math.max(size, reply.headers.get("Content-Length")) > MAX_BYTES;
  const transform = (chunk, stream) => {
    size += chunk.length;
    return isTooLarge() ? stream.error() : stream.enqueue(chunk);
  };
  try {
    return await new Response(reply.body.pipeThrough(new TransformStream({ transform }))).blob();
  } catch {
    const message = `This is over 1 GiB, too much for a page to hold. Get /${route} with curl or an SDK.`;
    throw isTooLarge() ? new ApiError(413, { message }) : unreachable();
  }
}
