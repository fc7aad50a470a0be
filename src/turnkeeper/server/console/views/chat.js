// The open session: its header, its conversation, and the composer.

import { returnTo, showMore } from "../actions/past.js";
import { send, setDraft, speaksAsAssistant, stop } from "../actions/sending.js";
import { change, exportChat, markUnread, remove, rename } from "../actions/session.js";
import { h } from "../dom.js";
import { hasRandomKey, idOf, link, titleOf, unanswered } from "../words.js";
import { button, iconButton } from "./controls.js";
import { waitCard } from "./inbox.js";
import { aside, liveReply, storedMessage, waitingMessages } from "./messages.js";
import { notices } from "./notices.js";
import { watchScroller } from "./scrolling.js";

/** @import { Chat } from "../state.js" */

const hasKeyboard = () => matchMedia("(pointer: fine)").matches;

/** @param {Chat} chat */
export const chatPane = (chat) =>
  h("main", { id: "chat", key: link({ session: chat.name, ...chat.place }) },
    header(chat),
    h("div", { id: "scroller", tabindex: 0, role: "region", "aria-label": "Conversation", onmount: watchScroller },
      chat.hasEarlier && button("Show earlier messages", () => showMore(chat, "earlier"), { id: "older", class: "repeats" }),
      !chat.hasEarlier && !chat.excerpt && chat.pasts.length > 0 &&
        h("a", { id: "before", href: link({ session: chat.name, past: chat.pasts[0].id }) }, "Read the earlier conversation"),
      h("div", { id: "messages", role: "log" }, conversation(chat)),
      chat.excerpt?.later && button("Show later messages", () => showMore(chat, "later"), { id: "newer", class: "repeats" }),
      !chat.excerpt && chat.waits.map((wait) => waitCard(chat.account, wait)),
      blank(chat)),
    chat.excerpt ? waysOut(chat, chat.excerpt.pastId) : [notices(chat), chat.phase !== "refused" && composer(chat)]);

/** It stands in for the composer, since a message would not follow what is on screen.
 * @param {Chat} chat @param {string | undefined} pastId */
const waysOut = (chat, pastId) =>
  h("div", { id: "excerpt" },
    h("span", {}, pastId ? "This is an earlier conversation." : "This is an earlier part of the conversation."),
    pastId && button("Return to it", () => returnTo(chat, pastId)),
    h("a", { href: link({ session: chat.name }) }, "Go to the latest message"));

/** @param {Chat} chat */
function header(chat) {
  const { account: { isOperator, list }, row, name } = chat;
  const origin = row.parentSessionKey ?? row.spawnedBy;
  const originRow = origin && (list.described.get(origin) ?? { key: origin });
  const exists = Boolean(row.sessionId);
  const isNew = !exists && chat.phase === "open" && hasRandomKey(row);
  const title = isNew ? "New chat" : titleOf({ ...(exists && list.described.get(chat.key)), ...row });
  return h("header", {},
    iconButton("left", "Sessions", { class: "to-list", href: link({ session: name, view: "list" }) }),
    h("div", { class: "grow" },
      h("h1", { id: "title", dir: "auto" }, title),
      isOperator && h("small", { id: "key" },
        originRow && [row.spawnedBy ? "Started by " : "Branched from ", h("a", { href: link({ session: origin }) }, titleOf(originRow)), " · "],
        chat.key)),
    isOperator && exists && (row.paused
      ? button("Hand back", () => change(chat, "hand back", { paused: false }), { class: "primary" })
      : button("Take over", () => change(chat, "take over", { paused: true }))),
    exists && iconButton("more", "More", { id: "more", popovertarget: "menu" }),
    exists && menu(chat),
    isOperator && iconButton("chart", "Inspect", { class: "to-inspector", href: link({ session: name, view: "inspector" }) }));
}

/** @param {Chat} chat */
function menu(chat) {
  const { account: { isOperator }, row: { pinned, archived } } = chat;
  const onclick = (/** @type {{currentTarget: HTMLElement}} */ event) => event.currentTarget.hidePopover();
  return h("div", { id: "menu", popover: "auto", onclick },
    button("Rename", () => rename(chat)),
    !archived && button(pinned ? "Unpin" : "Pin", () => change(chat, pinned ? "unpin" : "pin", { pinned: !pinned })),
    isOperator && button("Mark as unread", () => markUnread(chat)),
    isOperator && button(archived ? "Restore" : "Archive", () => change(chat, archived ? "restore" : "archive", { archived: !archived })),
    isOperator && button("Export as Markdown", () => exportChat(chat, "markdown")),
    isOperator && button("Export as JSON", () => exportChat(chat, "json")),
    button("Delete", () => remove(chat), { class: "bad" }));
}

/** @param {Chat} chat */
function conversation(chat) {
  const asides = Map.groupBy(chat.asides, ({ after }) => after);
  const open = unanswered(chat.messages);
  return [
    asides.get(undefined)?.map(aside),
    chat.messages.map((message) => [
      storedMessage(chat, message, idOf(message) === chat.place.message, open.has(message)),
      asides.get(idOf(message))?.map(aside),
    ]),
    !chat.excerpt && [liveReply(chat), waitingMessages(chat)],
  ];
}

/** @param {Chat} chat */
function blank(chat) {
  if (chat.messages.length || chat.asides.length || waitingMessages(chat).length) return undefined;
  const text = {
    loading: chat.gateway.isUp ? "Loading…" : "This chat will load once the gateway is connected.",
    open: "No messages yet.",
    gone: "This chat has been deleted. A message would start a new one.",
    refused: chat.refusal,
  }[chat.phase];
  return h("p", { id: "blank" }, text);
}

/** @param {Chat} chat */
function composer(chat) {
  const { account } = chat;
  const draft = account.drafts.get(chat.key) ?? "";
  const hint = account.isOperator ? "Message, or /help" : "Message";
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    send(chat);
  };
  // A phone has no Shift+Enter, so there Enter starts a new line.
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing && hasKeyboard()) submit(event);
  };
  return h("form", { id: "composer", onsubmit: submit },
    h("div", { class: "growing", "data-text": draft },
      h("textarea", {
        id: "draft", rows: 1, dir: "auto", "aria-label": "Message", value: draft, onkeydown,
        placeholder: speaksAsAssistant(chat) ? "Answer as the assistant" : hint,
        oninput: (/** @type {{target: HTMLTextAreaElement}} */ { target }) => setDraft(account, chat.key, target.value),
        onmount: (/** @type {HTMLElement} */ field) => chat.wasChosen && hasKeyboard() && field.focus(),
      })),
    chat.isRunning && iconButton("stop", "Stop (Esc)", { id: "stop", type: "button", onclick: () => stop(chat) }),
    iconButton("up", "Send", { id: "send", class: "primary" }));
}
