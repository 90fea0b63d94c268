// The question that comes before anything that cannot be undone.

/** @import { Child } from "./types.js" */

import { explain } from "./api.js";
import { h } from "./dom.js";
import { button, prose } from "./parts.js";

/**
 * A modal is outside every live panel, so nothing in it changes while it is open.
 * @param {string} title
 * @param {Child[]} content
 */
export function modal(title, ...content) {
  const head = h("h2", { tabindex: "-1", autofocus: true }, title);
  const dialog = h("dialog", { "aria-label": title }, head, content);
  dialog.addEventListener("close", () => dialog.remove());
  document.querySelector("dialog")?.close();
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

/**
 * @param {string} title
 * @param {unknown} error
 */
export function complain(title, error) {
  const close = button("close", "Close", () => dialog.close());
  const dialog = modal(title, h("p", {}, prose(explain(error))), h("footer", {}, close));
}

/**
 * Asks, and acts on a yes. The focus starts on the title, so a repeated key press agrees to nothing.
 * @param {{ title: string, body: Child, verb: string, kind: string, act: () => Promise<unknown> }} question
 */
export function ask({ title, body, verb, kind, act }) {
  /** @param {Event} event */
  const agree = async (event) => {
    // The second half of a double click was aimed at whatever opened this.
    if (event instanceof MouseEvent && event.detail > 1) return;
    yes.disabled = true;
    yes.textContent = "Working…";
    no.textContent = "Hide";
    await act().then(
      () => dialog.close(),
      (error) => complain("That did not work", error),
    );
  };
  const yes = button("confirm", verb, agree, kind);
  const no = button("cancel", "Cancel", () => dialog.close());
  const dialog = modal(title, body, h("footer", {}, no, yes));
}
