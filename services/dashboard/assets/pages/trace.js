// One trace, as a waterfall.

/** @import { View } from "../live.js" */
/** @import { Span } from "../types.js" */

import { get } from "../api.js";
import { h, href, link } from "../dom.js";
import { count, moment, precisely, short } from "../format.js";
import { badge, card, empty, facts, heading } from "../parts.js";
import { service } from "./traces.js";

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
  const end = spans.reduce((end, span) => Math.max(end, span.start + span.duration), 0);
  const length = Math.max(end - first.start, 0.001);
  const rows = [...inTreeOrder(spans)].map(([span, depth]) => {
    const offset = span.start - first.start;
    const place = { "--from": `${offset / length}`, "--share": `${span.duration / length}` };
    const summary = h(
      "summary",
      { "data-key": span.id, "data-service": span.service },
      h(
        "span",
        { class: "name", title: span.name, "--depth": `${Math.min(depth, MAX_INDENT)}` },
        service(span.service),
        span.failed && badge("failed"),
        h("span", {}, span.name.replace(/^\/?bulkhead\.\w+\.v\d+\./, "")),
      ),
      h("span", "track", h("i", place)),
      h("span", "number", precisely(span.duration)),
    );
    const about = facts([["starts at", precisely(offset)], ...Object.entries(span.attributes)]);
    return h("li", {}, h("details", {}, summary, about));
  });
  const marks = [0, 1, 2, 3, 4].map((n) => h("span", {}, n ? precisely((length * n) / 4) : "0"));
  const ruler = h("div", "ruler", h("span", {}, "Span"), h("div", {}, marks));
  const services = count(new Set(spans.map((span) => span.service)).size, "service");
  const totals = [moment(first.start), precisely(length), count(spans.length, "span"), services];
  const body = [ruler, h("ol", "waterfall", rows)];
  return card(first.name, body, h("span", "muted", totals.join(" · ")));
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
