// One trace, as a waterfall.

/** @import { View } from "../live.js" */
/** @import { Span } from "../types.js" */

import { get } from "../api.js";
import { h, href, link } from "../dom.js";
import { count, moment, precisely, short, sum } from "../format.js";
import { badge, card, empty, facts, heading } from "../parts.js";
import { service, spanName } from "./traces.js";

const MAX_INDENT = 10;

/** @param {View} view */
export function trace(view) {
  const title = [link(href("traces"), "Traces"), `Trace ${short(view.id)}`];
  const body = view.live(async () => waterfall(await get("traces/:id", { id: view.id })));
  return [heading(title, h("code", {}, view.id)), body];
}

/** @param {Span[]} spans In the order that they started. */
function waterfall(spans) {
  const [first] = spans;
  if (!first) return empty("traces", "No spans", "The collector keeps only recent traces.");
  const { length, pauses, place, timeAt } = timescale(spans, first.start);
  const rows = [...inTreeOrder(spans)].map(([span, depth]) => {
    const name = h(
      "span",
      { class: "name", title: span.name, "--depth": `${Math.min(depth, MAX_INDENT)}` },
      service(span.service),
      h("span", {}, spanName(span.name)),
      span.failed &&
        badge(span.attributes["bulkhead.verdict"] === "blocked" ? "blocked" : "failed"),
    );
    const summary = h(
      "summary",
      { "data-key": span.id, "data-service": span.service },
      name,
      h("span", "track", h("i", place(span))),
      h("span", "number", precisely(span.duration)),
    );
    const offset = precisely(span.start - first.start);
    const about = facts([["starts at", offset], ...Object.entries(span.attributes)]);
    return h("li", {}, h("details", {}, summary, about));
  });
  const marks = [0, 1, 2, 3, 4].map((n) => h("span", {}, n ? precisely(timeAt(n / 4)) : "0"));
  const ruler = h("div", "ruler", h("span", {}, "Span"), h("div", {}, marks));
  const bands = h(
    "div",
    "pauses",
    h(
      "div",
      {},
      pauses.map((pause) => h("i", place(pause))),
    ),
  );
  const totals = [
    moment(first.start),
    precisely(length),
    count(spans.length, "span"),
    count(new Set(spans.map((span) => span.service)).size, "service"),
    pauses.length > 0 && `${count(pauses.length, "pause")} shortened`,
  ];
  const body = [ruler, h("div", "spans", bands, h("ol", "waterfall", rows))];
  return card(spanName(first.name), body, h("span", "muted", totals.filter(Boolean).join(" · ")));
}

/**
 * Maps time to width. A change's trace waits minutes for a person between steps of milliseconds,
 * so a pause that is longer than all the work is drawn short.
 * @param {Span[]} spans
 * @param {number} origin
 */
function timescale(spans, origin) {
  /** @type {{ start: number, duration: number }[]} */
  const gaps = [];
  let end = origin;
  for (const { start, duration } of spans) {
    if (start > end) gaps.push({ start: end, duration: start - end });
    end = Math.max(end, start + duration);
  }
  const work = Math.max(end - origin - sum(gaps, (gap) => gap.duration), 0.001);
  const pauses = gaps.filter((gap) => gap.duration > work);
  const room = work / Math.max(8, 2 * pauses.length);
  /** @param {number} time Never inside a pause. */
  const drawn = (time) =>
    time - origin - sum(pauses, (it) => (it.start < time ? it.duration - room : 0));
  const width = Math.max(drawn(end), 0.001);
  return {
    length: end - origin,
    pauses,
    /** @param {{ start: number, duration: number }} part */
    place: ({ start, duration }) => ({
      "--from": `${drawn(start) / width}`,
      "--share": `${(drawn(start + duration) - drawn(start)) / width}`,
    }),
    /** @param {number} share */
    timeAt: (share) => {
      const passed = (/** @type {number} */ start) => (share * width - drawn(start)) / room;
      const cut = pauses.map(
        (it) => Math.min(1, Math.max(0, passed(it.start))) * (it.duration - room),
      );
      return share * width + sum(cut, (time) => time);
    },
  };
}

/**
 * Each span after its parent, with its depth. One whose parent has yet to arrive is a root.
 * @param {Span[]} spans
 */
function inTreeOrder(spans) {
  const ids = new Set(spans.map(({ id }) => id));
  const children = Map.groupBy(spans, ({ parent }) => parent);
  /** @type {Map<Span, number>} */
  const depths = new Map();
  /** @type {(span: Span, depth: number) => void} */
  const visit = (span, depth) => {
    if (depths.has(span)) return;
    depths.set(span, depth);
    for (const child of children.get(span.id) ?? []) visit(child, depth + 1);
  };
  for (const span of [...spans.filter(({ parent }) => !ids.has(parent)), ...spans]) visit(span, 0);
  return depths;
}
