// One message: stored, still streaming, or waiting its turn.

import { isPicture, showWhole } from "../actions/contents.js";
import { edit, regenerate, retry, stop } from "../actions/sending.js";
import { h } from "../dom.js";
import { blocksOf, dotted, idOf, json, moment, textOf } from "../words.js";
import { button, folded, icon, verbatim } from "./controls.js";
import { markdown } from "./markdown.js";

/** @import { Aside, Chat } from "../state.js" */
/** @import { Content } from "../dom.js" */

/** @type {Record<string, string>} */
const ENDINGS = { aborted: "Stopped", length: "Cut off", interrupted: "Cut off" };
/** @type {Record<string, string>} The `model` of the messages that no model wrote. */
const AUTHORS = { said: "Staff", "gateway-injected": "Note for staff", unknown: "" };

/** @param {string} text */
const plain = (text) => h("div", { class: "text plain", dir: "auto" }, text);

/** @param {Chat} chat @param {Message} stored @param {boolean} isHit @param {boolean} isUnanswered */
export function storedMessage(chat, stored, isHit, isUnanswered) {
  const message = chat.whole.get(idOf(stored)) ?? stored;
  const { id, kind, runId, truncated } = message.__openclaw;
  if (kind === "compaction") return h("p", { class: "divider", key: id, "data-id": id }, "Earlier messages were summarised");
  // The last message of a run takes over the element of its streamed reply, with any selection.
  const key = message.role === "assistant" && message.stopReason !== "toolUse" && runId ? `reply ${runId}` : id;
  return h("article", { class: `${message.role} ${isHit ? "hit" : ""}`, key, "data-id": id },
    message.role === "toolResult" ? toolResult(chat, message) : said(chat, message, isUnanswered),
    truncated && (chat.whole.has(id)
      ? h("small", {}, "The rest is too large to show.")
      : message.role === "toolResult" && button("Show all of it", () => showWhole(chat, message))));
}

/** @param {Chat} chat @param {Message} message */
const toolResult = (chat, message) => [
  folded("result", `${message.isError ? "Failed" : "Result"}: ${message.toolName}`, "", verbatim(textOf(message))),
  blocksOf(message).map((block) => attachment(chat, block)),
];

/** @param {Chat} chat @param {Message} message @param {boolean} isUnanswered */
function said(chat, message, isUnanswered) {
  const { role, stopReason, sender, model = "" } = message;
  const { id, runId = "", recordTimestampMs } = message.__openclaw;
  const ending = isUnanswered ? chat.endings.get(runId) : undefined;
  const isStopped = ending?.stopReason === "rpc";
  const failure = stopReason === "error" ? message.errorMessage || "The reply failed." : !isStopped && ending?.error;
  const text = failure && role !== "user" && textOf(message).includes(failure) ? "" : textOf(message);
  const tree = role === "assistant" && (chat.trees.get(text) ?? chat.standIns.get(id));
  const author = sender?.name ?? sender?.id ?? (failure ? "" : (AUTHORS[model] ?? model));
  const mayAct = !(chat.isRunning || chat.excerpt || chat.row.archived || chat.row.paused);
  const last = chat.messages.at(-1)?.__openclaw;
  const blocks = blocksOf(message);
  return [
    blocks.filter(({ type }) => type === "thinking").map(({ thinking }) => folded("thinking", "Thinking", "", verbatim(thinking))),
    text.trim() && (tree ? markdown(tree) : plain(text)),
    blocks.map((block) => attachment(chat, block)),
    failure && h("p", { class: "failure", dir: "auto" }, failure),
    stopReason !== "toolUse" && h("footer", {},
      h("span", {}, dotted(author, moment(recordTimestampMs), isStopped ? "Stopped" : ENDINGS[stopReason ?? ""])),
      mayAct && failure && runId === last?.runId && button("Retry", () => retry(chat, runId)),
      mayAct && role === "user" && button("Edit", () => edit(chat, message), { class: "quiet" }),
      mayAct && role === "assistant" && id === last?.id && !failure && !(model in AUTHORS) &&
        button("Regenerate", () => regenerate(chat), { class: "quiet" })),
  ];
}

/** @param {Chat} chat @param {Block} block @returns {Content} */
function attachment(chat, block) {
  if (block.type === "toolCall") {
    return folded(block.id ?? "", `Called ${block.name}`, "", block.arguments !== undefined && verbatim(json(block.arguments)));
  }
  if (block.type !== "image" && block.type !== "document") return undefined;
  const address = chat.files.get(block);
  const name = block.name ?? (block.type === "image" ? "A picture" : "A document");
  if (address && isPicture(block)) return h("a", { href: address, target: "_blank" }, h("img", { src: address, alt: name }));
  return h("a", { class: "file", href: address, download: name }, icon("file"), name, h("small", {}, block.mimeType));
}

/** @param {Aside} aside */
export const aside = ({ id, kind, text }) =>
  kind === "user"
    ? h("article", { class: "user", key: id }, plain(text))
    : h("p", { class: `note ${kind}`, key: id, dir: "auto" }, text);

/** @param {Chat} chat */
export function liveReply({ live, pending }) {
  if (live?.tree?.length) return h("article", { class: "assistant live", key: `reply ${live.runId}` }, markdown(live.tree));
  const isWorking = pending.runs.some(({ status, parked }) => status === "running" && !parked);
  return isWorking && h("div", { class: "dots", key: "dots", role: "img", "aria-label": "Working" }, h("i"), h("i"), h("i"));
}

/** Those that are in no transcript yet: queued by any client, and then the ones still to be sent.
 * @param {Chat} chat */
export function waitingMessages(chat) {
  const { account, pending, sent } = chat;
  const shown = new Set(chat.messages.map(({ __openclaw }) => __openclaw.runId));
  const bubble = (/** @type {string} */ runId, /** @type {string} */ text, /** @type {Content} */ footer, failure = "") => {
    if (shown.has(runId)) return [];
    shown.add(runId);
    return [h("article", { class: "user waiting", key: runId },
      plain(text), failure && h("p", { class: "failure" }, failure), h("footer", {}, footer))];
  };
  const unsentStatus = account.gateway.isUp ? "Sending…" : "Not sent yet. It goes once the gateway is connected.";
  return [
    ...pending.runs.flatMap(({ runId, text, status, sender, cause }) => {
      if (text === undefined) return [];
      const state = { queued: "Queued", running: "Sent", stopped: "Stopped", failed: "" }[status];
      return bubble(runId, text || "(An attachment)", [
        h("span", {}, dotted(sender?.name ?? sender?.id, state)),
        status === "queued" && button("Cancel", () => stop(chat, runId), { class: "quiet" }),
        status === "failed" && button("Retry", () => retry(chat, runId)),
      ], status === "failed" ? (cause ?? "The reply failed.") : "");
    }),
    ...[...sent].flatMap(([runId, text]) => bubble(runId, text, "Sent")),
    ...account.outbox.flatMap(({ runId, key, text }) => (key === chat.key ? bubble(runId, text, unsentStatus) : [])),
  ];
}
