// Numbers and times as people read them.

export const NONE = "–";

const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const fine = new Intl.NumberFormat("en", { maximumSignificantDigits: 2 });
const cents = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 });
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
  ["s", 1],
];

export const count = (value) => (value == null ? NONE : whole.format(value));
export const plural = (value, noun, many = `${noun}s`) =>
  `${count(value)} ${value === 1 ? noun : many}`;

export function compact(value) {
  if (value == null) return NONE;
  return (value < 1 ? fine : brief).format(value);
}

export const percent = (share) => (share == null ? NONE : `${Math.round(100 * share)}%`);

export function amount(value) {
  if (value == null) return NONE;
  return (value > 0 && value < 0.1 ? fine : cents).format(value);
}

export function duration(seconds) {
  if (seconds == null) return NONE;
  if (seconds <= 0) return "0 s";
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 9.95) return `${Number(seconds.toFixed(1))} s`;
  const total = Math.round(seconds);
  const first = UNITS.findIndex(([, size]) => total >= size);
  const [[unit, size], [lesser, part] = []] = UNITS.slice(first);
  const rest = part && Math.floor((total % size) / part);
  return `${Math.floor(total / size)} ${unit}${rest ? ` ${rest} ${lesser}` : ""}`;
}

export const secondsBetween = (from, to = Date.now()) => (new Date(to) - new Date(from)) / 1000;

const formatter = (options) => {
  const format = new Intl.DateTimeFormat(undefined, { hourCycle: "h23", ...options });
  return (moment) => format.format(new Date(moment));
};
const MINUTE = { hour: "2-digit", minute: "2-digit" };
const SECOND = { ...MINUTE, second: "2-digit" };
const DAY = { month: "short", day: "numeric" };

export const day = formatter(DAY);
export const utcDay = formatter({ ...DAY, timeZone: "UTC" });
export const minute = formatter(MINUTE);
export const second = formatter(SECOND);
export const instant = formatter({ ...DAY, ...SECOND, fractionalSecondDigits: 3 });
const dayAndSecond = formatter({ ...DAY, ...SECOND });

/** The day is left out if it is today. */
export function moment(time) {
  const isToday = new Date(time).toDateString() === new Date().toDateString();
  return isToday ? second(time) : dayAndSecond(time);
}

/** Shows both ends of an id, since the lines of a batch differ only in their last digits. */
export const shortId = (id) => id.replace(/^([a-z]+_.{6}).{6,}(.{5})$/, "$1…$2");

export function clip(text, limit) {
  return text.length > limit ? `${text.slice(0, limit)}…` : text;
}

export const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));
