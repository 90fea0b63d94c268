// Builds elements. Text can enter the page only as a text node.

/** @import { Child, Params } from "./types.js" */

import { query } from "./api.js";

/** @typedef {Record<string, string | boolean | undefined | ((event: Event) => unknown)>} Attributes */

/**
 * An attribute whose value is a function is a listener, and one that starts with `--` is a CSS
 * variable. `data-key` names a control, so that it keeps the focus when it is redrawn.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string | Attributes} [attributes] A string is the class.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  const entries = typeof attributes === "string" ? { class: attributes } : attributes;
  for (const [name, value] of Object.entries(entries)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name.startsWith("--")) element.style.setProperty(name, `${value}`);
    else if (value) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
export function nodes(child) {
  if (!child) return [];
  if (Array.isArray(child)) return child.flatMap(nodes);
  return [typeof child === "string" ? document.createTextNode(child) : child];
}

/**
 * The address of a page. It is always a fragment, so no text can make a link that leaves.
 * @param {string} section
 * @param {string} [id]
 * @param {Params} [params]
 */
export function href(section, id = "", params = {}) {
  return `#/${section}${id && `/${encodeURIComponent(id)}`}${query(params)}`;
}

/**
 * @param {string} address From `href`.
 * @param {Child} content
 * @param {string} [className]
 */
export function link(address, content, className) {
  return h("a", { href: address, class: className, "data-key": address }, content);
}

/**
 * Does some redrawing, then gives the focus back to whatever has the key of what had it.
 * @param {() => void} redraw
 */
export function keepingFocus(redraw) {
  const focused = document.activeElement;
  const key = focused?.getAttribute("data-key");
  redraw();
  if (!key || focused?.isConnected) return;
  const heir = document.querySelector(`main [data-key="${CSS.escape(key)}"]`);
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/**
 * Gives `parent` these children, and leaves alone those that it already has.
 * @param {Node} parent
 * @param {Node[]} wanted
 */
export function patch(parent, wanted) {
  const present = [...parent.childNodes];
  for (const [index, next] of wanted.entries()) {
    const old = present[index];
    if (!old) parent.appendChild(next);
    else if (old.cloneNode().isEqualNode(next.cloneNode())) patch(old, [...next.childNodes]);
    else old.replaceWith(next);
  }
  for (const surplus of present.slice(wanted.length)) surplus.remove();
}

const ICONS = {
  overview: "M3 3h6v8H3zM13 3h4v4h-4zM13 11h4v6h-4zM3 15h6v2H3z",
  approvals: "M10 2.5 4 5v5c0 3.5 2.5 6 6 7.5 3.5-1.5 6-4 6-7.5V5zM7.5 10l2 2 3.5-4",
  sessions: "M2.5 4h15v12h-15zM6 8l2.5 2L6 12M10.5 12.5H14",
  traces: "M3 4.5h9M6 8.2h11M8 11.8h5M11 15.5h6",
  audit: "M5 2.5h10v15H5zM8 6.5h4M8 10h4M8 13.5h2",
  theme: "M10 3a7 7 0 1 0 7 8 5.5 5.5 0 0 1-7-8z",
  keys: "M2.5 5.5h15v9h-15zM6 8.5h.1M10 8.5h.1M14 8.5h.1M7 11.8h6",
  check: "M4.5 10.5l3.5 3.5 7.5-8",
  block: "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14zM5 5l10 10",
  warning: "M10 3 2.5 16.5h15zM10 8.5v3.5M10 14.2v.1",
  out: "M6 14l8-8M7 6h7v7",
  model: "M10 3l1.8 5.2L17 10l-5.2 1.8L10 17l-1.8-5.2L3 10l5.2-1.8z",
  key: "M6.5 7a3 3 0 1 0 0 6 3 3 0 0 0 0-6zM9.5 10H17v3M14 10v2",
  box: "M10 2.5 3.5 6v8l6.5 3.5 6.5-3.5V6zM3.5 6 10 9.5 16.5 6M10 9.5v8",
};

/** @typedef {keyof typeof ICONS} Icon */

/** @param {Icon} name */
export function icon(name) {
  const namespace = "http://www.w3.org/2000/svg";
  const svg = document.createElementNS(namespace, "svg");
  svg.setAttribute("viewBox", "0 0 20 20");
  svg.setAttribute("aria-hidden", "true");
  svg.appendChild(document.createElementNS(namespace, "path")).setAttribute("d", ICONS[name]);
  return svg;
}
