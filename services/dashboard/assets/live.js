// Panels that redraw themselves as the audit log grows.

/** @import { Child, Params } from "./types.js" */

import { explain } from "./api.js";
import { h, keepingFocus, nodes, patch } from "./dom.js";
import { empty } from "./parts.js";

/** One visit to one page. */
export class View {
  /** @type {(() => Promise<void>)[]} */
  #panels = [];

  /** @param {string} hash As in `#/SECTION/ID?PARAMS`. */
  constructor(hash) {
    const [path = "", search] = hash.split("?");
    const [, section, id] = path.split("/");
    this.section = section || "overview";
    this.id = id ?? "";
    /** @type {Record<string, string | undefined>} */
    this.params = Object.fromEntries(new URLSearchParams(search));
  }

  /**
   * A panel that is drawn again at every refresh, except while it is being read closely.
   * @param {() => Promise<Child>} draw
   * @param {{ steady?: boolean }} [options] A steady panel also holds still under the pointer.
   */
  live(draw, { steady = false } = {}) {
    const panel = h("div", { class: "live", "aria-busy": "true" });
    let started = 0;
    this.#panels.push(async () => {
      const turn = ++started;
      const content = await draw().catch(failure);
      const isHeld = isBeingRead(panel) || (steady && panel.matches(":hover"));
      if (turn !== started || (isHeld && panel.hasChildNodes())) return;
      panel.removeAttribute("aria-busy");
      keepingFocus(() => patch(panel, nodes(content)));
    });
    return panel;
  }

  /**
   * A panel that stays exactly as it was first drawn. It may make live panels of its own.
   * @param {() => Promise<Child>} draw
   */
  once(draw) {
    const panel = h("div", { class: "live", "aria-busy": "true" });
    let isTaken = false;
    this.#panels.push(async () => {
      if (isTaken) return;
      isTaken = true;
      const known = this.#panels.length;
      const content = await draw().catch((error) => {
        isTaken = false;
        return failure(error);
      });
      await Promise.all(this.#panels.slice(known).map((refresh) => refresh()));
      panel.removeAttribute("aria-busy");
      panel.replaceChildren(...nodes(content));
    });
    return panel;
  }

  async refresh() {
    await Promise.all(this.#panels.map((refresh) => refresh()));
  }

  /**
   * This page's parameters with some changed. It goes back to the first page unless told.
   * @param {Params} changes
   */
  with(changes) {
    return { ...this.params, page: "", ...changes };
  }
}

/** @param {Element} panel */
function isBeingRead(panel) {
  const selection = getSelection();
  const isSelected = selection?.type === "Range" && selection.containsNode(panel, true);
  return isSelected || panel.querySelector("details[open]") !== null;
}

/** @param {unknown} error */
function failure(error) {
  return h("div", "failure", empty("warning", "This could not be loaded", explain(error)));
}
