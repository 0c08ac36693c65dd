// Calls to the service's public API.

import { remembered } from "./storage.js";

const ROOT = new URL("..", import.meta.url);
const TIMEOUT_SECONDS = 15;

export const apiKey = remembered("sessionStorage", "key");
/** Emits "refused" when the API key is missing or invalid. */
export const access = new EventTarget();

export class ApiError extends Error {
  constructor(status, { code, message }) {
    super(message);
    Object.assign(this, { status, code });
  }

  /** Whether the same call may succeed later. */
  get isOutage() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

export const unreachable = () => new ApiError(0, { message: "The service does not answer." });

/** A tag for paths that escapes each value, as in path`v1/requests/${id}`. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

export function urlOf(route, query = {}) {
  const url = new URL(route, ROOT);
  url.search = new URLSearchParams(query);
  return url;
}

/** Resolves once the headers have arrived. The caller's `signal` must carry a deadline. */
export async function open(route, { query, headers, ...options }) {
  const authorization = apiKey.get() ? { Authorization: `Bearer ${apiKey.get()}` } : {};
  const init = { ...options, cache: "no-store", headers: { ...authorization, ...headers } };
  const reply = await fetch(urlOf(route, query), init).catch(() => Promise.reject(unreachable()));
  if (reply.ok) return reply;
  const error = await errorOf(reply);
  if (error.status === 401) access.dispatchEvent(new CustomEvent("refused", { detail: error }));
  throw error;
}

export const get = (route, query) => call(route, { query });

export function post(route, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return call(route, { method: "POST", headers, body: JSON.stringify(body) });
}

async function call(route, options) {
  const signal = AbortSignal.timeout(TIMEOUT_SECONDS * 1000);
  const reply = await open(route, { ...options, signal });
  return reply.json().catch(() => Promise.reject(unreachable()));
}

async function errorOf(reply) {
  // A proxy's own error page is not JSON.
  const { error } = (await reply.json().catch(() => null)) ?? {};
  const fallback = { message: `The service answered ${reply.status}.` };
  return new ApiError(reply.status, error?.message ? error : fallback);
}
