// What the inspector shows: the open session's context, and the whole runtime's activity.

import { Refusal } from "../gateway.js";
import { changed } from "../state.js";
import { refresher } from "./effort.js";

/** @import { Account, Chat } from "../state.js" */

/** @param {Account} account @param {string} tab */
export function showTab(account, tab) {
  account.tab = tab;
  changed();
  refreshActivity(account);
  if (account.chat) refreshInspector(account.chat);
}

export const refreshActivity = refresher(async (/** @type {Account} */ account) => {
  account.activity = await account.gateway.call("runtime.activity", { limit: account.tab === "activity" ? 50 : 0 });
});

export const refreshInspector = refresher(async (/** @type {Chat} */ chat) => {
  const { account, gateway, key } = chat;
  if (!account.isOperator || account.tab === "activity" || chat.phase !== "open" || !chat.isOnScreen) return;
  if (account.tab === "context") chat.tokens = await gateway.call("sessions.tokens", { key });
  try {
    chat.request = await readRequest(chat, account.tab === "request" ? chat.requestSize.limit : 0);
    chat.requestProblem = "";
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    // With no model there is no next request, but there is still a past.
    Object.assign(chat, { request: undefined, requestProblem: error.message });
  }
});

/** The request with its newest `limit` messages, which may take several pages.
 * @param {Chat} chat @param {number} limit */
async function readRequest({ gateway, key, requestSize: { maxChars } }, limit) {
  const read = (/** @type {number} */ offset) =>
    gateway.call("sessions.context", { key, offset, maxChars, limit: Math.min(limit - offset, 1000) });
  const request = await read(0);
  while (request.omittedMessages && request.messages.length < limit) {
    const { messages, omittedMessages } = await read(request.messages.length);
    Object.assign(request, { messages: [...messages, ...request.messages], omittedMessages });
  }
  return request;
}

/** @param {Chat} chat @param {Partial<Chat["requestSize"]>} size */
export function showMoreOfRequest(chat, size) {
  Object.assign(chat.requestSize, size);
  refreshInspector(chat);
}

/** @param {Chat} chat @param {number | undefined} index */
export function pointAt(chat, index) {
  if (chat.pointed === index) return;
  chat.pointed = index;
  changed();
}
