// Drafts, the outbox, and the other ways to start or stop a run.

import { Refusal } from "../gateway.js";
import { changed, keep } from "../state.js";
import { idOf, textOf } from "../words.js";
import { refreshPending } from "./chat.js";
import { ask, attempt, newId, refresher, tell } from "./effort.js";

/** @import { Account, Chat } from "../state.js" */

/** @param {Account} account @param {string} key @param {string} text */
export function setDraft({ drafts }, key, text) {
  if (text) drafts.set(key, text);
  else drafts.delete(key);
  changed();
  keep();
}

/** In a chat that is taken over, the operator speaks as the assistant. @param {Chat} chat */
export const speaksAsAssistant = (chat) => chat.account.isOperator && Boolean(chat.row.paused);

/** @param {Chat} chat */
export function send(chat) {
  const { account, key } = chat;
  const text = account.drafts.get(key) ?? "";
  if (!text.trim()) return;
  const isCommand = /^\s*\/[a-z]+(\s|$)/i.test(text); // It is for the gateway, and not the customer.
  const method = speaksAsAssistant(chat) && !isCommand ? "chat.say" : "chat.send";
  account.outbox.push({ runId: `console-${newId()}`, key, text, method });
  chat.scrollTo = "end";
  setDraft(account, key, "");
  flushOutbox(account);
}

/** Send in order. A message leaves the outbox once it is acknowledged, or goes back to its draft. */
export const flushOutbox = refresher(async (/** @type {Account} */ account) => {
  while (account.outbox.length && account.gateway.isUp) {
    const [unsent] = account.outbox;
    const { runId, text, method } = unsent;
    try {
      const params = { sessionKey: unsent.key, message: text, idempotencyKey: runId };
      const { status } = await account.gateway.call(method, params);
      const { chat } = account;
      const isStored = chat?.messages.some(({ __openclaw }) => __openclaw.runId === runId);
      if (chat?.key === unsent.key && ["started", "in_flight"].includes(status) && !isStored) chat.sent.set(runId, text);
      if (chat) refreshPending(chat);
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      tell(account, `Could not send: ${error.message}`);
      setDraft(account, unsent.key, [account.drafts.get(unsent.key), text].filter(Boolean).join("\n"));
    }
    account.outbox = account.outbox.filter((each) => each !== unsent);
    keep();
    changed();
  }
});

/** Stop one run; or the reply, and the queue behind it. @param {Chat} chat @param {string} [runId] */
export const stop = (chat, runId) =>
  attempt(chat, "stop", () => chat.gateway.call("chat.abort", { sessionKey: chat.key, runId }));

/** @param {Chat} chat @param {string} runId */
export const retry = (chat, runId) => attempt(chat, "retry", () => startRun(chat, "chat.retry", { runId }));

/** @param {Chat} chat */
export const regenerate = (chat) => attempt(chat, "regenerate", () => startRun(chat, "chat.regenerate", {}));

/** @param {Chat} chat @param {Message} message */
export const edit = (chat, message) => attempt(chat, "edit", async () => {
  const answer = await ask(chat.account, {
    title: "Edit this message",
    text: "It is answered again. What came after it leaves the conversation.",
    value: textOf(message),
    isLong: true,
    yes: "Send",
  });
  if (answer) await startRun(chat, "chat.edit", { messageId: idOf(message), message: answer.value });
});

/** @param {Chat} chat @param {"chat.retry" | "chat.regenerate" | "chat.edit"} method @param {object} params */
async function startRun(chat, method, params) {
  await chat.gateway.call(method, { sessionKey: chat.key, idempotencyKey: `console-${newId()}`, ...params });
  chat.scrollTo = "end";
  refreshPending(chat);
}
