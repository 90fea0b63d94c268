// The audit log, and whether its chain verifies.

/** @import { View } from "../live.js" */

import { get, wholeSessionId } from "../api.js";
import { h, icon } from "../dom.js";
import { KINDS, timeline } from "../events.js";
import { clock, inSeconds, whole } from "../format.js";
import { button, empty, filters, heading, input, pager, prose, select } from "../parts.js";

/** Verifying reads the whole log, so its result is kept for this long, across filters and pages. */
const VERDICT_LIFE = 300_000;

/** @type {{ time: number, chain: import("../types.js").Chain } | undefined} */
let verdict;

/** @param {View} view */
export function audit(view) {
  const subjects = new Set([...KINDS.keys()].map((kind) => kind.replace(/\..*/, "")));
  const kinds = [...subjects, ...KINDS.keys()].sort();
  const form = filters(
    view,
    input("group", "Group", "Any"),
    input("session", "Session", "Any"),
    select("kind", "Kind", [["", "Any"], ...kinds.map(choice)]),
    input("from", "From", "", "datetime-local"),
    input("to", "To", "", "datetime-local"),
  );
  const verifyAgain = () => {
    verdict = undefined;
    view.refresh();
  };
  const subtitle = "Every decision, session event and outbound request, in one hash chain.";
  return [
    heading("Audit", subtitle, button("verify", "Verify again", verifyAgain)),
    h("section", "card chain", view.live(chain)),
    h("section", "card", form, records(view)),
  ];
}

/**
 * @param {string} kind
 * @returns {[string, string]}
 */
function choice(kind) {
  return [kind, kind.includes(".") ? kind : `${kind}.*`];
}

async function chain() {
  if (!verdict || Date.now() - verdict.time > VERDICT_LIFE) {
    verdict = { chain: await get("records/verify"), time: Date.now() };
  }
  const { intact, first, last, head, firstBad, problem } = verdict.chain;
  const title = intact ? "The chain verifies" : `The chain is broken at record ${whole(firstBad)}`;
  const range = last ? `Records ${whole(first)} to ${whole(last)}` : "No records yet";
  const note = intact ? `${range}, head \`${head.slice(0, 16)}\`` : problem;
  return h(
    "div",
    { class: "verdict", role: "status" },
    h("span", `mark ${intact ? "good" : "bad"}`, icon(intact ? "check" : "warning")),
    h("div", {}, h("strong", {}, title), h("small", {}, prose(note))),
    h("span", "muted", `Checked at ${clock(verdict.time)}`),
  );
}

/** @param {View} view */
function records(view) {
  /** @param {string | undefined} local */
  const seconds = (local) => local && inSeconds(Date.parse(local));
  const filter = { ...view.params, from: seconds(view.params.from), to: seconds(view.params.to) };
  return view.live(async () => {
    const session = await wholeSessionId(view.params.session);
    const { items, next } = await get("records", { ...filter, session });
    if (!items.length) return empty("audit", "No records match", "Try fewer filters.");
    return [timeline(items, { withSource: true }), pager(view, next)];
  });
}
