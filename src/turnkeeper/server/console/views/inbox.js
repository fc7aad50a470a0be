// The calls that await a decision, and those that have had one.

import { approve, deny } from "../actions/inbox.js";
import { h } from "../dom.js";
import { dotted, duration, json, link, moment, titleOf } from "../words.js";
import { button, folded, iconButton, nothing, verbatim } from "./controls.js";

/** @import { Account, Route } from "../state.js" */

/** @param {Account} account @param {Route} route */
export function inboxPane(account, { session }) {
  const { open, settled, hasMore, previews } = account.inbox;
  return h("main", { id: "inbox" },
    h("header", {}, iconButton("left", "Sessions", { class: "to-list", href: link({ session, view: "list" }) }), h("h1", {}, "Approvals")),
    h("div", { class: "sheets" },
      open.map((wait) => waitCard(account, wait, previews.get(wait.sessionKey) ?? [])),
      !open.length && nothing("Nothing awaits a decision."),
      hasMore && nothing("These are the oldest. More appear as you decide them."),
      h("h2", {}, "Decided in the last 30 days"),
      h("div", { id: "settled" }, settled.map((wait) => settledWait(account, wait)), !settled.length && nothing("None so far."))));
}

/** @param {Account} account @param {Wait} wait */
const chatLink = ({ list }, { sessionKey: key }) =>
  h("a", { href: link({ session: key }) }, titleOf(list.described.get(key) ?? { key }));

/** @param {Account} account @param {Wait} wait @param {Preview[]} [said] Given outside the wait's own chat. */
export function waitCard(account, wait, said) {
  const { id, tool, kind, approver, sender, createdAt, expiresAt } = wait;
  const isOurs = kind === "approval" && (approver === "operator") === account.isOperator;
  const awaited = kind === "deferred" ? "Waiting for its job to finish" : "Waiting for the sender to confirm";
  const spoken = said?.filter(({ role }) => role === "user" || role === "assistant").slice(-4);
  return h("section", { class: "wait", key: id, "aria-label": tool },
    h("div", { class: "line" }, h("b", { class: "grow" }, tool), said && chatLink(account, wait)),
    h("small", {}, dotted(sender && `For ${sender.name ?? sender.id}`, moment(createdAt), `expires in ${duration(expiresAt - Date.now())}`)),
    verbatim(json(wait.arguments)),
    spoken?.length && h("ul", { class: "said" }, spoken.map(({ role, text }) =>
      h("li", { dir: "auto" }, h("b", {}, role === "user" ? "Person " : "Assistant "), text))),
    h("div", { class: "actions" }, isOurs
      ? [button("Approve", () => approve(account, wait), { class: "primary" }), button("Deny", () => deny(account, wait))]
      : h("small", {}, awaited)));
}

/** @param {Account} account @param {Wait} wait */
function settledWait(account, wait) {
  const { id, tool, status, decidedBy, decidedAt, createdAt, reason, ran } = wait;
  const label = [h("em", { class: `tag ${["approved", "resolved"].includes(status) ? "good" : ""}` }, status), " ", h("b", {}, tool)];
  return folded(id, label, dotted(decidedBy && `by ${decidedBy}`, moment(decidedAt ?? createdAt)),
    verbatim(json(wait.arguments)),
    h("p", { class: "ways" }, chatLink(account, wait), h("small", {}, dotted(wait.kind === "approval" && (ran ? "The tool ran" : "The tool did not run"), reason))));
}
