// The sessions, the ways to the inbox and the usage, and the health of each provider.

import { followAddress, signOut, startChat } from "../actions/account.js";
import { showTab } from "../actions/inspector.js";
import { PAGE, changeList } from "../actions/list.js";
import { h } from "../dom.js";
import { age, count, dotted, isUnread, link, titleOf } from "../words.js";
import { choices, icon, iconButton } from "./controls.js";

/** @import { Account, Route } from "../state.js" */

/** @type {[string, string][]} */
const FILTERS = [["all", "All"], ["waiting", "Waiting"], ["failed", "Failed"], ["paused", "Paused"], ["archived", "Archived"]];

/** @param {Account} account @param {Route} route */
export function sidebar(account, route) {
  const { list, isOperator } = account;
  const rows = list.page?.sessions;
  const oninput = (/** @type {{target: HTMLInputElement}} */ { target }) => changeList(account, { search: target.value });
  return h("nav", { id: "side", "aria-label": "Sessions", onkeydown: moveFocus },
    h("header", {},
      h("img", { src: "console/icon.svg", alt: "", width: 22, height: 22 }),
      h("b", { class: "grow" }, "Turnkeeper"),
      iconButton("theme", "Light or dark", { id: "theme", class: "repeats", onclick: switchTheme }),
      iconButton("out", "Sign out", { id: "sign-out", onclick: () => signOut() }),
      iconButton("plus", "New chat", { id: "new", disabled: !account.hello, onclick: () => startChat(account) })),
    isOperator && places(account, route),
    h("input", {
      id: "search", type: "search", placeholder: "Search", title: "Search (/)", "aria-label": "Search",
      autocomplete: "off", value: list.search, oninput,
    }),
    isOperator && choices("Show", FILTERS, list.filter, (filter) => changeList(account, { filter })),
    h("div", { id: "found", key: `${list.filter} ${list.offset}` },
      h("ul", { id: "sessions" },
        rows?.map((row, at) => item(account, route, row, at)),
        rows?.length === 0 && h("li", { class: "none" }, list.search ? "No name matches." : "No sessions here.")),
      list.hits && hits(list.hits, list.search)),
    pager(account),
    isOperator && pulse(account, route));
}

/** @param {Account} account @param {Route} route */
function places({ inbox }, { session, view }) {
  const approvals = inbox.open.filter(({ approver }) => approver === "operator").length;
  const place = (/** @type {string} */ name, /** @type {string} */ label, badge = "") =>
    h("a", { id: `to-${name}`, href: link({ session, view: name }), "aria-current": view === name },
      label, badge && h("i", { class: "number" }, badge));
  return h("div", { id: "places" },
    place("inbox", "Approvals", approvals ? `${approvals}${inbox.hasMore ? "+" : ""}` : ""),
    place("usage", "Usage"));
}

/** @param {Account} account @param {Route} route @param {Row} row @param {number} at */
function item(account, route, row, at) {
  const { key } = row;
  const described = account.list.described.get(key);
  const isCurrent = key === account.chat?.key && !["inbox", "usage"].includes(route.view);
  const href = link({ session: key });
  const tag = (/** @type {string} */ name, kind = "") => h("em", { class: `tag ${kind}`, key: name }, name);
  const dot = (/** @type {string} */ name) => h("i", { class: name, key: name, role: "img", "aria-label": name, title: name });
  const onclick = () => {
    if (location.hash === href) followAddress(true); // The browser tells of no change.
  };
  // The list is one stop for the Tab key, and the arrows do the rest.
  return h("li", { key },
    h("a", { href, title: key, "aria-current": isCurrent, tabindex: at ? -1 : 0, onclick },
      h("span", { class: "line" },
        h("b", { dir: "auto" }, titleOf({ ...described, ...row })),
        row.pinned && icon("pin"),
        h("time", {}, age(row.updatedAt))),
      h("span", { class: "line" },
        h("small", { class: "grow", dir: "auto" }, described?.lastMessagePreview),
        row.archived && tag("archived"),
        row.paused && tag("paused", "warn"),
        (row.parked || account.inbox.open.some(({ sessionKey }) => sessionKey === key)) && tag("waiting", "warn"),
        ["failed", "timeout"].includes(row.status ?? "") && tag("failed", "bad"),
        row.hasActiveRun && !row.parked && dot("running"),
        account.isOperator && isUnread(row) && dot("unread"))));
}

