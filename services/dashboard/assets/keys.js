// Keyboard shortcuts. None of them decides anything.

import { modal } from "./dialog.js";
import { h, href } from "./dom.js";
import { button, facts } from "./parts.js";

const THEME = "bulkhead-theme";

/** @param {string[]} sections Those that the keys 1, 2 and so on open. */
export function listen(sections) {
  document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
  const actions = new Map([
    ["j", () => moveFocus(1)],
    ["k", () => moveFocus(-1)],
    ["/", () => document.querySelector("main")?.querySelector("input")?.focus()],
    ["t", switchTheme],
    ["?", showHelp],
  ]);
  for (const [index, section] of sections.entries()) {
    actions.set(`${index + 1}`, () => location.assign(href(section)));
  }
  addEventListener("keydown", (event) => {
    const field = event.target instanceof HTMLElement && event.target.closest("input, select");
    if (field instanceof HTMLElement && event.key === "Escape") field.blur();
    const action = actions.get(event.key);
    const isChord = event.ctrlKey || event.metaKey || event.altKey;
    if (!action || field || isChord || document.querySelector("dialog")) return;
    event.preventDefault();
    action();
  });
}

export function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme || system) === "dark" ? "light" : "dark";
  localStorage.setItem(THEME, dataset.theme);
}

export function showHelp() {
  const keys = facts([
    ["1 to 5", "Go to a page"],
    ["j, k", "Next and previous row"],
    ["Enter", "Open the row"],
    ["/", "Search or filter"],
    ["t", "Switch between light and dark"],
    ["Esc", "Close a dialog, or leave a field"],
  ]);
  const close = button("close", "Close", () => dialog.close());
  const dialog = modal("Keyboard shortcuts", keys, h("footer", {}, close));
}

/** @param {1 | -1} step */
function moveFocus(step) {
  const rows = [...document.querySelectorAll("main .row-link, main summary")];
  const place = document.activeElement ? rows.indexOf(document.activeElement) : -1;
  const next = rows[place < 0 ? 0 : place + step];
  if (next instanceof HTMLElement) next.focus();
}
