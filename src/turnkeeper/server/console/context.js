// The inspector's first two tabs: how full the context is, and what is in it.

import { chart } from "./chart.js";
import { Offline, call } from "./gateway.js";
import { $, ask, coalesced, count, folded, h, linkTo, moment, redraw, short, toast } from "./page.js";

const PARTS = { system: "System prompt", tools: "Tools", summary: "Summary", messages: "Messages" };
const REASONS = { manual: "by hand", "overflow-retry": "overflow", "auto-threshold": "automatic" };
const ROLES = { user: "User", assistant: "Assistant", toolResult: "Tool result" };

let key;

export function inspect(sessionKey) {
  if (key !== sessionKey) {
    for (const id of ["meter", "chart", "compactions", "request"]) $(id).replaceChildren();
  }
  key = sessionKey;
  refreshContext();
}

export const refreshContext = coalesced(async () => {
  const [asked, wantsRequest] = [key, !$("request").hidden];
  if (!asked || !$("activity").hidden) return;
  const [request, history] = await Promise.all([
    call("sessions.context", { key, limit: wantsRequest ? 200 : 0 }).catch(explained),
    wantsRequest || call("sessions.tokens", { key }),
  ]);
  if (asked !== key) return;
  const problem = request.problem && h("p", { class: "bad" }, request.problem);
  if (wantsRequest) return redraw($("request"), problem || nextRequest(request));
  redraw($("meter"), problem || meter(request));
  redraw($("chart"), chart(history, request.triggerTokens ?? Infinity, reveal));
  const made = history.compactions.map(compaction).reverse();
  redraw($("compactions"), made.length ? made : h("p", { class: "none" }, "None so far."));
}, 300);

/** With no model there is no next request, but there is still a past. */
function explained(error) {
  if (error instanceof Offline) throw error;
  return { problem: error.message };
}

function meter({ tokens, counted, windowTokens, triggerTokens, estimates, model }) {
  const estimated = Object.values(estimates).reduce((a, b) => a + b) || 1;
  const share = (part) => Math.round((estimates[part] / estimated) * tokens);
  const sized = (kind, property, size) => {
    const element = h("i", { class: kind });
    element.style[property] = `${(100 * size) / Math.max(windowTokens, tokens)}%`;
    return element;
  };
  const range = { "aria-valuenow": tokens, "aria-valuemax": windowTokens };
  return [
    h("p", { class: "figure" },
      h("b", {}, `${Math.round((100 * tokens) / windowTokens)}%`),
      `${counted ? "" : "about "}${count(tokens)} of ${count(windowTokens)} tokens`),
    h("div", { class: "bar", role: "meter", "aria-label": "Context used", ...range },
      Object.keys(PARTS).map((part) => sized(part, "width", share(part))),
      sized("threshold", "left", triggerTokens)),
    h("ul", { class: "legend" }, Object.entries(PARTS).map(([part, name]) =>
      h("li", {}, h("i", { class: part }), h("span", { class: "grow" }, name), `~${short(estimates[part])}`))),
    h("small", {}, `${model} · compacts above ${count(triggerTokens)}`),
  ];
}

function compaction({ at, summary, tokensBefore, tokensAfter, reason, checkpointId }, index) {
  const sizes = [tokensBefore, tokensAfter].filter((size) => size != null).map((size) => short(size));
  const label = [h("i", { class: "number" }, String(index + 1)), `${sizes.join(" → ")} tokens`];
  const params = { key, checkpointId, before: true };
  const branch = async () => {
    location.hash = linkTo((await call("sessions.compaction.branch", params)).key);
  };
  const restore = async () => {
    const text = "The session goes on from just before this compaction. Later messages leave the " +
      "conversation and stay on disk. A reply in progress is stopped.";
    if ((await ask({ title: "Go back?", text, yes: "Go back" })) === null) return;
    await call("sessions.compaction.restore", params);
  };
  return folded(`compaction-${at}`, label, [REASONS[reason], moment(at)].filter(Boolean).join(" · "),
    h("pre", { dir: "auto", tabindex: 0 }, summary),
    checkpointId && h("div", { class: "ways" },
      h("button", { onclick: branch, title: "In a new session, from just before it" }, "Branch from before"),
      h("button", { onclick: restore }, "Go back to before")));
}

function reveal(index) {
  const details = [...$("compactions").children].reverse()[index];
  details.open = true;
  details.firstChild.focus();
  details.scrollIntoView({ block: "nearest" });
}

function nextRequest({ model, system, tools, summary, messages, omittedMessages, estimates }) {
  const about = (tokens) => `~${count(tokens)} tokens`;
  const text = (content) => h("pre", { dir: "auto", tabindex: 0 }, content);
  const message = (each, at) => folded(`message-${omittedMessages + at}`,
    [h("b", {}, `${ROLES[each.role]} `), each.text.slice(0, 80)], `~${count(each.tokens)}`,
    text(each.truncated ? `${each.text}…` : each.text));
  return [
    h("p", {}, "What ", h("b", {}, model), " is sent ahead of the next message."),
    folded("system", "System prompt", about(estimates.system), text(system)),
    summary && folded("summary", "Summary", about(estimates.summary), text(summary)),
    h("h2", {}, h("span", { class: "grow" }, "Tools"), h("small", {}, about(estimates.tools))),
    ...tools.map(({ name, description, parameters }) => folded(`tool-${name}`, name, "",
      text(`${description}\n\n${JSON.stringify(parameters, null, 2)}`))),
    h("h2", {}, h("span", { class: "grow" }, "Messages"), h("small", {}, about(estimates.messages))),
    omittedMessages && h("p", { class: "none" }, `${count(omittedMessages)} earlier ones are sent too.`),
    ...messages.map(message),
  ];
}

$("compact").onclick = async () => {
  Object.assign($("compact"), { disabled: true, textContent: "Compacting…" });
  try {
    const { compacted, reason } = await call("sessions.compact", { key });
    if (!compacted) toast(reason);
  } finally {
    Object.assign($("compact"), { disabled: false, textContent: "Compact now" });
  }
};
