// The open session: its messages, the reply in progress, and what is being sent.

import { refreshContext } from "./context.js";
import { Offline, call, on } from "./gateway.js";
import { bubble, note, storedMessage, textOf } from "./messages.js";
import { $, ask, h, titleOf, toast } from "./page.js";
import { refreshSessions } from "./sessions.js";

const PAGE = 60;
const MAX_SHOWN = 300;

/** Messages that are not in a transcript yet, by run id. They outlive a lost connection. */
const outbox = new Map();
const drafts = new Map();
let row = { key: "" };
let shown = new Set();
let runs = new Set();
/** The events that came while the history was being read. */
let backlog = null;
let openings = 0;
let subscribed;
let atEnd = true;

/** Resolves to the session's full key; or to nothing, if another was opened meanwhile. */
export async function openChat(asked) {
  const opening = ++openings;
  const isLatest = () => opening === openings;
  backlog = [];
  try {
    if (subscribed) call("sessions.messages.unsubscribe", { key: subscribed });
    subscribed = asked;
    const [{ key }, page] = await Promise.all([
      call("sessions.messages.subscribe", { key: asked }),
      call("chat.history", { sessionKey: asked, limit: PAGE }),
    ]);
    if (!isLatest()) return;
    showHistory(key, page);
    const missed = backlog;
    backlog = null;
    for (const deliver of missed) deliver();
    for (const runId of outbox.keys()) post(runId);
    if (row.unread) patch({ unread: false });
    return key;
  } finally {
    if (isLatest()) backlog = null;
  }
}

export function stop() {
  if (runs.size) call("chat.abort", { sessionKey: row.key });
}

function showHistory(key, page) {
  drafts.set(row.key, $("draft").value);
  setDraft(drafts.get(key) ?? (row.key ? "" : $("draft").value));
  [shown, runs] = [new Set(), new Set(page.sessionInfo.activeRunIds)];
  showRow(page.sessionInfo);
  $("stored").replaceChildren(...unseen(page.messages));
  $("older").hidden = !page.hasMore;
  showLive(page.inFlightRun?.text ?? "");
  toEnd();
}

function showRow(latest) {
  row = latest;
  $("title").textContent = titleOf(row);
  $("key").textContent = row.key;
  document.title = `${titleOf(row)} · Turnkeeper`;
  $("pin").ariaPressed = row.pinned;
  $("archive").ariaPressed = row.archived;
  $("unread").ariaPressed = row.unread;
}

function unseen(messages) {
  const fresh = messages.filter(({ __openclaw }) => !shown.has(__openclaw.id));
  for (const { __openclaw, role } of fresh) {
    shown.add(__openclaw.id);
    if (role !== "user") continue;
    outbox.delete(__openclaw.runId);
    document.getElementById(`sent-${__openclaw.runId}`)?.remove();
  }
  return fresh.map((message) => storedMessage(message, row.key));
}

/** What follows the stored messages. Without `text`, the reply in progress is left as it is. */
function showLive(text) {
  const dots = h("div", { class: "dots", role: "img", "aria-label": "Working" }, h("i"), h("i"), h("i"));
  const reply = text ? bubble("assistant", text) : dots;
  if (!runs.size) $("live").replaceChildren();
  else if (text !== undefined || !$("live").firstChild) $("live").replaceChildren(reply);
  const mine = [...outbox.values()].filter(({ key }) => key === row.key);
  $("pending").replaceChildren(...mine.map((each) => bubble("user", each.text, each.status)));
  $("stop").hidden = !runs.size;
  $("blank").hidden = Boolean($("stored").firstChild || runs.size || mine.length);
}

/** Follow the conversation's end, unless the reader has scrolled away from it. */
function following(change) {
  change();
  if (!atEnd) return;
  while ($("stored").children.length > MAX_SHOWN) {
    shown.delete($("stored").firstChild.dataset.id);
    $("stored").firstChild.remove();
    $("older").hidden = false;
  }
  toEnd();
}

