// The inspector: how full the context is, what the next request holds, and what the runtime does.

import { showMoreOfRequest, showTab } from "../actions/inspector.js";
import { branch, compact, goBack } from "../actions/session.js";
import { h } from "../dom.js";
import { count, dotted, duration, json, link, moment, several, short, titleOf } from "../words.js";
import { chart } from "./chart.js";
import { button, folded, iconButton, nothing, tiles, verbatim } from "./controls.js";

/** @import { Chat } from "../state.js" */
/** @import { Content } from "../dom.js" */

const TABS = { context: "Context", request: "Next request", activity: "Activity" };
const PARTS = { system: "System prompt", tools: "Tools", summary: "Summary", messages: "Messages" };
/** @type {Record<string, string>} */
const REASONS = { manual: "by hand", "overflow-retry": "overflow", "auto-threshold": "automatic" };
/** @type {Record<string, string>} */
const ROLES = { user: "User", assistant: "Assistant", toolResult: "Tool result" };
/** @type {Record<string, string>} */
const ENDINGS = { reset: "Reset", restore: "Left by going back", navigate: "Left by going back", compact: "Compacted" };
const WHOLE_CHARS = 25_000_000;

/** @param {Chat} chat */
export function inspectorPane(chat) {
  const { account } = chat;
  const names = Object.keys(TABS);
  const onkeydown = (/** @type {KeyboardEvent} */ { key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    const next = step && names.at((names.indexOf(account.tab) + step) % names.length);
    if (!next) return;
    showTab(account, next);
    document.getElementById(`tab-${next}`)?.focus();
  };
  const tab = (/** @type {[string, string]} */ [name, label]) => button(label, () => showTab(account, name), {
    id: `tab-${name}`, role: "tab", "aria-selected": String(name === account.tab), tabindex: name === account.tab ? 0 : -1,
  });
  const panel = { context, request: nextRequest }[account.tab];
  return h("aside", { id: "inspector", "aria-label": "Inspector" },
    h("header", {},
      iconButton("left", "Back to the chat", { class: "to-inspector", href: link({ session: chat.name }) }),
      h("div", { role: "tablist", onkeydown }, Object.entries(TABS).map(tab))),
    h("section", { id: account.tab, key: `${account.tab} ${chat.name}`, role: "tabpanel", "aria-labelledby": `tab-${account.tab}` },
      panel && chat.requestProblem && h("p", { class: "bad", key: "problem" }, chat.requestProblem),
      panel ? chat.phase === "open" && panel(chat) : account.activity && activity(account.activity)));
}

/** @param {Content} title @param {Content} [aside] */
const heading = (title, aside) => h("h2", {}, h("span", { class: "grow" }, title), aside);

/** @param {Chat} chat */
function context(chat) {
  const { request, tokens } = chat;
  const isCompacting = chat.doing.has("compact") || chat.pending.isCompacting;
  const label = isCompacting ? "Compacting…" : "Compact now";
  return [
    h("div", { id: "meter" }, request && meter(request)),
    heading("Tokens over time"),
    h("div", { id: "chart" }, tokens && chart(chat, tokens, request?.triggerTokens ?? Infinity)),
    heading("Compactions", button(label, () => compact(chat), { id: "compact", disabled: isCompacting || !chat.row.sessionId })),
    h("div", { id: "compactions" },
      tokens?.compactions.map((each, at) => compaction(chat, each, at)).toReversed(),
      tokens?.compactions.length === 0 && nothing("None so far.")),
    chat.pasts.length > 0 && [heading("Earlier conversations"), h("div", { id: "pasts" }, chat.pasts.map((each) => past(chat, each)))],
  ];
}

/** @param {Chat} chat @param {Past} past */
const past = (chat, { id, reason, endedAt, messages, preview }) =>
  h("a", { class: "actor", key: id, href: link({ session: chat.name, past: id }), "aria-current": chat.excerpt?.pastId === id },
    h("span", { class: "line" }, h("b", { class: "grow", dir: "auto" }, preview)),
    h("small", {}, dotted(ENDINGS[reason], moment(endedAt), several(messages, "message"))));

/** @param {NextRequest} request */
function meter({ used: { tokens, isCounted, windowTokens, triggerTokens, model }, estimates }) {
  const estimated = Object.values(estimates).reduce((a, b) => a + b) || 1;
  const percent = (/** @type {number} */ size) => `${(100 * size) / Math.max(windowTokens, tokens)}%`;
  const share = (/** @type {string} */ part) => (estimates[part] / estimated) * tokens;
  return [
    h("p", { class: "figure" },
      h("b", { class: tokens > windowTokens && "bad" }, `${Math.round((100 * tokens) / windowTokens)}%`),
      `${isCounted || !tokens ? "" : "about "}${count(tokens)} of ${count(windowTokens)} tokens`),
    h("div", { class: "bar", role: "meter", "aria-label": "Context used", "aria-valuenow": tokens, "aria-valuemax": windowTokens },
      Object.keys(PARTS).map((part) => h("i", { class: part, style: { width: percent(share(part)) } })),
      h("i", { class: "threshold", style: { left: percent(triggerTokens) } })),
    h("ul", { class: "legend" }, Object.entries(PARTS).map(([part, name]) =>
      h("li", {}, h("i", { class: part }), h("span", { class: "grow" }, name), `~${short(Math.round(share(part)))}`))),
    h("small", {}, `${model} · compacts above ${count(triggerTokens)}`),
  ];
}

/** @param {Chat} chat @param {Compaction} compaction @param {number} index */
function compaction(chat, { at, summary, tokensBefore, tokensAfter, reason, checkpointId, abandoned }, index) {
  const sizes = [tokensBefore, tokensAfter].filter((size) => typeof size === "number").map((size) => short(size));
  const label = [h("i", { class: `number ${abandoned ? "undone" : ""}` }, String(index + 1)), `${sizes.join(" → ")} tokens`];
  return folded(`compaction-${index}`, label, dotted(abandoned ? "undone" : REASONS[reason ?? ""], moment(at)),
    verbatim(summary),
    checkpointId && h("div", { class: "ways" },
      button("Branch from before", () => branch(chat, checkpointId), { title: "In a new session, from just before it" }),
      button("Go back to before", () => goBack(chat, checkpointId))));
}

/** @param {Chat} chat */
function nextRequest(chat) {
  if (!chat.request) return undefined;
  const { model, system, tools, summary, messages, omittedMessages, estimates, resetDue } = chat.request;
  const about = (/** @type {number} */ tokens) => h("small", {}, `~${count(tokens)} tokens`);
  const message = (/** @type {RequestMessage} */ { role, text, tokens, truncated }, /** @type {number} */ at) =>
    folded(`message-${omittedMessages + at}`, [h("b", {}, `${ROLES[role]} `), text.slice(0, 80)], `~${count(tokens)}`,
      verbatim(truncated ? `${text}…` : text),
      truncated && h("div", { class: "ways" }, button("Show all of it", () => showMoreOfRequest(chat, { maxChars: WHOLE_CHARS }))));
  return [
    h("p", { class: "lead" }, "What ", h("b", {}, model), " is sent ahead of the next message.",
      resetDue && ` The ${resetDue} reset is due, so that message starts a new conversation.`),
    folded("system", "System prompt", about(estimates.system), verbatim(system)),
    summary && folded("summary", "Summary", about(estimates.summary), verbatim(summary)),
    heading("Tools", about(estimates.tools)),
    tools.map(({ name, description, parameters }) =>
      folded(`tool-${name}`, name, "", verbatim(`${description}\n\n${json(parameters)}`))),
    heading("Messages", about(estimates.messages)),
    omittedMessages && button(`Show ${several(omittedMessages, "earlier message")}`, () => showMoreOfRequest(chat, { limit: Infinity })),
    messages.map(message),
  ];
}

/** @param {Activity} now */
function activity(now) {
  const more = now.busy - now.busiest.length;
  return [
    tiles([
      ["Busy sessions", count(now.busy), `of ${count(now.actors)} in memory`],
      ["Queued", count(now.queued), "messages waiting"],
      ["Answering", count(now.turns), `of ${count(now.turnSlots)} at once`],
      ["Held up", count(now.parked + now.lockWaiters), "by an outage or a lock"],
      ["Loop lag", `${now.loopLagMs} ms`, "latest sample"],
      ["Connections", count(now.connections), "with this one"],
    ]),
    heading("Busy sessions"),
    now.busiest.map(({ key, title, doing, queued, runningMs, lockPid }) =>
      sessionLine({ key, title }, doing, dotted(
        runningMs !== undefined && duration(runningMs),
        queued && `${count(queued)} queued`,
        doing === "waiting for lock" && `held by ${holder(lockPid)}`))),
    !now.busy && nothing("All sessions are idle."),
    more > 0 && nothing(`And ${count(more)} more.`),
    now.foreignLocks?.length && [
      heading("Locked by other processes"),
      now.foreignLocks.map(({ key, title, pid }) => sessionLine({ key, title }, "locked", `held by ${holder(pid)}`)),
    ],
  ];
}

/** @param {number | undefined} pid */
const holder = (pid) => (pid ? `process ${pid}` : "another writer");

/** @param {Row} row @param {string} state @param {string} facts */
const sessionLine = (row, state, facts) =>
  h("a", { class: "actor", href: link({ session: row.key }), key: `${state === "locked"} ${row.key}`, title: row.key },
    h("span", { class: "line" },
      h("b", { class: "grow" }, titleOf(row)),
      h("small", { class: state.startsWith("waiting") && "bad" }, state)),
    h("small", {}, facts));
