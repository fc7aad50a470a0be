// Changes to the open session as a whole. None of them can bring back one that has been removed.

import { isUnread, link, several, titleOf } from "../words.js";
import { refreshPending } from "./chat.js";
import { ask, attempt, refresher, tell } from "./effort.js";

/** @import { Chat } from "../state.js" */

/** @param {Chat} chat @param {object} changes */
const patch = (chat, changes) => chat.gateway.call("sessions.patch", { key: chat.key, create: false, ...changes });

/** @param {Chat} chat @param {string} name What it is, to follow "Could not". @param {object} changes */
export const change = (chat, name, changes) => attempt(chat, name, () => patch(chat, changes));

/** @param {Chat} chat */
export function markUnread(chat) {
  chat.wasChosen = false;
  change(chat, "mark it as unread", { unread: true });
}

/** Mark the session as read, if a person can see it now. @param {Chat} chat */
export function markSeen(chat) {
  const { row } = chat;
  const isVisible = !document.hidden && document.getElementById("scroller")?.checkVisibility();
  if (!isVisible || chat.excerpt || chat.phase !== "open" || !chat.gateway.isUp) return;
  const isHeld = row.markedUnreadAt && !chat.wasChosen;
  chat.wasChosen = false;
  const news = [row.lastInteractionAt, row.lastActivityAt, row.markedUnreadAt].join();
  if (!chat.account.isOperator || !isUnread(row) || isHeld || chat.seenNews === news) return;
  chat.seenNews = news;
  markRead(chat);
}

const markRead = refresher(async (/** @type {Chat} */ chat) => {
  try {
    await patch(chat, { unread: false });
  } catch {
    refreshPending(chat); // The session may have been removed. If not, its next change tries again.
  }
});

/** @param {Chat} chat */
export const rename = (chat) => attempt(chat, "rename", async () => {
  const field = chat.account.isOperator ? "label" : "title";
  const answer = await ask(chat.account, { title: "Rename this chat", yes: "Rename", value: chat.row[field] ?? "" });
  if (answer) await patch(chat, { [field]: answer.value?.trim() || null });
});

/** @param {Chat} chat */
export const remove = (chat) => attempt(chat, "delete", async () => {
  const { isOperator } = chat.account;
  const answer = await ask(chat.account, {
    title: `Delete “${titleOf(chat.row)}”?`,
    text: `${isOperator ? "Its transcript stays on disk as an archive. " : ""}${stopWarning(chat)}`,
    option: isOperator ? "Erase it for good, with its archives and notes" : undefined,
    yes: "Delete",
  });
  if (answer) await chat.gateway.call(answer.isChecked ? "sessions.erase" : "sessions.delete", { key: chat.key });
  refreshPending(chat);
});

/** Save all that is stored of the session as a file. @param {Chat} chat @param {"markdown" | "json"} format */
export const exportChat = (chat, format) => attempt(chat, "export", async () => {
  const parts = [];
  /** @type {string | undefined} */
  let cursor;
  do {
    /** @type {Results["customers.export"]} */
    const part = await chat.gateway.call("customers.export", { what: chat.key, format, cursor });
    parts.push(part.text);
    cursor = part.cursor;
  } while (cursor);
  const href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  const download = `${chat.key.replace(/[^\w-]+/g, "-")}.${format === "json" ? "json" : "md"}`;
  Object.assign(document.createElement("a"), { href, download }).click();
  URL.revokeObjectURL(href);
});

/** @param {Chat} chat */
export const compact = (chat) => attempt(chat, "compact", async () => {
  const { compacted, reason } = await chat.gateway.call("sessions.compact", { key: chat.key });
  if (!compacted) tell(chat.account, `${titleOf(chat.row)} was not compacted. ${reason}`);
});

/** @param {Chat} chat @param {string} checkpointId */
export const branch = (chat, checkpointId) => attempt(chat, "branch", async () => {
  const { key } = await chat.gateway.call("sessions.compaction.branch", { key: chat.key, checkpointId, before: true });
  if (chat.isOnScreen) location.hash = link({ session: key });
});

/** @param {Chat} chat @param {string} checkpointId */
export const goBack = (chat, checkpointId) => attempt(chat, "go back", async () => {
  if (!(await confirmGoingBack(chat, "just before this compaction"))) return;
  await chat.gateway.call("sessions.compaction.restore", { key: chat.key, checkpointId, before: true });
});

/** @param {Chat} chat @param {string} place */
export async function confirmGoingBack(chat, place) {
  chat.pending = await chat.gateway.call("chat.pending", { sessionKey: chat.key });
  const text = `The session goes on from ${place}. The conversation as it is now can still be read, ` +
    `and returned to, under “Earlier conversations”. ${stopWarning(chat)}`;
  return ask(chat.account, { title: "Go back?", text, yes: "Go back" });
}

/** @param {Chat} chat */
function stopWarning({ pending, isRunning }) {
  const queued = pending.runs.filter(({ status }) => status === "queued").length;
  if (queued) return `The reply in progress is stopped, and ${several(queued, "queued message")} will get no reply.`;
  return isRunning ? "The reply in progress is stopped." : "";
}
