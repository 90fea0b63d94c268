// One change: what it does, who asks and why, and the decision.
//
// The address names the change by its digest, and the part with the buttons is drawn once. All that
// updates is beside or below it, so nothing can move under the pointer.

/** @import { View } from "../live.js" */
/** @import { ChangeInFull, Child } from "../types.js" */

import { get, post } from "../api.js";
import { ask, complain } from "../dialog.js";
import { h, href, link } from "../dom.js";
import { timeline } from "../events.js";
import { count, moment, roughly, short } from "../format.js";
import { diff, grantList } from "../grants.js";
import { badge, button, card, empty, facts, heading, idLink, prose, select } from "../parts.js";

/** @param {View} view */
export function change(view) {
  const { id } = view;
  const title = [link(href("approvals"), "Approvals"), `Change ${short(id)}`];
  const body = view.once(async () => {
    const [full, { canDecide }] = await Promise.all([get("changes/:id", { id }), get("status")]);
    const isPending = full.change.progress.state === "pending";
    const decision = isPending && (canDecide ? controls(view, full) : readOnly(id));
    const group = h("span", "muted", "for group ", h("strong", {}, full.diff.group));
    const isRefusal = full.change.requester.kind === "refusal";
    const why = isRefusal ? "Why" : "Why, in the requester's own words";
    const left = [
      card("What it changes", [diff(full.diff), decision], group),
      full.reason && card(why, h("blockquote", {}, full.reason)),
      isRefusal && card("The requests behind it", requests(view)),
      full.change.progress.state === "approved" &&
        card(
          "Its grants",
          grantList(view, { group: full.diff.group, change: id }, "It adds none."),
        ),
      h("details", "card document", h("summary", {}, "The document that is signed"), text(full)),
    ];
    const status = view.live(async () => {
      const now = await get("changes/:id", { id });
      if (decision instanceof HTMLFieldSetElement) {
        decision.disabled = now.change.progress.state !== "pending";
      }
      return standing(now);
    });
    return h("div", "split", h("div", "stack", left), card("Status", status));
  });
  return [
    heading(
      title,
      h("code", {}, id),
      view.live(() => next(id)),
    ),
    body,
  ];
}

/**
 * Once this change is decided, a way on to the one that has waited longest.
 * @param {string} id
 */
async function next(id) {
  const { items } = await get("changes", { pending: true });
  const oldest = items.every((change) => change.id !== id) && items.at(-1);
  return oldest && link(href("approvals", oldest.id), "Next waiting change", "button");
}

/** @param {ChangeInFull} full */
function text(full) {
  return h("pre", {}, full.document.join("\n"));
}

/** @param {string} id */
function readOnly(id) {
  const how = `To decide, run \`bulkhead dashboard\`, or \`bulkhead change approve ${short(id)}\`.`;
  return h("footer", "decision muted", h("p", {}, "This dashboard is read-only. ", prose(how)));
}

/**
 * @param {View} view
 * @param {ChangeInFull} full
 */
function controls(view, full) {
  const { change, narrowable } = full;
  const uses = select("uses", "Uses", [
    ["", "As asked"],
    ["1", "Once"],
    ["10", "10 times"],
  ]);
  const seconds = select("seconds", "Time", [
    ["", "As asked"],
    ["900", "15 minutes"],
    ["3600", "1 hour"],
    ["28800", "8 hours"],
    ["604800", "7 days"],
  ]);
  const session = select("session", "Scope", [
    ["", "The whole group"],
    ["true", `Only session ${short(change.requester.name)}`],
  ]);
  const fields = [
    narrowable.uses && uses,
    narrowable.time && seconds,
    narrowable.session && session,
  ];
  const labelled = fields.map(
    (field) => field && h("label", {}, h("span", {}, field.title), field),
  );

  const approve = async () => {
    const choices = { uses: uses.value, seconds: seconds.value, session: session.value };
    const reviewed = await post("changes/:id/review", { id: change.id, ...choices });
    ask({
      title: `Approve this for ${reviewed.group}?`,
      body: [
        diff(reviewed),
        h("p", {}, "Your key signs exactly this, and running sessions get it."),
      ],
      verb: "Sign and approve",
      kind: "primary",
      act: async () => {
        await post("changes/:id/approve", { id: reviewed.id });
        if (reviewed.id === change.id) await view.refresh();
        else location.hash = href("approvals", reviewed.id);
      },
    });
  };
  const reject = () =>
    ask({
      title: "Reject this change?",
      body: [diff(full.diff), h("p", {}, "It can never be approved afterwards.")],
      verb: "Reject",
      kind: "danger",
      act: () => post("changes/:id/reject", { id: change.id }).then(() => view.refresh()),
    });
  const cannot = (/** @type {unknown} */ error) => complain("This cannot be approved", error);
  const buttons = [
    button("reject", "Reject", reject),
    button("approve", "Approve", () => approve().catch(cannot), "primary"),
  ];
  return h("fieldset", "decision", labelled, h("div", "tools", buttons));
}

/** @param {ChangeInFull} full */
function standing({ change, narrows }) {
  const { requester, progress } = change;
  const isPending = progress.state === "pending";
  const source = requester.kind === "agent" ? "The agent in " : "A blocked request in ";
  /** @type {Child} */
  const asker = [source, idLink("sessions", requester.name)];
  const signers = progress.approvedBy.join(", ");
  const tally = `${progress.approvedBy.length} of ${progress.quorum}${signers && ` (${signers})`}`;
  return facts([
    ["State", badge(progress.state)],
    ["Asked by", requester.kind === "operator" ? requester.name : asker],
    ["First asked", moment(change.created)],
    ["Asked", progress.requestCount > 1 && count(progress.requestCount, "time")],
    ["Narrows", narrows && idLink("approvals", narrows)],
    ["Signatures", (isPending || signers) && tally],
    ["Lapses", isPending && !!progress.expires && `in ${roughly(progress.expires - Date.now())}`],
    ["Decided", !!progress.decided && moment(progress.decided)],
    ["Decided by", progress.decidedBy],
  ]);
}

/** @param {View} view */
function requests(view) {
  return view.live(async () => {
    const records = await get("changes/:id/requests", { id: view.id });
    const hint = "They are not among the group's latest. The audit log has older ones.";
    return records.length ? timeline(records) : empty("audit", "None to show", hint);
  });
}
