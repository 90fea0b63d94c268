// Every session, newest first.

/** @import { View } from "../live.js" */
/** @import { Child, Session } from "../types.js" */

import { get } from "../api.js";
import { h, href, link } from "../dom.js";
import { compact, inSeconds, short, sum, tokens } from "../format.js";
import { badge, empty, heading, pager, table, tabs, when } from "../parts.js";

/** @param {View} view */
export function sessions(view) {
  const { show, page } = view.params;
  const choices = tabs(view, "show", [
    ["", "All"],
    ["running", "Running"],
  ]);
  const list = view.live(async () => {
    const { items, next } = await get("sessions", { running: show === "running", page });
    return [await sessionTable(items), pager(view, next)];
  });
  const subtitle = "Each is one sandbox, with no network and no keys.";
  return [heading("Sessions", subtitle, choices), h("section", "card", list)];
}

/**
 * @param {Session[]} items
 * @param {{ isBrief?: boolean }} [options] A brief table is of running sessions.
 */
export async function sessionTable(items, { isBrief = false } = {}) {
  const hint = "Start one with `bulkhead chat --group GROUP` or `bulkhead run`.";
  if (!items.length) return empty("sessions", "No sessions here", hint);
  // The proxy keeps the usage, and the list is of use without it.
  const since = inSeconds(Math.min(...items.map(({ created }) => created)));
  const usage = await get("usage", { since }).catch(() => null);
  const spent = usage && Map.groupBy(usage, ({ session }) => session);
  /** @type {Parameters<typeof table>[0]} */
  const columns = [
    ["Session", "7rem"],
    ["Group"],
    ["Program"],
    ["Runtime", "6rem", "muted"],
    ["Tokens", "6.5rem", "number"],
    ["Started", "7.5rem", "muted"],
    ["By", "8rem", "muted"],
    ["State", "14rem"],
  ];
  const shown = isBrief ? 6 : columns.length;
  /** @type {(session: Session) => Child[]} */
  const row = (session) => [
    link(href("sessions", session.id), short(session.id), "row-link id"),
    session.group,
    program(session),
    session.runtime,
    spent ? compact(sum(spent.get(session.id) ?? [], tokens)) : "?",
    when(session.created),
    session.createdBy,
    state(session),
  ];
  return table(
    columns.slice(0, shown),
    items.map((session) => row(session).slice(0, shown)),
  );
}

/** @param {Session} session */
export function program(session) {
  return session.program
    ? h("span", "subject", session.program)
    : h("span", "muted", "none (chat)");
}

/** @param {Session} session */
export function state({ state, stopReason, exitCode }) {
  const why = exitCode === null ? stopReason : `status ${exitCode}`;
  return h("span", "chips", badge(state), state === "stopped" && h("span", "muted", why));
}
