// Keep data fresh while its page is open and its tab is in view.

import { ApiError } from "./api.js";
import { redraw } from "./screen.js";

const RETRY_SECONDS = 2;
const failing = new Set();

/** The source that has been cut off from the service for longest, if any is. */
export const outage = () => failing.values().next().value;

/** A page's copy of one resource. An outage keeps `data`, and a refusal sets `error`. */
export class Source {
  data = null;
  error = null;
  cause = null;
  freshAt = null;

  constructor(signal) {
    this.signal = signal;
    signal.addEventListener("abort", () => failing.delete(this));
  }

  accept(data) {
    Object.assign(this, { data, freshAt: Date.now() });
    failing.delete(this);
    redraw();
  }

  fail(error) {
    if (!(error instanceof ApiError)) throw error;
    if (this.signal.aborted) return;
    this[error.isOutage ? "cause" : "error"] = error;
    if (error.isOutage) failing.add(this);
    else failing.delete(this);
    redraw();
  }

  get isOpen() {
    return !this.signal.aborted && !this.error;
  }
}

/** Load now, and then every `seconds` until `isFinal(data)`. `load` is given the last data. */
export function poll(signal, seconds, load, isFinal = () => false) {
  const source = new Source(signal);
  (async () => {
    while (await inView(source)) {
      try {
        source.accept(await load(source.data));
        if (isFinal(source.data)) return;
        await pause(seconds, signal);
      } catch (error) {
        source.fail(error);
        await pause(RETRY_SECONDS, signal);
      }
    }
  })();
  return source;
}

export const loadOnce = (signal, load) => poll(signal, 0, load, () => true);

/** Wait while the tab is hidden, and return whether to continue. */
export async function inView(source) {
  while (document.hidden && source.isOpen) await pause(3600, source.signal);
  return source.isOpen;
}

/** Ends early when the tab is hidden or shown, so that coming back refreshes at once. */
export function pause(seconds, signal) {
  return new Promise((resolve) => {
    const listening = new AbortController();
    const timer = setTimeout(end, signal.aborted ? 0 : seconds * 1000);
    function end() {
      clearTimeout(timer);
      listening.abort();
      resolve();
    }
    document.addEventListener("visibilitychange", end, { signal: listening.signal });
    signal.addEventListener("abort", end, { signal: listening.signal });
  });
}
