// The frame around every page.

import { apiKey, urlOf } from "./api.js";
import { iconButton } from "./controls.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { callout } from "./panels.js";
import { outage } from "./polling.js";
import { href } from "./router.js";
import { notice, redraw } from "./screen.js";
import { otherTheme, toggleTheme } from "./theme.js";

const SECTIONS = {
  "": "Overview",
  requests: "Requests",
  batches: "Batches",
  tenants: "Tenants",
  usage: "Usage",
  try: "Try it",
};

export const focusHeading = () => document.querySelector("h1")?.focus({ preventScroll: true });

/** `route` is null while the page asks for a key. */
export function shell(route, content, signOut) {
  return [
    h("button.button.skip", { type: "button", onclick: focusHeading }, "Skip to the content"),
    h("header.bar", h("div.column", brand(), route && sections(route), tools(signOut))),
    h("div.banner", { role: "alert" }, outage() && banner(outage())),
    h("main.column", { key: route?.place ?? "?", class: outage() && "stale" }, content),
    h(
      "div.notices",
      { role: "status" },
      notice && h("p.notice", { class: notice.tone }, notice.text),
    ),
  ];
}

function brand() {
  const logo = h("img", { src: urlOf("assets/logo.svg").href, alt: "", width: 24, height: 24 });
  return h("a.brand", { href: href("") }, logo, "queue-service");
}

function sections({ section }) {
  const link = ([name, label]) =>
    h("a", { href: href(name), "aria-current": name === section && "page" }, label);
  return h("nav.sections", { "aria-label": "Sections" }, Object.entries(SECTIONS).map(link));
}

function tools(signOut) {
  const toggle = () => {
    toggleTheme();
    redraw();
  };
  return h(
    "div.tools",
    h("a.bare", { href: urlOf("docs").href }, "API"),
    apiKey.get() && h("button.bare", { type: "button", onclick: signOut }, "Sign out"),
    iconButton(`Switch to the ${otherTheme()} theme`, otherTheme(), toggle),
  );
}

function banner({ cause, freshAt }) {
  const age = freshAt && `What you see is from ${moment(freshAt)}. `;
  const [fact] = cause.message.split(/(?<=\.) /);
  return h("div.column", callout("warn", h("strong", fact), " ", age, "This page keeps trying."));
}
