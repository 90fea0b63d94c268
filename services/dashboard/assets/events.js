// Audit records in plain language.

/** @import { Icon } from "./dom.js" */
/** @import { Tone } from "./parts.js" */
/** @import { AuditRecord, Child } from "./types.js" */

import { h, href, icon, link } from "./dom.js";
import { clock, day, moment, short, whole } from "./format.js";
import { facts, idLink } from "./parts.js";

/** @typedef {Record<string, string | undefined>} Details */
/** @typedef {[title: string, picture: Icon, tone: Tone, subject: (details: Details) => unknown]} Kind */

/** @param {Details} it */
export const request = (it) => `${it.method ?? ""} ${address(it)}`;
/** @param {Details} it */
const address = (it) => (it.origin ?? "").replace(/^https:\/\/(.*):443$/, "$1") + (it.path ?? "");
/** @param {Details} it */
const change = (it) => [short(it.change ?? ""), it.kinds].filter(Boolean).join(" · ");
/** @param {Details} it */
const spent = (it) =>
  `${it.model} · ${whole(Number(it.input_tokens))} in, ${whole(Number(it.output_tokens))} out`;
/** @param {string} [name] As in `STOP_REASON_OUT_OF_MEMORY`. */
const words = (name = "") =>
  name
    .replace(/^(STOP_REASON|RUNTIME)_/, "")
    .replaceAll("_", " ")
    .toLowerCase();

/** @type {[string, Kind][]} */
const TABLE = [
  ["request.allowed", ["Request allowed", "out", "good", request]],
  ["request.blocked", ["Request blocked", "block", "bad", request]],
  ["request.failed", ["Request failed", "warning", "warn", request]],
  ["model.usage", ["Model call", "model", "info", spent]],
  ["command.started", ["Command started", "sessions", "plain", (it) => it.program]],
  ["command.exited", ["Command ended", "sessions", "plain", exit]],
  ["change.submitted", ["Change proposed", "approvals", "warn", change]],
  ["change.signed", ["Change signed", "approvals", "plain", change]],
  ["change.approved", ["Change approved", "approvals", "good", change]],
  ["change.rejected", ["Change rejected", "approvals", "bad", change]],
  ["change.expired", ["Change expired", "approvals", "plain", change]],
  ["change.superseded", ["Change superseded", "approvals", "plain", change]],
  ["grant.used", ["Grant used", "approvals", "plain", (it) => `use ${it.uses}`]],
  ["grant.revoked", ["Grant revoked", "block", "bad", (it) => short(it.grant ?? "")]],
  ["session.started", ["Session started", "box", "plain", (it) => words(it.runtime)]],
  ["session.resumed", ["Session resumed", "box", "plain", (it) => words(it.runtime)]],
  ["session.stopped", ["Session stopped", "box", "plain", (it) => words(it.reason)]],
  ["session.deleted", ["Session deleted", "box", "plain", () => ""]],
  ["sandbox.started", ["Sandbox started", "box", "plain", (it) => words(it.runtime)]],
  ["sandbox.ended", ["Sandbox ended", "box", "plain", (it) => words(it.reason)]],
  ["sandbox.refused", ["Sandbox refused", "block", "bad", (it) => it.message]],
  ["secret.set", ["Secret set", "key", "plain", (it) => it.secret]],
  ["secret.leased", ["Secret leased", "key", "plain", (it) => it.secret]],
  ["secret.deleted", ["Secret deleted", "key", "plain", (it) => it.secret]],
  ["key.destroyed", ["Session key destroyed", "key", "plain", () => ""]],
  ["master_key.rotated", ["Master key rotated", "key", "plain", () => ""]],
  ["audit.pruned", ["Log pruned", "audit", "plain", (it) => `through ${it.through}`]],
];

export const KINDS = new Map(TABLE);

/**
 * One row for each record, which opens to show all of it.
 * @param {AuditRecord[]} records
 * @param {{ withSource?: boolean }} [options] Also names each record's group and session.
 */
export function timeline(records, { withSource = false } = {}) {
  const rows = records.map((record) => {
    const [title, picture, tone, subject] = KINDS.get(record.kind) ?? [
      record.kind,
      "audit",
      "plain",
    ];
    const source = [record.group, short(record.session)].filter(Boolean).join(" · ");
    const summary = h(
      "summary",
      { "data-key": `record ${record.sequence}` },
      h("time", {}, withSource && h("span", {}, `${day(record.time)} `), clock(record.time)),
      h("span", `mark ${tone}`, icon(picture)),
      h("strong", {}, title),
      h("span", "subject", `${subject?.(record.details) ?? ""}`),
      h("span", "source", record.operator && `by ${record.operator}`),
      withSource && h("span", "source wide", source),
    );
    const trace = record.trace && link(href("traces", record.trace), "Trace");
    return h("li", {}, h("details", {}, summary, everything(record)), trace);
  });
  return h("ol", "timeline", rows);
}

/** @param {Details} it */
function exit(it) {
  return [it.program, it.code ? `status ${it.code}` : "cut off"].filter(Boolean).join(" · ");
}

/** @param {AuditRecord} record */
function everything(record) {
  /** @type {[string, Child][]} */
  const details = Object.entries(record.details).map(([name, value]) => [
    name,
    name === "change" ? idLink("approvals", value) : value,
  ]);
  return facts([
    ["record", `${whole(record.sequence)}, ${record.kind}, from ${record.service}`],
    ["time", moment(record.time)],
    ["group", record.group],
    ["session", idLink("sessions", record.session)],
    ...details,
    ["hash", record.hash],
  ]);
}
