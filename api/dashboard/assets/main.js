// Open the page that the URL names. A page is `(route, signal) => ({title, draw})`, and all that
// it starts ends with `signal`.

import { access, apiKey, get } from "./api.js";
import { batchPage } from "./batch-page.js";
import { batchesPage } from "./batches-page.js";
import { h, patch } from "./dom.js";
import { overviewPage } from "./overview-page.js";
import { empty, heading, loaded } from "./panels.js";
import { loadOnce } from "./polling.js";
import { requestPage } from "./request-page.js";
import { requestsPage } from "./requests-page.js";
import { currentRoute, href } from "./router.js";
import { drawWith, redraw } from "./screen.js";
import { focusHeading, shell } from "./shell.js";
import { signInPage } from "./sign-in.js";
import { tenantsPage } from "./tenants-page.js";
import { systemIsDark } from "./theme.js";
import { tryPage } from "./try-page.js";
import { usagePage } from "./usage-page.js";

const LISTS = {
  "": overviewPage,
  requests: requestsPage,
  batches: batchesPage,
  tenants: tenantsPage,
  usage: usagePage,
  try: tryPage,
};
const ITEMS = { requests: requestPage, batches: batchPage };

let leaving = new AbortController();
let models = null;
let route = null;
let page = null;

function show(nextRoute, makePage) {
  leaving.abort();
  leaving = new AbortController();
  route = nextRoute;
  page = makePage(leaving.signal);
  document.title = `${page.title} · queue-service`;
  paint();
  // Fields go back to what the new URL says.
  for (const form of document.forms) form.reset();
}

function paint() {
  patch(
    document.getElementById("app"),
    shell(route, page.draw(), () => useKey(null)),
  );
}

/** The first call tells whether a key is needed, before a page makes several. */
function connect() {
  models = null;
  show(null, (signal) => {
    const listed = loadOnce(signal, async () => {
      models = (await get("v1/models")).data.map((model) => model.id);
      if (!signal.aborted) openRoute();
    });
    return { title: "Connecting", draw: () => loaded(listed, () => null) };
  });
}

function openRoute() {
  const next = { ...currentRoute(), models };
  const pages = next.id ? ITEMS : LISTS;
  const makePage = Object.hasOwn(pages, next.section) ? pages[next.section] : missingPage;
  const hasMoved = route && route.place !== next.place;
  const hasPaged = route && route.query.after !== next.query.after;
  show(next, (signal) => makePage(next, signal));
  if (hasMoved || hasPaged) {
    scrollTo(0, 0);
    focusHeading();
  }
}

function missingPage() {
  const advice = h("a", { href: href("") }, "Go to the overview");
  return {
    title: "Not found",
    draw: () => [heading("Not found"), empty("There is no such page", advice)],
  };
}

function useKey(key) {
  apiKey.set(key);
  connect();
}

function askForKey({ detail: error }) {
  if (page.title === "Sign in") return;
  const refusal = apiKey.get() && error.message;
  apiKey.set(null);
  models = null;
  show(null, () => signInPage(refusal, useKey));
  document.querySelector("input").focus();
}

drawWith(paint);
access.addEventListener("refused", askForKey);
systemIsDark.addEventListener("change", redraw);
addEventListener("hashchange", () => models && openRoute());
connect();
