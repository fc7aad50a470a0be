// Keeping the open chat the same as its session: the history, then events, and a poll for the rest.

import { Refusal } from "../gateway.js";
import { Chat, changed, keep, page, readRoute } from "../state.js";
import { blocksOf, idOf, link, textOf } from "../words.js";
import { MAX_CHARS, PAGE, parseLive, parseMessages, refreshContents } from "./contents.js";
import { refresher, tell } from "./effort.js";
import { refreshInspector } from "./inspector.js";
import { refreshList } from "./list.js";
import { pageBackToHit } from "./past.js";

/** @import { Account, Aside } from "../state.js" */

/** A chat that is watched all day keeps only this many messages. */
const MAX_FOLLOWED = 300;

/** Put the session on screen at once, even while disconnected, so that what is typed goes to it.
 * @param {Account} account @param {string} name @param {boolean} wasChosen */
export function openChat(account, name, wasChosen) {
  const before = account.chat;
  const { view, message, past } = page.route;
  const isSamePlace = view !== "chat" || (before?.place.message === message && before.place.past === past);
  if (before && [before.name, before.key].includes(name) && isSamePlace) {
    before.wasChosen ||= wasChosen;
    return;
  }
  if (before) closeChat(before);
  account.question?.answer(false);
  const chat = (account.chat = new Chat(account, name, wasChosen, { message, past }));
  loadChat(chat).then(() => {
    if (chat.phase !== "refused" || !chat.isOnScreen || before?.phase !== "open") return;
    tell(account, chat.refusal);
    history.replaceState(null, "", link({ session: before.name }));
    page.route = readRoute();
    openChat(account, before.name, false);
  });
}

/** @param {Chat} chat */
export function closeChat(chat) {
  for (const address of chat.files.values()) URL.revokeObjectURL(address);
  // A connection that is lost, or a key that was refused, has no subscription to end.
  chat.gateway.call("sessions.messages.unsubscribe", { key: chat.key }).catch(() => {});
}

/** Subscribe, and read the newest page. Earlier pages that still lead up to it are kept. */
export const loadChat = refresher(async (/** @type {Chat} */ chat) => {
  if (!chat.isOnScreen) return;
  const backlog = (chat.backlog = /** @type {SessionEvent[]} */ ([]));
  try {
    const [{ key }, newest] = await Promise.all([
      chat.gateway.call("sessions.messages.subscribe", { key: chat.key }),
      chat.gateway.call("chat.history", { sessionKey: chat.key, limit: PAGE, maxChars: MAX_CHARS, ...placeOf(chat) }),
    ]);
    await parseMessages(chat, newest.messages);
    adoptKey(chat, key);
    showNewest(chat, newest);
  } catch (error) {
    if (!(error instanceof Refusal) || chat.phase === "open") throw error;
    Object.assign(chat, { phase: "refused", refusal: error.message });
  } finally {
    chat.backlog = undefined;
  }
  for (const event of backlog) receive(chat, event);
  refreshPending(chat);
  refreshInspector(chat);
  if (chat.phase !== "open") return;
  changed();
  if (!chat.account.isOperator) return pageBackToHit(chat);
  chat.pasts = (await chat.gateway.call("sessions.past.list", { key: chat.key })).past;
});

/** Only the first read goes to the place that the address names. @param {Chat} chat */
function placeOf({ phase, place, account }) {
  if (phase !== "loading" || !account.isOperator) return {};
  return place.past ? { pastId: place.past } : { around: place.message || undefined };
}

/** What was typed under a short name, such as `main`, belongs to the full key.
 * @param {Chat} chat @param {string} key */
function adoptKey(chat, key) {
  const { drafts, outbox } = chat.account;
  if (key === chat.key) return;
  const draft = [drafts.get(key), drafts.get(chat.key)].filter(Boolean).join("\n");
  drafts.delete(chat.key);
  if (draft) drafts.set(key, draft);
  for (const unsent of outbox) if (unsent.key === chat.key) unsent.key = key;
  chat.key = key;
  keep();
}

/** @param {Chat} chat @param {HistoryPage} newest */
function showNewest(chat, { messages, hasMore, offset, pastId, sessionInfo, inFlightRun }) {
  if (chat.phase === "open" && chat.row.sessionId && !sessionInfo.sessionId) return forget(chat);
  chat.row = sessionInfo;
  if (chat.excerpt) return;
  if (chat.phase === "loading" && (offset || pastId || chat.place.past)) {
    chat.excerpt = { pastId: pastId || chat.place.past || undefined, later: offset };
  }
  const joinsAt = hasMore ? chat.messages.findIndex((each) => idOf(each) === idOf(messages[0])) : -1;
  chat.messages = [...chat.messages.slice(0, Math.max(joinsAt, 0)), ...messages];
  if (joinsAt < 0) chat.hasEarlier = hasMore;
  if (chat.phase !== "gone" || sessionInfo.sessionId) chat.phase = "open";
  chat.live = inFlightRun && { ...(chat.live?.runId === inFlightRun.runId && chat.live), ...inFlightRun };
  parseLive(chat);
}

