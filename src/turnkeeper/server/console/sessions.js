// The list. It holds one page, however many sessions there are.

import { call } from "./gateway.js";
import { $, coalesced, count, duration, h, linkTo, redraw, svg, titleOf } from "./page.js";

const PAGE = 50;
const TYPING_MS = 200;

const query = { limit: PAGE, offset: 0, search: "", archived: false };
let rows = [];
let previews = new Map();
let currentKey, drawn, typingTimer;

export const refreshSessions = coalesced(async () => {
  const { offset } = query;
  const page = await call("sessions.list", query);
  if (offset && !page.count) return change({ offset: 0 });
  rows = page.sessions;
  const range = `${count(offset + 1)}–${count(offset + page.count)} of ${count(page.totalCount)}`;
  $("range").textContent = page.count ? range : "";
  $("previous").disabled = !offset;
  $("next").disabled = !page.hasMore;
  draw();
  await fetchPreviews();
  draw();
}, 50);

export function markCurrent(key) {
  currentKey = key;
  draw();
}

/** A preview opens a transcript, so only those of rows that have changed are asked for. */
async function fetchPreviews() {
  const stamps = new Map(rows.map((row) => [row.key, row.updatedAt]));
  previews = new Map([...previews].filter(([key]) => stamps.has(key)));
  const keys = [...stamps.keys()].filter((key) => previews.get(key)?.stamp !== stamps.get(key));
  if (!keys.length) return;
  const found = await call("sessions.preview", { keys, limit: 3, maxChars: 100 });
  for (const { key, items } of found.previews) {
    const text = items.findLast(({ role }) => role === "user" || role === "assistant")?.text;
    previews.set(key, { text, stamp: stamps.get(key) });
  }
}

function draw() {
  const views = rows.map((row) => ({
    key: row.key,
    title: titleOf(row),
    preview: previews.get(row.key)?.text ?? "",
    age: ageOf(row),
    pinned: row.pinned,
    unread: row.unread,
    running: row.hasActiveRun,
    current: row.key === currentKey,
  }));
  const nothing = query.search ? "No session matches." : "No sessions here.";
  if (drawn === (drawn = JSON.stringify([views, nothing]))) return;
  redraw($("sessions"), views.length ? views.map(item) : h("li", { class: "none" }, nothing));
}

function ageOf({ updatedAt }) {
  if (!updatedAt) return "";
  return Date.now() - updatedAt < 60_000 ? "now" : duration(Date.now() - updatedAt);
}

function item({ key, title, preview, age, pinned, unread, running, current }) {
  const mark = (name) => h("i", { class: name, role: "img", "aria-label": name, title: name });
  const attributes = { href: linkTo(key), title: key, "data-id": key, "aria-current": current };
  // One stop for the Tab key; the arrows do the rest.
  return h("li", {},
    h("a", { ...attributes, tabindex: key === rows[0].key ? 0 : -1 },
      h("span", { class: "line" },
        h("b", { dir: "auto" }, title),
        pinned && svg("svg", { role: "img", "aria-label": "pinned" }, svg("use", { href: "#i-pin" })),
        h("time", {}, age)),
      h("span", { class: "line" },
        h("small", { class: "grow", dir: "auto" }, preview),
        running && mark("running"),
        unread && mark("unread"))));
}

function change(fields) {
  Object.assign(query, fields);
  $("sessions").scrollTop = 0;
  refreshSessions();
}

$("search").oninput = () => {
  clearTimeout(typingTimer);
  typingTimer = setTimeout(() => change({ search: $("search").value, offset: 0 }), TYPING_MS);
};
$("show-archived").onclick = () => {
  change({ archived: !query.archived, offset: 0 });
  $("show-archived").ariaPressed = query.archived;
};
$("previous").onclick = () => change({ offset: Math.max(query.offset - PAGE, 0) });
$("next").onclick = () => change({ offset: query.offset + PAGE });
$("side").onkeydown = (event) => {
  const stops = [$("search"), ...$("sessions").querySelectorAll("a")];
  const [at, step] = [stops.indexOf(event.target), { ArrowUp: -1, ArrowDown: 1 }[event.key]];
  if (at < 0 || !step) return;
  event.preventDefault();
  stops[at + step]?.focus();
};
