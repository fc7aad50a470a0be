// What the open chat's messages need beyond the history: their whole text, their files, their
// Markdown, and what became of those that got no reply.

import { changed } from "../state.js";
import { blocksOf, idOf, textOf, unanswered } from "../words.js";
import { attempt, refresher } from "./effort.js";

/** @import { Chat } from "../state.js" */

export const PAGE = 60;
/** How much of each text a page of history has. The rest is read one message at a time. */
export const MAX_CHARS = 100_000;
/** The limit of `markdown.parse`. A longer text is shown as it was written. */
const MAX_PARSED_CHARS = 200_000;
const PICTURES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/** @param {Block} block */
export const isPicture = (block) => block.type === "image" && PICTURES.includes(block.mimeType ?? "");

export const refreshContents = refresher(async (/** @type {Chat} */ chat) => {
  for (const message of chat.messages.toReversed()) {
    if (chat.isOnScreen && isWantedWhole(message) && !chat.whole.has(idOf(message))) await readWhole(chat, message);
  }
  await parseMessages(chat, chat.messages);
  for (const runId of unansweredRuns(chat).toReversed()) {
    if (!chat.isOnScreen) return;
    const ending = await chat.gateway.call("agent.wait", { sessionKey: chat.key, runId, timeoutMs: 0 });
    if (!chat.row.activeRunIds?.includes(runId)) chat.endings.set(runId, ending);
    changed();
  }
});

/** A tool's long result is read only when someone asks. @param {Message} message */
function isWantedWhole(message) {
  const isCut = message.__openclaw.truncated && message.role !== "toolResult";
  return isCut || blocksOf(message).some((block) => block.omitted);
}

/** @param {Chat} chat @param {Message} message */
export const showWhole = (chat, message) => attempt(chat, "read the message", () => readWhole(chat, message));

/** @param {Chat} chat @param {Message} cut */
async function readWhole(chat, cut) {
  const params = { sessionKey: chat.key, messageId: idOf(cut), pastId: chat.excerpt?.pastId };
  const { message = cut } = await chat.gateway.call("chat.message.get", params);
  await parseMessages(chat, [message]);
  if (!chat.isOnScreen) return;
  for (const block of blocksOf(message)) {
    if (block.data === undefined) continue;
    const bytes = Uint8Array.from(atob(block.data), (each) => each.charCodeAt(0));
    // A `blob:` has this page's origin, so a document is only ever saved, and never opened.
    const type = isPicture(block) ? block.mimeType : "application/octet-stream";
    chat.files.set(block, URL.createObjectURL(new Blob([bytes], { type })));
    block.data = undefined;
  }
  chat.whole.set(idOf(cut), message);
  changed();
}

/** Have the gateway parse the replies among `messages`. @param {Chat} chat @param {Message[]} messages */
export async function parseMessages(chat, messages) {
  const replies = messages.filter(({ role, __openclaw }) => role === "assistant" && !__openclaw.truncated);
  const wanted = [...new Set(replies.map(textOf))]
    .filter((text) => text && text.length <= MAX_PARSED_CHARS && !chat.trees.has(text));
  while (wanted.length) {
    let room = MAX_PARSED_CHARS;
    const overflowsAt = wanted.findIndex((text) => (room -= text.length) < 0);
    const texts = wanted.splice(0, overflowsAt < 0 ? wanted.length : overflowsAt);
    const { trees } = await chat.gateway.call("markdown.parse", { texts });
    texts.forEach((text, at) => chat.trees.set(text, trees[at]));
  }
}

export const parseLive = refresher(async (/** @type {Chat} */ chat) => {
  const { live } = chat;
  if (!live?.text) return;
  // A run's text includes what it said before its tool calls, which is on screen already.
  const text = chat.messages
    .filter(({ role, __openclaw }) => role === "assistant" && __openclaw.runId === live.runId)
    .map((message) => textOf(message).trim())
    .reduce((rest, said) => (rest.startsWith(said) ? rest.slice(said.length).trimStart() : rest), live.text.trimStart());
  const isTooLong = text.length > MAX_PARSED_CHARS;
  const [tree] = isTooLong ? [[text]] : (await chat.gateway.call("markdown.parse", { texts: [text] })).trees;
  if (chat.live?.runId === live.runId) chat.live.tree = tree;
});

/** The ended runs whose fate the transcript does not tell. @param {Chat} chat */
const unansweredRuns = ({ messages, endings, row }) =>
  [...unanswered(messages)]
    .flatMap(({ __openclaw: { runId } }) => runId ?? [])
    .filter((runId) => !endings.has(runId) && !row.activeRunIds?.includes(runId));