function toEnd() {
  atEnd = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function listen(name, listener) {
  on(name, (event) => {
    const deliver = () => event.sessionKey === row.key && following(() => listener(event));
    if (backlog) backlog.push(deliver);
    else deliver();
  });
}

listen("session.message", ({ message }) => {
  $("stored").append(...unseen([message]));
  showLive(message.role === "assistant" ? "" : undefined);
});

listen("chat", ({ runId, state, message, messageId, errorMessage }) => {
  if (state === "delta") {
    runs.add(runId);
    return showLive(textOf(message));
  }
  // A command is in no transcript. A message that ended before its turn gets there later.
  const sent = outbox.get(runId);
  outbox.delete(runId);
  if (sent) $("stored").append(Object.assign(bubble("user", sent.text), { id: `sent-${runId}` }));
  if (errorMessage && sent) $("stored").append(note(errorMessage, "bad"));
  if (state === "final" && message && !messageId) $("stored").append(note(textOf(message)));
  runs.delete(runId);
  showLive();
});

listen("sessions.changed", ({ session, phase, reason }) => {
  const hasMoved = row.sessionId && session.sessionId !== row.sessionId;
  runs = new Set(session.activeRunIds);
  showRow(session);
  showLive(phase ? "" : undefined);
  if (hasMoved || reason === "checkpoint-restore") openChat(row.key);
  if (phase === "end" && !document.hidden) patch({ unread: false });
  if (phase !== "start") refreshContext();
  if (!$("search").value.trim() || reason === "patch") refreshSessions();
});

const patch = (changes) => call("sessions.patch", { key: row.key, ...changes });

/** The run's id is the idempotency key, so posting again after a lost connection is safe. */
async function post(runId) {
  const sent = outbox.get(runId);
  try {
    const params = { sessionKey: sent.key, message: sent.text, idempotencyKey: runId };
    const { status } = await call("chat.send", params);
    sent.status = "Queued";
    if (status !== "started" && status !== "in_flight") outbox.delete(runId);
    else if (outbox.has(runId) && sent.key === row.key) runs.add(runId);
  } catch (error) {
    if (error instanceof Offline) return;
    outbox.delete(runId);
    toast(error.message);
    const withIt = (draft) => [sent.text, draft].filter(Boolean).join("\n");
    if (sent.key === row.key) setDraft(withIt($("draft").value));
    else drafts.set(sent.key, withIt(drafts.get(sent.key)));
  }
  following(showLive);
}

function setDraft(text) {
  const draft = $("draft");
  if (draft.value !== text) draft.value = text;
  draft.style.height = "auto";
  if (text) draft.style.height = `${draft.scrollHeight}px`;
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = $("draft").value;
  if (!text.trim() || !row.key) return;
  // crypto.randomUUID is missing on plain HTTP.
  const runId = `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  outbox.set(runId, { key: row.key, text, status: "Sending…" });
  setDraft("");
  showLive();
  toEnd();
  post(runId);
};
$("draft").oninput = () => setDraft($("draft").value);
$("draft").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("older").onclick = async () => {
  const [scroller, ours] = [$("scroller"), shown];
  const page = await call("chat.history", { sessionKey: row.key, limit: PAGE, offset: shown.size });
  if (ours !== shown) return;
  const fromEnd = scroller.scrollHeight - scroller.scrollTop;
  $("stored").prepend(...unseen(page.messages));
  $("older").hidden = !page.hasMore;
  scroller.scrollTop = scroller.scrollHeight - fromEnd;
};
$("scroller").onscroll = ({ target }) => {
  atEnd = target.scrollHeight - target.scrollTop - target.clientHeight < 80;
};
// As when a phone's keyboard opens, or the pane comes back into view.
new ResizeObserver(() => atEnd && toEnd()).observe($("scroller"));
$("stop").onclick = stop;
$("pin").onclick = () => patch({ pinned: !row.pinned });
$("archive").onclick = () => patch({ archived: !row.archived });
$("unread").onclick = () => patch({ unread: !row.unread });
$("rename").onclick = async () => {
  const label = await ask({ title: "Rename this session", yes: "Rename", value: row.label ?? "" });
  if (label !== null) await patch({ label: label.trim() || null });
};
