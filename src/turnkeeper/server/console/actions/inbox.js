// Approvals: those that are open, and those that were decided.

import { changed, page } from "../state.js";
import { refreshPending } from "./chat.js";
import { ask, attempt, refresher } from "./effort.js";

/** @import { Account } from "../state.js" */

const PAGE = 100;
/** What a wait records as who decided. The gateway's secret names no person. */
const OPERATOR = "console";

export const refreshInbox = refresher(async (/** @type {Account} */ { gateway, inbox }) => {
  const { waits, nextAfter } = await gateway.call("waits.list", { limit: PAGE });
  Object.assign(inbox, { open: waits, hasMore: Boolean(nextAfter) });
  if (page.route.view !== "inbox") return;
  changed();
  inbox.settled = (await gateway.call("waits.list", { limit: PAGE, settled: true })).waits;
  const keys = [...new Set(waits.map(({ sessionKey }) => sessionKey))];
  const found = keys.length ? await gateway.call("sessions.preview", { keys, limit: 12, maxChars: 400 }) : undefined;
  inbox.previews = new Map(found?.previews.map(({ key, items }) => [key, items]));
});

/** @param {Account} account @param {Wait} wait */
export const approve = (account, wait) =>
  attempt(account, `approve ${wait.tool}`, () => settle(account, "waits.approve", { id: wait.id }));

/** @param {Account} account @param {Wait} wait */
export const deny = (account, wait) => attempt(account, `deny ${wait.tool}`, async () => {
  const text = "You may give a reason. The model is told it, and may repeat it in the chat.";
  const answer = await ask(account, { title: `Deny ${wait.tool}?`, text, value: "", yes: "Deny" });
  if (answer) await settle(account, "waits.deny", { id: wait.id, reason: answer.value?.trim() || undefined });
});

/** @param {Account} account @param {"waits.approve" | "waits.deny"} method @param {object} params */
async function settle(account, method, params) {
  try {
    await account.gateway.call(method, { ...params, by: account.isOperator ? OPERATOR : undefined });
  } finally {
    if (account.isOperator) refreshInbox(account);
    if (account.chat) refreshPending(account.chat);
  }
}
