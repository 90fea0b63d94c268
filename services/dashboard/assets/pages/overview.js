// What is running, what was blocked, what waits and what it cost.

/** @import { View } from "../live.js" */
/** @import { Activity, Child } from "../types.js" */

import { get } from "../api.js";
import { chart, legend } from "../chart.js";
import { h, href, link } from "../dom.js";
import { request } from "../events.js";
import { ago, compact, count, short, sum, tokens } from "../format.js";
import { badge, card, empty, heading, prose, tabs, when } from "../parts.js";
import { asker, headline } from "./approvals.js";
import { sessionTable } from "./sessions.js";

const ROWS = 4;
const SESSION_ROWS = 8;
const HOUR = { name: "1h", words: "last hour", seconds: 60, steps: 60 };
const RANGES = [
  HOUR,
  { name: "10m", words: "last 10 minutes", seconds: 10, steps: 60 },
  { name: "24h", words: "last 24 hours", seconds: 1800, steps: 48 },
  { name: "7d", words: "last 7 days", seconds: 10_800, steps: 56 },
];

/** @param {View} view */
export function overview(view) {
  const range = RANGES.find(({ name }) => name === view.params.range) ?? HOUR;
  const activity = () => get("activity", { seconds: range.seconds, steps: range.steps });
  /** @type {(title: string, series: import("../chart.js").Series[]) => Child} */
  const graph = (title, series) =>
    card(
      title,
      view.live(async () => chart(await activity(), series)),
      legend(series),
    );
  const ranges = [...RANGES].sort((a, b) => a.seconds - b.seconds).map(({ name }) => name);
  view.params.range = range.name;
  const choices = tabs(
    view,
    "range",
    ranges.map((name) => [name, name]),
  );
  const blockedLog = href("audit", "", { kind: "request.blocked" });
  return [
    heading("Overview", view.live(deployment), choices),
    h(
      "div",
      "tiles",
      view.live(runningTile),
      view.live(waitingTile),
      view.live(async () => blockedTile(await activity(), range.words)),
      view.live(async () => tokenTile(await activity(), range.words)),
    ),
    h(
      "div",
      "pair graphs",
      graph("Requests", ["allowed", "blocked"]),
      graph("Tokens", ["input", "output"]),
    ),
    h(
      "div",
      "pair feeds",
      card("Waiting for you", view.live(waiting, { steady: true }), more(href("approvals"))),
      card("Recently blocked", view.live(blocked, { steady: true }), more(blockedLog)),
    ),
    h(
      "div",
      "split",
      card("Running sessions", view.live(running), more(href("sessions"))),
      card("Services", view.live(services)),
    ),
  ];
}

/** @param {string} address */
function more(address) {
  return link(address, "See all");
}

async function deployment() {
  const status = await get("status");
  const down = status.services.filter(({ ready }) => !ready).map(({ name }) => name);
  return h(
    "div",
    "chips",
    badge(`${status.posture} posture`, status.posture === "hardened" ? "good" : "warn"),
    status.runtime && badge(status.runtime, status.runtime === "gVisor" ? "good" : "warn"),
    down.length
      ? badge(`not ready: ${down.join(", ")}`, "bad")
      : badge("all services ready", "good"),
    `Deployment ${short(status.deployment)}`,
  );
}

/**
 * @param {string} address
 * @param {string} label
 * @param {string} value
 * @param {string} note
 * @param {string | false} [tone]
 */
function tile(address, label, value, note, tone) {
  const parts = [h("span", {}, label), h("strong", {}, value), h("small", {}, note)];
  return link(address, parts, `card tile ${tone || ""}`);
}

async function runningTile() {
  const { items, next } = await get("sessions", { running: true });
  const groups = new Set(items.map(({ group }) => group)).size;
  const note = groups ? `in ${count(groups, "group")}` : "no sandbox is up";
  const address = href("sessions", "", { show: "running" });
  return tile(address, "Running sessions", `${items.length}${next && "+"}`, note);
}

async function waitingTile() {
  const { items, next } = await get("changes", { pending: true });
  const oldest = items.at(-1);
  const note = oldest ? `${next ? "one" : "oldest"} asked ${ago(oldest.created)}` : "all decided";
  const value = `${items.length}${next && "+"}`;
  return tile(href("approvals"), "Waiting for you", value, note, oldest && "warn");
}

/**
 * @param {Activity[]} steps
 * @param {string} period
 */
function blockedTile(steps, period) {
  const refused = sum(steps, (step) => step.blocked);
  const note = `${compact(sum(steps, (step) => step.allowed))} allowed, ${period}`;
  const address = href("audit", "", { kind: "request.blocked" });
  return tile(address, "Blocked requests", compact(refused), note, refused > 0 && "bad");
}

/**
 * @param {Activity[]} steps
 * @param {string} period
 */
function tokenTile(steps, period) {
  const note = `${compact(sum(steps, (step) => step.output))} of them output, ${period}`;
  const address = href("audit", "", { kind: "model.usage" });
  return tile(address, "Tokens used", compact(sum(steps, tokens)), note);
}

/** @param {[address: string, title: Child, note: string, time: number][]} items */
function feed(items) {
  const rows = items.slice(0, ROWS).map(([address, title, note, time]) => {
    const words = h("div", {}, link(address, title, "row-link"), h("small", {}, note));
    return h("li", {}, words, when(time));
  });
  return h("ul", "feed", rows);
}

async function waiting() {
  const { items } = await get("changes", { pending: true });
  const hint = "A blocked request, or an agent that asks for more, shows here.";
  if (!items.length) return empty("check", "Nothing waits for you", hint);
  return feed(
    items.map((change) => [
      href("approvals", change.id),
      headline(change),
      `${change.group} · ${asker(change)}`,
      change.created,
    ]),
  );
}

async function blocked() {
  const { items } = await get("records", { kind: "request.blocked" });
  const hint = "Every request so far has fitted a grant.";
  if (!items.length) return empty("check", "Nothing has been blocked", hint);
  const repeats = Map.groupBy(items, ({ session, details }) => session + request(details));
  return feed(
    [...repeats.values()].flatMap(([record, ...earlier]) => {
      if (!record) return [];
      const { details, session, group, time } = record;
      const times = earlier.length ? ` · ${earlier.length + 1} times` : "";
      const note = `${group} · ${(details.rule ?? "").replaceAll(/[-_]/g, " ")}${times}`;
      const address = details.change
        ? href("approvals", details.change)
        : href("sessions", session);
      return [[address, h("span", "subject", request(details)), note, time]];
    }),
  );
}

async function running() {
  const { items } = await get("sessions", { running: true });
  return sessionTable(items.slice(0, SESSION_ROWS), { isBrief: true });
}

async function services() {
  const status = await get("status");
  const rows = status.services.map(({ name, ready, problem }) => {
    const state = h("span", `state ${ready ? "good" : "bad"}`, ready ? "Ready" : "Not ready");
    return h("li", {}, name, state, problem && h("small", {}, prose(problem)));
  });
  return h("ul", "services", rows);
}
