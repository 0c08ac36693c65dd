// Light or dark: the system's, unless the other one was chosen.

import { remembered } from "./storage.js";

const chosen = remembered("localStorage", "theme");
export const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

const ofSystem = () => (systemIsDark.matches ? "dark" : "light");
export const otherTheme = () => ((chosen.get() ?? ofSystem()) === "dark" ? "light" : "dark");

export function toggleTheme() {
  chosen.set(otherTheme() === ofSystem() ? null : otherTheme());
  if (chosen.get()) document.documentElement.dataset.theme = chosen.get();
  else delete document.documentElement.dataset.theme;
}
