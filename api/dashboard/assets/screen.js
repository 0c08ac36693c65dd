// Schedule redraws, and show short notices.

const NOTICE_SECONDS = 8;

let paint = () => {};
let isDue = false;
let noticeTimer;

export let notice = null;

export function drawWith(painter) {
  paint = painter;
}

/** Several changes in one tick cause a single redraw. */
export function redraw() {
  if (isDue) return;
  isDue = true;
  queueMicrotask(() => {
    isDue = false;
    paint();
  });
}

export function notify(text, tone = "plain") {
  notice = text && { text, tone };
  clearTimeout(noticeTimer);
  if (text) noticeTimer = setTimeout(() => notify(null), NOTICE_SECONDS * 1000);
  redraw();
}
