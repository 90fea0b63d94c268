// The changes that wait for a decision, and those that have had one.

/** @import { View } from "../live.js" */
/** @import { Change } from "../types.js" */

import { get } from "../api.js";
import { h, href, link } from "../dom.js";
import { short } from "../format.js";
import { rule } from "../grants.js";
import { badge, empty, heading, pager, table, tabs, when } from "../parts.js";

/** @param {View} view */
export function approvals(view) {
  const choices = tabs(view, "show", [
    ["", "Waiting"],
    ["all", "History"],
  ]);
  const list = view.params.show === "all" ? history(view) : queue(view);
  return [
    heading("Approvals", "Nothing is granted until a person signs for it.", choices),
    h("section", "card", list),
  ];
}

/** @param {Change} change */
export function headline({ headline, lineCount }) {
  const rest = lineCount > 1 && h("span", "more", `1 of ${lineCount}`);
  return [rest, !headline.adds && "Remove ", rule(headline.text)];
}

/** @param {Change} change */
export function asker({ requester: { kind, name } }) {
  if (kind === "operator") return name;
  return `${kind === "agent" ? "agent" : "blocked request"} in ${short(name)}`;
}

/**
 * Rows keep their places for the whole visit: new changes join at the end, and decided ones stay.
 * @param {View} view
 */
function queue(view) {
  /** @type {Map<string, Change>} */
  const shown = new Map();
  return view.live(async () => {
    const { items, next } = await get("changes", { pending: true, page: view.params.page });
    const listed = new Set(items.map(({ id }) => id));
    const gone = [...shown.values()].filter(
      ({ id, progress }) => progress.state === "pending" && !listed.has(id),
    );
    const decided = await Promise.all(gone.map(({ id }) => get("changes/:id", { id })));
    for (const change of [...items.toReversed(), ...decided.map(({ change }) => change)]) {
      shown.set(change.id, change);
    }
    const hint = "A blocked request, or an agent that asks for more, shows here at once.";
    const none = empty("check", "Nothing waits for you", hint);
    return [shown.size ? changeTable([...shown.values()]) : none, pager(view, next)];
  });
}

/** @param {View} view */
function history(view) {
  const draw = async () => {
    const { items, next } = await get("changes", { page: view.params.page });
    const hint = "Propose one with `bulkhead change submit --file POLICY`.";
    if (!items.length) return empty("approvals", "No changes yet", hint);
    return [changeTable(items), pager(view, next)];
  };
  return view.live(draw, { steady: true });
}

/** @param {Change[]} changes */
function changeTable(changes) {
  return table(
    [
      ["Change"],
      ["Group", "10rem"],
      ["Asked by", "14.5rem", "muted"],
      ["Times", "5rem", "number"],
      ["First asked", "7.5rem", "muted"],
      ["State", "8rem"],
    ],
    changes.map((change) => [
      link(href("approvals", change.id), headline(change), "row-link"),
      change.group,
      asker(change),
      `${change.progress.requestCount}`,
      when(change.created),
      badge(change.progress.state),
    ]),
  );
}
