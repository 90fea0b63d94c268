// The search for traces.

/** @import { View } from "../live.js" */

import { get, wholeSessionId } from "../api.js";
import { h, href, link } from "../dom.js";
import { moment, precisely, whole } from "../format.js";
import { badge, empty, filters, heading, idLink, input, pager, select, table } from "../parts.js";

const SERVICES = ["gateway", "isolator", "keyvault", "egress-proxy"];

/** @param {View} view */
export function traces(view) {
  const form = filters(
    view,
    input("text", "Search", "A name, host, model or trace id"),
    input("session", "Session", "Any"),
    select("service", "Service", [["", "Any"], ...SERVICES.map(choice)]),
    select("failed", "Outcome", [
      ["", "Any"],
      ["true", "Failed or blocked"],
    ]),
  );
  const subtitle = "Each follows one request through the services.";
  return [heading("Traces", subtitle), h("section", "card", form, results(view))];
}

/**
 * A service's name, in its colour.
 * @param {string} name
 */
export function service(name) {
  return h("span", { class: "service", "data-service": name }, name);
}

/**
 * Without an RPC's package.
 * @param {string} name
 */
export function spanName(name) {
  return name.replace(/^bulkhead\.\w+\.v\d+\./, "");
}

/**
 * @param {string} name
 * @returns {[string, string]}
 */
function choice(name) {
  return [name, name];
}

/** @param {View} view */
function results(view) {
  return view.live(async () => {
    const session = await wholeSessionId(view.params.session);
    const { items, next } = await get("traces", { ...view.params, session });
    const hint = "The collector keeps only recent traces, and a new one takes a moment to arrive.";
    if (!items.length) return empty("traces", "No traces match", hint);
    const rows = items.map((trace) => [
      link(
        href("traces", trace.id),
        [trace.failed && badge("failed"), spanName(trace.name)],
        "row-link",
      ),
      h("span", "chips", trace.services.map(service)),
      idLink("sessions", trace.session),
      whole(trace.spanCount),
      precisely(trace.duration),
      moment(trace.start),
    ]);
    const list = table(
      [
        ["Trace"],
        ["Services", "23rem"],
        ["Session", "6.5rem"],
        ["Spans", "5rem", "number"],
        ["Duration", "6.5rem", "number"],
        ["Started", "9.5rem", "muted"],
      ],
      rows,
    );
    return [list, pager(view, next)];
  });
}