/** The session was deleted or erased. Nothing of it stays on the page. @param {Chat} chat */
function forget(chat) {
  const { account } = chat;
  if (!chat.isOnScreen) return;
  closeChat(chat);
  account.question?.answer(false);
  account.drafts.delete(chat.key);
  account.outbox = account.outbox.filter(({ key }) => key !== chat.key);
  keep();
  account.chat = Object.assign(new Chat(account, chat.name, false), { phase: "gone", row: { key: chat.key } });
  loadChat(account.chat);
  refreshList(account);
}

/** Read the queue, the state of the run in progress, and the session's open waits. */
export const refreshPending = refresher(async (/** @type {Chat} */ chat) => {
  if (!chat.isOnScreen || chat.backlog || chat.phase === "loading" || chat.phase === "refused") return;
  const { session, ...pending } = await chat.gateway.call("chat.pending", { sessionKey: chat.key });
  if (chat.backlog) return;
  chat.pending = pending;
  for (const runId of chat.sent.keys()) if (!session.activeRunIds?.includes(runId)) chat.sent.delete(runId);
  takeRow(chat, session);
  refreshContents(chat);
  chat.waits = (await chat.gateway.call("waits.list", { sessionKey: chat.key })).waits;
});

/** @param {Chat} chat @param {Row} row */
function takeRow(chat, row) {
  const before = chat.row;
  if (before.sessionId && !row.sessionId) return forget(chat);
  chat.row = row;
  if (row.sessionId) chat.phase = "open";
  if (before.sessionId && before.sessionId !== row.sessionId) loadChat(chat);
  else if (before.updatedAt !== row.updatedAt) refreshInspector(chat);
}

/** @param {Chat} chat @param {SessionEvent} event */
export function receive(chat, event) {
  if (chat.backlog) return void chat.backlog.push(event);
  if (event.sessionKey !== chat.key) return;
  changed();
  if (event.name === "chat" && event.state === "delta" && event.message) {
    const tree = chat.live?.runId === event.runId ? chat.live.tree : undefined;
    chat.live = { runId: event.runId, text: textOf(event.message), tree };
    return void parseLive(chat);
  }
  if (event.name === "agent") return; // It repeats each delta. The other events tell the rest.
  if (event.name === "chat") endRun(chat, event);
  if (event.name === "session.message" && event.message) addMessage(chat, event.message);
  if (event.name === "sessions.changed" && event.session) {
    takeRow(chat, event.session);
    if (event.reason?.endsWith("restore")) loadChat(chat);
    refreshList(chat.account);
  }
  refreshPending(chat);
}

/** @param {Chat} chat @param {Message} message */
function addMessage(chat, message) {
  const { id, runId, replaces } = message.__openclaw;
  if (chat.excerpt || chat.messages.some((each) => idOf(each) === id)) return;
  if (replaces) return void loadChat(chat);
  chat.messages.push(message);
  if (chat.isFollowed && chat.messages.length > MAX_FOLLOWED) dropEarliest(chat);
  chat.sent.delete(runId ?? "");
  // The event's text may be cut short, where the reply on screen is whole.
  const { live } = chat;
  if (live && live.runId === runId && message.role === "assistant" && message.stopReason !== "toolUse") {
    const isAllOfIt = live.text.startsWith(textOf(message).slice(0, -1));
    if (isAllOfIt && live.tree) chat.standIns.set(id, live.tree);
    chat.live = undefined;
  }
  parseLive(chat);
  refreshContents(chat);
}

/** @param {Chat} chat */
function dropEarliest(chat) {
  for (const dropped of chat.messages.slice(0, PAGE)) {
    const message = chat.whole.get(idOf(dropped)) ?? dropped;
    for (const block of blocksOf(message)) {
      URL.revokeObjectURL(chat.files.get(block) ?? "");
      chat.files.delete(block);
    }
    chat.trees.delete(textOf(message));
    chat.whole.delete(idOf(message));
    chat.standIns.delete(idOf(message));
  }
  Object.assign(chat, { messages: chat.messages.slice(PAGE), hasEarlier: true });
}

/** @param {Chat} chat @param {SessionEvent} event */
function endRun(chat, { runId, state, message, messageId, errorMessage }) {
  const sent = chat.sent.get(runId);
  chat.sent.delete(runId);
  chat.pending.runs = chat.pending.runs.filter((run) => run.runId !== runId);
  if (chat.live?.runId === runId) chat.live = undefined;
  // Commands, their answers and notices are in no transcript.
  const isAnswer = state === "final" && message && !messageId;
  if (sent?.startsWith("/") && (isAnswer || errorMessage)) {
    addAside(chat, runId, "user", sent);
    if (errorMessage) addAside(chat, runId, "bad", errorMessage);
  }
  if (isAnswer) addAside(chat, runId, "note", textOf(message));
}

/** @param {Chat} chat @param {string} runId @param {Aside["kind"]} kind @param {string} text */
function addAside(chat, runId, kind, text) {
  chat.asides.push({ id: `${kind} ${runId}`, after: chat.messages.at(-1)?.__openclaw.id, kind, text });
}
