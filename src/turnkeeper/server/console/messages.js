// One message, as an element.

import { call } from "./gateway.js";
import { folded, h, moment } from "./page.js";

const blocksOf = ({ content }) =>
  typeof content === "string" ? [{ type: "text", text: content }] : (content ?? []);

export const textOf = (message) => blocksOf(message).map((block) => block.text ?? "").join("");

export const bubble = (role, text, ...footnotes) =>
  h("article", { class: role }, text && h("p", { dir: "auto" }, text), footer(footnotes));

export const note = (text, kind = "") => h("p", { class: `note ${kind}`, dir: "auto" }, text);

export function storedMessage(message, sessionKey) {
  const { id, kind, truncated, recordTimestampMs } = message.__openclaw;
  const element = kind === "compaction"
    ? h("p", { class: "divider" }, "Earlier messages were summarised")
    : h("article", { class: message.role }, parts(message, moment(recordTimestampMs)));
  element.dataset.id = id;
  const showAll = async () => {
    const found = await call("chat.message.get", { sessionKey, messageId: id });
    if (!found.ok) throw new Error("The whole message is not available.");
    element.replaceWith(storedMessage(found.message, sessionKey));
  };
  if (truncated) element.append(h("button", { onclick: showAll }, "Show all of it"));
  return element;
}

function parts(message, time) {
  const text = textOf(message);
  if (message.role === "toolResult") {
    const label = message.isError ? "Failed" : "Result";
    return folded("result", `${label}: ${message.toolName}`, "", h("pre", {}, text));
  }
  const ending = { aborted: "Stopped", length: "Cut off" }[message.stopReason];
  const failure = message.stopReason === "error" && (message.errorMessage || "The run failed.");
  const shown = failure && text.includes(failure) ? "" : text;
  const who = message.sender?.name ?? message.sender?.id ?? message.model;
  return [
    shown.trim() && h("p", { dir: "auto" }, shown),
    ...blocksOf(message).map(attachment),
    failure && h("p", { class: "bad" }, failure),
    message.stopReason !== "toolUse" && footer([who, time, ending]),
  ];
}

function attachment(block) {
  switch (block.type) {
    case "toolCall":
      return folded(block.id, `Called ${block.name}`, "",
        h("pre", {}, JSON.stringify(block.arguments, null, 2)));
    case "thinking":
      return folded("thinking", "Thinking", "", h("pre", {}, block.thinking));
    case "image":
      return h("small", {}, `An image (${block.mimeType})`);
  }
}

const footer = (items) => h("footer", {}, items.filter(Boolean).join(" · "));
