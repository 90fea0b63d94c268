// Stacked bars over time.

/** @import { Activity } from "./types.js" */

import { h } from "./dom.js";
import { clock, compact, day, moment, sum, whole } from "./format.js";

/** @typedef {"allowed" | "blocked" | "input" | "output"} Series */

/**
 * @param {Activity[]} steps
 * @param {Series[]} series From the bottom up.
 */
export function chart(steps, series) {
  /** @param {Activity} step */
  const height = (step) => sum(series, (name) => step[name]);
  const top = ceiling(Math.max(...steps.map(height)));
  const bars = steps.map((step) => {
    const values = series.map((name) => `${whole(step[name])} ${name}`);
    const parts = series
      .filter((name) => step[name] > 0)
      .map((name) => h("i", { class: name, "--share": `${step[name] / top}` }));
    return h("div", { title: `${moment(step.time)}: ${values.join(", ")}` }, parts);
  });
  const totals = series.map((name) => `${whole(sum(steps, (step) => step[name]))} ${name}`);
  const scale = [top, top / 2, 0].map((value) => h("span", {}, compact(value)));
  return h(
    "div",
    { class: "chart", role: "img", "aria-label": totals.join(", ") },
    h("div", "scale", scale),
    h("div", "bars", bars),
    h("div", "axis", times(steps)),
  );
}

/** @param {Series[]} series */
export function legend(series) {
  const items = series.map((name) => h("span", {}, h("i", name), name));
  return h("div", "legend", items);
}

/** @param {Activity[]} steps */
function times(steps) {
  const first = steps[0]?.time ?? 0;
  const length = Date.now() - first;
  const label = length > 2 * 86_400_000 ? day : (/** @type {number} */ t) => clock(t).slice(0, 5);
  const marks = [0, 1, 2].map((third) => label(first + (length * third) / 3));
  return [...marks, "now"].map((text) => h("span", {}, text));
}

/**
 * A round number that is no less than this one, and whose half is whole.
 * @param {number} value
 */
function ceiling(value) {
  const size = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  const rounds = [1, 2, 3, 4, 6, 8, 10].map((digit) => digit * size);
  return rounds.find((round) => round >= value && round % 2 === 0) ?? 10 * size;
}
