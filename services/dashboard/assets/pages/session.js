// One session: its grants, its budget and all that it did.

/** @import { View } from "../live.js" */
/** @import { Session } from "../types.js" */

import { get, Missing, post } from "../api.js";
import { ask } from "../dialog.js";
import { h, href, link } from "../dom.js";
import { timeline } from "../events.js";
import { compact, count, inSeconds, moment, short, sum, tokens } from "../format.js";
import { grantList } from "../grants.js";
import { button, card, empty, facts, heading, pager, tabs } from "../parts.js";
import { program, state } from "./sessions.js";

/** @param {View} view */
export function session(view) {
  const { id } = view;
  const load = () => get("sessions/:id", { id });
  const title = [link(href("sessions"), "Sessions"), `Session ${short(id)}`];
  const stop = view.live(async () => {
    const [it, status] = await Promise.all([load().catch(() => null), get("status")]);
    if (!it || it.state === "stopped" || !status.canDecide) return null;
    return button("stop", "Stop session", () => askToStop(view, it));
  });
  const traces = link(href("traces", "", { session: id }), "Traces", "button");
  const kinds = tabs(view, "kind", [
    ["", "All"],
    ["command", "Commands"],
    ["model", "Model"],
    ["request.blocked", "Blocked"],
    ["change", "Changes"],
  ]);
  const side = view.once(async () => {
    const isGone = await load().then(
      () => false,
      (error) => error instanceof Missing,
    );
    const hint = "It has been deleted, or never existed. The audit log keeps what it did.";
    if (isGone) return card("Sandbox", empty("box", "No such session", hint));
    const cards = [
      card(
        "Sandbox",
        view.live(async () => describe(await load())),
      ),
      card(
        "Token budget",
        view.live(async () => budget(await load())),
      ),
      card("Grants", grantList(view, { session: id }, "This session can reach nothing.")),
    ];
    return h("div", "stack", cards);
  });
  return [
    heading(title, h("code", {}, id), traces, stop),
    h("div", "split", card("Timeline", history(view), kinds), side),
  ];
}

/** @param {View} view */
function history(view) {
  return view.live(async () => {
    const { kind, page } = view.params;
    const { items, next } = await get("records", { session: view.id, kind, page });
    if (!items.length) return empty("audit", "Nothing yet", "Events show here as they happen.");
    return [timeline(items), pager(view, next)];
  });
}

/** @param {Session} it */
function describe(it) {
  return facts([
    ["State", state(it)],
    ["Group", it.group],
    ["Program", program(it)],
    ["Runtime", it.runtime],
    ["Image", it.image || "built-in, with no shell"],
    ["Workspace", it.workspace],
    ["Limits", it.limits],
    ["Started", `${moment(it.created)}, by ${it.createdBy}`],
    ["Stopped", !!it.stopped && moment(it.stopped)],
  ]);
}

/**
 * A call needs only one grant with room for it, so the largest budget is the one that binds.
 * @param {Session} it
 */
async function budget(it) {
  const [grants, own, today] = await Promise.all([
    get("grants", { session: it.id }),
    get("usage", { session: it.id }),
    get("usage", { group: it.group, since: inSeconds(Date.now()) }),
  ]);
  const budgets = grants.flatMap(({ budget }) => budget ?? []);
  if (!budgets.length && !own.length) return h("p", "budget muted", "No model has been granted.");
  const models = own.map((use) => `${use.model}: ${count(use.requests, "call")}`);
  return h(
    "div",
    "budget",
    meter("This session", sum(own, tokens), Math.max(0, ...budgets.map((it) => it.session))),
    meter("Its group, today", sum(today, tokens), Math.max(0, ...budgets.map((it) => it.day))),
    models.length > 0 && h("small", {}, models.join(" · ")),
  );
}

/**
 * @param {string} label
 * @param {number} used
 * @param {number} limit
 */
function meter(label, used, limit) {
  const share = limit ? Math.min(1, used / limit) : 1;
  const figures = h("span", "muted", h("strong", {}, compact(used)), ` of ${compact(limit)}`);
  const bar = h("div", { class: `meter ${share > 0.9 ? "bad" : "info"}`, "--share": `${share}` });
  return h("div", {}, h("p", {}, label, figures), bar);
}

/**
 * @param {View} view
 * @param {Session} it
 */
function askToStop(view, it) {
  const files = it.workspace === "disk" ? "Its workspace is kept." : "Its scratch files are lost.";
  ask({
    title: `Stop session ${short(it.id)} of ${it.group}?`,
    body: h("p", {}, `Its sandbox ends and its connections close. ${files}`),
    verb: "Stop session",
    kind: "danger",
    act: () => post("sessions/:id/stop", { id: it.id }).then(() => view.refresh()),
  });
}
