// Grants, in force or proposed.

/** @import { View } from "./live.js" */
/** @import { Diff, Grant, Line, Params } from "./types.js" */

import { get, post } from "./api.js";
import { ask } from "./dialog.js";
import { h, icon } from "./dom.js";
import { count } from "./format.js";
import { badge, button, empty, idLink } from "./parts.js";

/**
 * All that a change adds and removes, with nothing cut short.
 * @param {Diff} described
 */
export function diff({ lines, warnings }) {
  const risks = warnings.map((text) => h("li", "warn risk", icon("warning"), h("span", {}, text)));
  return h("ul", "diff", lines.map(line), risks);
}

/**
 * @param {View} view
 * @param {Params} filter
 * @param {string} none What it means that there are none.
 */
export function grantList(view, filter, none) {
  const draw = async () => {
    const [grants, { canDecide }] = await Promise.all([get("grants", filter), get("status")]);
    if (!grants.length) return empty("approvals", "No grants", none);
    const rows = grants.map((grant) => {
      const notes = [
        grant.session ? "One session" : "Whole group",
        grant.usesLeft !== null && ` · ${count(grant.usesLeft, "use")} left`,
        !filter.change && [" · change ", idLink("approvals", grant.change)],
      ];
      const revoke = button(
        `revoke ${grant.id}`,
        "Revoke",
        () => askToRevoke(view, grant),
        "small",
      );
      const end = grant.state === "active" ? canDecide && revoke : badge(grant.state);
      return h("li", {}, h("div", {}, rule(grant.text), h("small", {}, notes)), end);
    });
    return h("ul", "grants", rows);
  };
  return view.live(draw);
}

/**
 * A rule's description starts with its kind.
 * @param {string} text
 */
export function rule(text) {
  const [kind = ""] = /^\w+:/.exec(text) ?? [];
  return h("span", "rule", h("b", {}, kind), text.slice(kind.length));
}

/** @param {Line} described */
function line({ adds, text }) {
  const sign = h("b", { role: "img", "aria-label": adds ? "adds" : "removes" }, adds ? "+" : "−");
  return h("li", adds ? "good" : "bad", sign, rule(text));
}

/**
 * @param {View} view
 * @param {Grant} grant
 */
function askToRevoke(view, grant) {
  const who = grant.session ? `Session ${grant.session}` : `Every session of ${grant.group}`;
  ask({
    title: "Revoke this grant?",
    body: [
      h("ul", "diff", line({ adds: false, text: grant.text })),
      h("p", {}, `${who} loses it at once, and for good. A sandbox that was built from it stops.`),
    ],
    verb: "Revoke",
    kind: "danger",
    act: () => post("grants/:id/revoke", { id: grant.id }).then(() => view.refresh()),
  });
}
