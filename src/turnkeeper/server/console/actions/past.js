// Reading away from a conversation's end: around a search's hit, or in an earlier conversation.

import { idOf, link } from "../words.js";
import { MAX_CHARS, PAGE, parseMessages, refreshContents } from "./contents.js";
import { attempt } from "./effort.js";
import { confirmGoingBack } from "./session.js";

/** @import { Chat } from "../state.js" */

/** @param {Chat} chat @param {"earlier" | "later"} side */
export const showMore = (chat, side) => attempt(chat, `read ${side} messages`, async () => {
  const { messages, excerpt } = chat;
  const found = await chat.gateway.call("chat.history", { sessionKey: chat.key, maxChars: MAX_CHARS, ...pageTo(chat, side) });
  await parseMessages(chat, found.messages);
  if (chat.messages !== messages) return; // The conversation was replaced meanwhile.
  const known = new Set(messages.map(idOf));
  const isKnown = found.messages.map((message) => known.has(idOf(message)));
  if (side === "earlier") {
    messages.unshift(...found.messages.slice(0, isKnown.includes(true) ? isKnown.indexOf(true) : undefined));
    chat.hasEarlier = found.hasMore;
  } else if (excerpt) {
    messages.push(...found.messages.slice(isKnown.lastIndexOf(true) + 1));
    excerpt.later = found.offset;
  }
  refreshContents(chat);
});

/** An end user may not read `around` a message, so their page reads back to it. @param {Chat} chat */
export async function pageBackToHit(chat) {
  const isMissing = () => chat.scrollTo && chat.place.message && !chat.messages.map(idOf).includes(chat.place.message);
  for (let known = 0; known < chat.messages.length && chat.hasEarlier && chat.isOnScreen && isMissing();) {
    known = chat.messages.length;
    await showMore(chat, "earlier");
  }
}

/** @param {Chat} chat @param {"earlier" | "later"} side */
function pageTo({ messages, excerpt }, side) {
  if (!excerpt) return { offset: messages.length, limit: PAGE };
  const { pastId, later } = excerpt;
  // Offsets count from the newest message, and an excerpt is not told when one is added.
  if (!pastId) return { around: messages.at(side === "earlier" ? 0 : -1)?.__openclaw.id, limit: 2 * PAGE };
  return { pastId, offset: side === "earlier" ? later + messages.length : Math.max(later - PAGE, 0), limit: PAGE };
}

/** @param {Chat} chat @param {string} pastId */
export const returnTo = (chat, pastId) => attempt(chat, "go back", async () => {
  if (!(await confirmGoingBack(chat, "the end of this earlier conversation"))) return;
  await chat.gateway.call("sessions.past.restore", { key: chat.key, pastId });
  if (chat.isOnScreen) location.hash = link({ session: chat.name });
});
