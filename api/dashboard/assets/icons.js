// Line icons on a grid of 16.

import { h } from "./dom.js";

const PATHS = {
  alert: "M8 2 1.5 13.5h13zM8 6.5v3M8 11.5v.01",
  cancel: "M4 4l8 8M12 4l-8 8",
  copy: "M6 6h7.5v7.5H6zM10 3.5v-1H2.5V10h1",
  dark: "M13.5 9.5A5.8 5.8 0 0 1 6.5 2.5a5.8 5.8 0 1 0 7 7z",
  download: "M8 2.5v8M4.5 7 8 10.5 11.5 7M3 13.5h10",
  empty: "M2 9l2-6h8l2 6v4H2zM2 9h3.5l1 1.5h3l1-1.5H14",
  key: "M7.5 8.5 13.5 2.5M11 5l2 2M8 11a3 3 0 1 1-6 0 3 3 0 0 1 6 0z",
  light:
    "M10.8 8a2.8 2.8 0 1 1-5.6 0 2.8 2.8 0 0 1 5.6 0zM8 1.5v1M8 13.5v1M1.5 8h1M13.5 8h1" +
    "M3.4 3.4l.7.7M11.9 11.9l.7.7M3.4 12.6l.7-.7M11.9 4.1l.7-.7",
  pause: "M5.5 3.5v9M10.5 3.5v9",
  resume: "M5 3v10l8-5z",
  retry: "M13.3 9.5A5.5 5.5 0 1 1 12.5 4.8M13 2v3.3H9.7",
  search: "M11.5 7a4.5 4.5 0 1 1-9 0 4.5 4.5 0 0 1 9 0zM10.3 10.3 14 14",
  send: "M2.5 8h11M9 3.5 13.5 8 9 12.5",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
