// The pieces that pages are made of.

/** @import { Icon } from "./dom.js" */
/** @import { View } from "./live.js" */
/** @import { Child } from "./types.js" */

import { h, href, icon, link } from "./dom.js";
import { ago, moment, short } from "./format.js";

/** @typedef {"good" | "bad" | "warn" | "info" | "plain"} Tone */

/** @type {Map<string, Tone>} */
const TONES = new Map([
  ["running", "good"],
  ["approved", "good"],
  ["active", "good"],
  ["starting", "info"],
  ["pending", "warn"],
  ["suspended", "warn"],
  ["rejected", "bad"],
  ["revoked", "bad"],
  ["failed", "bad"],
  ["blocked", "bad"],
]);

/**
 * @param {Child} title
 * @param {Child} subtitle
 * @param {Child[]} tools
 */
export function heading(title, subtitle, ...tools) {
  const words = h("div", {}, h("h1", { tabindex: "-1" }, title), h("div", "subtitle", subtitle));
  return h("header", "heading", words, h("div", "tools", tools));
}

/**
 * @param {string} title
 * @param {Child} body
 * @param {Child} [aside]
 */
export function card(title, body, aside) {
  return h("section", "card", h("header", {}, h("h2", {}, title), aside), body);
}

/**
 * @param {string} text
 * @param {Tone} [tone] By default, that of the state which the text names.
 */
export function badge(text, tone = TONES.get(text) ?? "plain") {
  return h("span", `badge ${tone}`, text);
}

/**
 * @param {Icon} picture
 * @param {string} title
 * @param {string} hint
 */
export function empty(picture, title, hint) {
  return h("div", "empty", icon(picture), h("strong", {}, title), h("p", {}, prose(hint)));
}

/**
 * Sets what stands between backticks as code.
 * @param {string} text
 */
export function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/**
 * Columns have fixed widths and rows one height, so no update can shift a row.
 * @param {[title: string, width?: string, className?: string][]} columns
 * @param {Child[][]} rows
 */
export function table(columns, rows) {
  const titles = columns.map(([title, width = "auto", className]) =>
    h("th", { scope: "col", class: className, "--width": width }, title),
  );
  /** @param {Child[]} cells */
  const row = (cells) =>
    h(
      "tr",
      {},
      cells.map((cell, index) => h("td", { class: columns[index]?.[2] }, cell)),
    );
  const head = h("thead", {}, h("tr", {}, titles));
  return h("div", "table", h("table", {}, head, h("tbody", {}, rows.map(row))));
}

/** @param {[name: string, value: Child][]} pairs Those with no value are left out. */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value);
  const items = given.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]);
  return h("dl", "facts", items);
}

/** @param {number} time */
export function when(time) {
  return h("time", { title: moment(time) }, ago(time));
}

/**
 * @param {string} section
 * @param {string} id
 */
export function idLink(section, id) {
  return id && link(href(section, id), short(id), "id");
}

/**
 * @param {string} key
 * @param {Child} label
 * @param {(event: Event) => unknown} click
 * @param {string} [kind]
 */
export function button(key, label, click, kind = "") {
  return h("button", { type: "button", class: `button ${kind}`, "data-key": key, click }, label);
}

/**
 * Links that each give one parameter a value. The first is the default.
 * @param {View} view
 * @param {string} name
 * @param {[value: string, label: string][]} choices
 */
export function tabs(view, name, choices) {
  const chosen = choices.find(([value]) => value === view.params[name]) ?? choices[0];
  const links = choices.map((choice) => {
    const tab = link(href(view.section, view.id, view.with({ [name]: choice[0] })), choice[1]);
    if (choice === chosen) tab.setAttribute("aria-current", "true");
    return tab;
  });
  return h("nav", { class: "tabs", "aria-label": name }, links);
}

/**
 * @param {View} view
 * @param {string} next
 */
export function pager(view, next) {
  if (!next && !view.params.page) return null;
  /** @type {(label: string, page: string) => Child} */
  const step = (label, page) => {
    const address = href(view.section, view.id, view.with({ page }));
    return h("a", { class: "button", href: address, "data-key": label }, label);
  };
  return h("footer", "pager", view.params.page && step("Newest", ""), next && step("Older", next));
}

/**
 * A form whose fields are the page's parameters.
 * @param {View} view
 * @param {(HTMLInputElement | HTMLSelectElement)[]} fields
 */
export function filters(view, ...fields) {
  for (const field of fields) field.value = view.params[field.name] ?? "";
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault();
    const values = Object.fromEntries(fields.map((field) => [field.name, field.value.trim()]));
    location.hash = href(view.section, view.id, view.with(values));
  };
  const labelled = fields.map((field) => h("label", {}, h("span", {}, field.title), field));
  const apply = h("button", { class: "button", "data-key": "apply" }, "Apply");
  const isSet = fields.some((field) => field.value);
  const clear = isSet && link(href(view.section, view.id), "Clear", "button quiet");
  return h("form", { class: "filters", role: "search", submit }, labelled, apply, clear);
}

/**
 * @param {string} name
 * @param {string} title
 * @param {string} [placeholder]
 * @param {string} [type]
 */
export function input(name, title, placeholder, type = "search") {
  const quiet = { autocomplete: "off", spellcheck: "false" };
  return h("input", { name, title, placeholder, type, "data-key": name, ...quiet });
}

/**
 * @param {string} name
 * @param {string} title
 * @param {[value: string, label: string][]} choices
 */
export function select(name, title, choices) {
  const options = choices.map(([value, label]) => new Option(label, value));
  return h("select", { name, title, "data-key": name }, options);
}
