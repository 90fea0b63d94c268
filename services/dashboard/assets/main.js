// The frame round the pages, the router, and the loop that keeps them live.

/** @import { Icon } from "./dom.js" */
/** @import { Child, Status } from "./types.js" */

import { explain, get, LoggedOut, logIn } from "./api.js";
import { h, href, icon, keepingFocus, link, nodes, patch } from "./dom.js";
import { listen, showHelp, switchTheme } from "./keys.js";
import { View } from "./live.js";
import { approvals } from "./pages/approvals.js";
import { audit } from "./pages/audit.js";
import { change } from "./pages/change.js";
import { overview } from "./pages/overview.js";
import { session } from "./pages/session.js";
import { sessions } from "./pages/sessions.js";
import { trace } from "./pages/trace.js";
import { traces } from "./pages/traces.js";
import { button, empty, input, prose } from "./parts.js";

/** The least time between refreshes. A slow refresh earns a longer rest. */
const REST = 1000;

/** @typedef {(view: View) => Child} Draw */

/** @type {{ name: Icon, title: string, list: Draw, item?: Draw }[]} */
const SECTIONS = [
  { name: "overview", title: "Overview", list: overview },
  { name: "approvals", title: "Approvals", list: approvals, item: change },
  { name: "sessions", title: "Sessions", list: sessions, item: session },
  { name: "traces", title: "Traces", list: traces, item: trace },
  { name: "audit", title: "Audit", list: audit },
];

const main = h("main");
const navigation = h("nav", { "aria-label": "Pages" });
const presence = h("div", "presence");
const trouble = h("div", { class: "trouble", role: "alert" });
let view = new View("");
let waiting = "";

listen(SECTIONS.map(({ name }) => name));
addEventListener("hashchange", route);
document.body.replaceChildren(sidebar(), main, trouble);
route();
follow();

function route() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (key !== null) {
    logIn(key);
    history.replaceState(null, "", href("overview"));
    if (main.hasChildNodes() && !main.isConnected) return location.reload();
  }
  view = new View(location.hash);
  const section = SECTIONS.find(({ name }) => name === view.section);
  const draw = view.id ? section?.item : section?.list;
  const page = draw?.(view) ?? empty("warning", "There is no such page", "Choose one on the left.");
  document.querySelector("dialog")?.close();
  keepingFocus(() => main.replaceChildren(...nodes(page)));
  if (!main.contains(document.activeElement)) main.querySelector("h1")?.focus();
  scrollTo(0, 0);
  drawNavigation();
  view.refresh();
}

/** Refreshes whenever the audit log grows, and every few seconds when it does not. */
async function follow() {
  for (let after = 0; ; ) {
    const started = performance.now();
    try {
      drawPresence(await get("status"));
      await Promise.all([countWaiting(), view.refresh()]);
      patch(trouble, []);
      await rest(Math.max(REST, 2 * (performance.now() - started)));
      after = await get("records/newest", { after });
    } catch (error) {
      if (error instanceof LoggedOut) return askForKey();
      patch(presence, [h("div", "state bad", "Offline")]);
      patch(trouble, [h("p", {}, h("strong", {}, "Not live. "), prose(explain(error)))]);
      await rest(2 * REST);
    }
  }
}

/**
 * Waits, and then until the tab is in sight.
 * @param {number} milliseconds
 */
async function rest(milliseconds) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  if (!document.hidden) return;
  await new Promise((resolve) => addEventListener("visibilitychange", resolve, { once: true }));
}

async function countWaiting() {
  const page = await get("changes", { pending: true });
  waiting = page.items.length ? `${page.items.length}${page.next && "+"}` : "";
  drawNavigation();
}

function sidebar() {
  const tools = [
    button("theme", [icon("theme"), "Theme"], switchTheme, "quiet"),
    button("keys", [icon("keys"), "Keys"], showHelp, "quiet"),
  ];
  return h("aside", "sidebar", brand(), navigation, presence, h("div", "tools", tools));
}

function brand() {
  return h("div", "brand", h("img", { src: "/icon.svg", alt: "" }), "Bulkhead");
}

function drawNavigation() {
  const links = SECTIONS.map(({ name, title }) => {
    const count = name === "approvals" && waiting && h("span", "count", waiting);
    const item = link(href(name), [icon(name), title, count]);
    if (name !== view.section) return item;
    item.setAttribute("aria-current", "page");
    document.title = `${waiting && `(${waiting}) `}${title} · Bulkhead`;
    return item;
  });
  patch(navigation, links);
}

/** @param {Status} status */
function drawPresence(status) {
  const who = status.canDecide ? `Signing as ${status.operator}` : "Read-only";
  const version = `Version ${status.version}`;
  patch(presence, [h("div", "state good", "Live"), h("div", {}, who), h("div", {}, version)]);
}

function askForKey() {
  const field = input("key", "Login link", "Paste the login link", "password");
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    logIn(field.value.replace(/^.*#key=/, ""));
    location.reload();
  };
  const hint =
    "Open the link that `bulkhead up` printed. To approve changes too, run `bulkhead dashboard`.";
  const form = h("form", { submit }, field, h("button", "button primary", "Log in"));
  const words = [h("h1", {}, "This tab is not logged in"), h("p", {}, prose(hint))];
  document.body.replaceChildren(h("section", "login card", brand(), words, form));
  field.focus();
}
