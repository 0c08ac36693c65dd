// Buttons, fields and links that act.

import { ApiError } from "./api.js";
import { h } from "./dom.js";
import { icon } from "./icons.js";
import { href } from "./router.js";
import { notify, redraw } from "./screen.js";

const underWay = new Set();

/** Runs `work` unless an action of this name is still running, and shows any error. */
export async function act(name, work) {
  if (underWay.has(name)) return;
  underWay.add(name);
  notify(null);
  try {
    await work();
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    notify(error.message, "bad");
  } finally {
    underWay.delete(name);
    redraw();
  }
}

/** Avoids the `disabled` attribute, which would drop the focus. */
export const busy = (name) => ({ "aria-disabled": underWay.has(name) && "true" });

export function button(label, symbol, work, kind) {
  const props = { key: label, type: "button", class: kind, onclick: () => act(label, work) };
  return h("button.button", { ...props, ...busy(label) }, icon(symbol), label);
}

export function iconButton(label, symbol, onclick) {
  return h(
    "button.bare",
    { type: "button", "aria-label": label, title: label, onclick },
    icon(symbol),
  );
}

/** A browser has no clipboard for a page on plain HTTP, except on loopback. */
export function copyButton(what, text) {
  const copy = () =>
    navigator.clipboard.writeText(text).then(
      () => notify(`Copied the ${what}.`),
      () => notify("The browser does not allow copying.", "bad"),
    );
  return navigator.clipboard && iconButton(`Copy the ${what}`, "copy", copy);
}

export function field(label, control) {
  return h("label.field", h("span", label), control);
}

export function input(name, value, props) {
  return h("input", { name, value, autocomplete: "off", spellcheck: "false", ...props });
}

/** `choices` are `[value, label]`. A chosen value that is not among them is added. */
export function select(props, choices, chosen = choices[0]?.[0]) {
  const isListed = chosen == null || choices.some(([value]) => value === chosen);
  const option = ([value, label]) =>
    h("option", { key: value, value, selected: value === chosen }, label);
  return h("select", props, [...choices, ...(isListed ? [] : [[chosen, chosen]])].map(option));
}

export function onSubmit(handle) {
  return (event) => {
    event.preventDefault();
    handle(Object.fromEntries(new FormData(event.target)));
  };
}

/** Links that each set `name` in the route's query. */
export function switcher(label, { place, query }, name, choices, chosen) {
  const link = (value) =>
    h(
      "a",
      {
        href: href(place, { ...query, [name]: value }),
        "aria-current": value === chosen && "true",
      },
      value,
    );
  return h("nav.switcher", { "aria-label": label }, choices.map(link));
}

export function pager({ place, query }, page, note) {
  const link = (label, after) =>
    h("a.button", { key: label, href: href(place, { ...query, after }) }, label);
  const links = [query.after && link("Newest", null), page.has_more && link("Older", page.last_id)];
  return h(
    "footer.pager",
    h("span.muted", note),
    h("nav.actions", { "aria-label": "Pages" }, links),
  );
}
