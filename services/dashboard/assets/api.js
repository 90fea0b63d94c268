// Calls to the dashboard's server, and the login key that they carry.

/** @import { Decisions, Params, Reads } from "./types.js" */

const KEY = "bulkhead-key";
const ATTEMPTS = 4;
const SESSION_ID_LENGTH = 16;

/** The server wants another key. */
export class LoggedOut extends Error {}

export class Missing extends Error {}

/**
 * Session storage belongs to this tab and this port. A cookie would go to every port.
 * @param {string} key
 */
export function logIn(key) {
  sessionStorage.setItem(KEY, encodeURIComponent(key.trim()));
}

/** @type {Map<string, Promise<unknown>>} */
const inFlight = new Map();

/**
 * Panels that ask for the same thing at once share one call.
 * @template {keyof Reads} Route
 * @param {Route} route
 * @param {Params} [params]
 */
export function get(route, params = {}) {
  const url = address(route, params);
  const reply = inFlight.get(url) ?? call("GET", url).finally(() => inFlight.delete(url));
  inFlight.set(url, reply);
  return /** @type {Promise<Reads[Route]>} */ (reply);
}

/**
 * @template {keyof Decisions} Route
 * @param {Route} route
 * @param {Params} params
 */
export function post(route, params) {
  return /** @type {Promise<Decisions[Route]>} */ (call("POST", address(route, params)));
}

/**
 * Pages show the start of a session's id, so filters take that too.
 * @param {string | undefined} prefix
 */
export async function wholeSessionId(prefix) {
  if (!prefix || prefix.length >= SESSION_ID_LENGTH) return prefix;
  const [found, other] = (await get("sessions", { prefix })).items;
  if (!found || other) throw new Error("no one session starts like that; give its whole id");
  return found.id;
}

/** @param {Params} params */
export function query(params) {
  const given = Object.entries(params).filter(([, value]) => value || value === 0);
  const text = new URLSearchParams(given.map(([name, value]) => [name, `${value}`])).toString();
  return text && `?${text}`;
}

/** @param {unknown} error */
export function explain(error) {
  const text = error instanceof Error ? error.message : `${error}`;
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/**
 * @param {string} route
 * @param {Params} params
 */
function address(route, { id, ...rest }) {
  return `/api/${route.replace(":id", encodeURIComponent(id ?? ""))}${query(rest)}`;
}

/**
 * @param {string} method
 * @param {string} url
 * @returns {Promise<unknown>}
 */
async function call(method, url) {
  const response = await send(method, url);
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  if (response.status === 401) throw new LoggedOut(error);
  throw response.status === 404 ? new Missing(error) : new Error(error);
}

/**
 * Chromium drops the connections that it is opening whenever an interface comes or goes, as one
 * does with each container. Every route is safe to repeat.
 * @param {string} method
 * @param {string} url
 */
async function send(method, url) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem(KEY) ?? ""}` };
  for (let attempt = 0; attempt < ATTEMPTS; attempt++) {
    const response = await fetch(url, { method, headers, credentials: "omit" }).catch(() => null);
    if (response) return response;
  }
  throw new Error("the dashboard has stopped; run `bulkhead up` or `bulkhead dashboard`");
}