/** @param {Hits} found @param {string} search */
function hits({ results, indexing }, search) {
  return [
    h("h2", {}, "In messages"),
    indexing && h("p", { id: "indexing", class: "none", role: "status" },
      `Indexed ${count(indexing.done)} of ${count(indexing.total)} sessions so far`,
      h("progress", { value: indexing.done, max: indexing.total })),
    h("ul", { id: "hits" }, results.map(({ sessionKey, sessionInfo, messageId, text, timestamp }) =>
      h("li", { key: sessionKey },
        h("a", { href: link({ session: sessionKey, message: messageId }), title: sessionKey },
          h("span", { class: "line" }, h("b", { dir: "auto" }, titleOf(sessionInfo)), h("time", {}, age(timestamp))),
          h("small", { dir: "auto" }, passage(text, search)))))),
    !results.length && !indexing && h("p", { class: "none" }, "No message matches."),
  ];
}

/** The part of `text` around the first word of the search, with every such word marked.
 * @param {string} text @param {string} search */
function passage(text, search) {
  const words = search.match(/[\p{L}\p{N}]+/gu) ?? [];
  const pattern = new RegExp(`(${words.join("|") || "$^"})`, "iu");
  const start = Math.max(text.search(pattern) - 30, 0);
  const part = `${start ? "…" : ""}${text.slice(start, start + 160)}`;
  return part.split(pattern).map((piece, at) => (at % 2 ? h("mark", {}, piece) : piece));
}

/** @param {Account} account */
function pager(account) {
  const { page, offset } = account.list;
  if (!page || !(offset || page.hasMore)) return undefined;
  const turn = (/** @type {number} */ step) => () => changeList(account, { offset: Math.max(offset + step, 0) });
  return h("div", { class: "pager", key: "pager" },
    h("span", { class: "grow" }, `${count(offset + 1)}–${count(offset + page.sessions.length)} of ${count(page.totalCount)}`),
    iconButton("left", "Previous page", { class: "repeats", disabled: !offset, onclick: turn(-PAGE) }),
    iconButton("right", "Next page", { class: "repeats", disabled: !page.hasMore, onclick: turn(PAGE) }));
}

/** @param {Account} account @param {Route} route */
function pulse(account, { session }) {
  const { activity, gateway } = account;
  const load = activity && dotted(`${count(activity.busy)} busy`, `${count(activity.queued)} queued`, activity.parked && `${count(activity.parked)} parked`);
  const providers = Map.groupBy(activity?.models ?? [], ({ model }) => model.split("/")[0]);
  return h("a", { id: "pulse", href: link({ session, view: "inspector" }), onclick: () => showTab(account, "activity") },
    gateway.isUp && [...providers].map(([name, models]) => health(name, models)),
    h("small", {}, gateway.isUp ? load : "Not connected"));
}

/** @param {string} provider @param {ModelStatus[]} models */
function health(provider, models) {
  const out = models.find(({ isOut }) => isOut);
  const cause = out?.reason ?? models.find(({ lastError }) => lastError)?.lastError;
  const state = out ? "out" : cause ? "failing" : "up";
  return h("span", { class: `line health ${state}`, key: provider, title: cause },
    h("i"), h("b", {}, provider), h("small", { class: "grow" }, cause ? `${state}: ${cause}` : state));
}

/** @param {KeyboardEvent} event */
function moveFocus(event) {
  const stops = /** @type {HTMLElement[]} */ ([...document.querySelectorAll("#search, #found a")]);
  const at = stops.findIndex((stop) => stop === event.target);
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (at < 0 || !step) return;
  event.preventDefault();
  stops[at + step]?.focus();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme || preferred) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme === preferred ? "" : dataset.theme);
}
