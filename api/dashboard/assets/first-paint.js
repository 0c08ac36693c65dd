// Not a module, so that it runs before the page is painted in the system's theme.

try {
  const theme = localStorage.getItem("queue-service.theme");
  if (theme) document.documentElement.dataset.theme = theme;
} catch {
  // Storage is turned off.
}
