// Numbers and times, for reading at a glance.

const WHOLE = new Intl.NumberFormat("en");
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const CLOCK = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat("en", { month: "short", day: "numeric" });

/** @type {[number, string][]} */
const UNITS = [
  [86_400_000, "d"],
  [3_600_000, "h"],
  [60_000, "min"],
  [1000, "s"],
];

/** @param {number} value */
export const whole = (value) => WHOLE.format(value);

/** @param {number} value */
export const compact = (value) => (value < 10_000 ? whole(value) : COMPACT.format(value));

/**
 * @param {number} value
 * @param {string} noun
 */
export const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} time */
export const inSeconds = (time) => Math.floor(time / 1000);

/** @param {string} id */
export const short = (id) => id.slice(0, 8);

/** @param {number} time */
export const clock = (time) => CLOCK.format(time);

/** @param {number} time */
export const day = (time) => DAY.format(time);

/** @param {number} time */
export const moment = (time) => `${day(time)}, ${clock(time)}`;

/**
 * In its largest unit.
 * @param {number} milliseconds
 */
export function roughly(milliseconds) {
  const [size, unit] = UNITS.find(([size]) => milliseconds >= size) ?? [1000, "s"];
  return `${Math.max(0, Math.floor(milliseconds / size))} ${unit}`;
}

/** @param {number} time */
export function ago(time) {
  const passed = Date.now() - time;
  return passed < 10_000 ? "just now" : `${roughly(passed)} ago`;
}

/**
 * To three digits.
 * @param {number} milliseconds
 */
export function precisely(milliseconds) {
  if (milliseconds >= 600_000) return roughly(milliseconds);
  if (milliseconds >= 1000) return `${Number((milliseconds / 1000).toPrecision(3))} s`;
  if (milliseconds >= 1) return `${Number(milliseconds.toPrecision(3))} ms`;
  return `${Math.round(milliseconds * 1000)} µs`;
}

/**
 * @template Item
 * @param {Item[]} items
 * @param {(item: Item) => number} measure
 */
export const sum = (items, measure) => items.reduce((total, item) => total + measure(item), 0);

/** @param {{ input: number, output: number }} use */
export const tokens = (use) => use.input + use.output;
