// Signing in, the address bar, panes, tabs and keys.

import { refreshActivity } from "./activity.js";
import { openChat, stop } from "./chat.js";
import { inspect, refreshContext } from "./context.js";
import { Offline, Refusal, call, connect, isUp, on } from "./gateway.js";
import { $, linkTo, toast } from "./page.js";
import { markCurrent, refreshSessions } from "./sessions.js";

// Polled, since a subscription to every session would carry every message of a busy gateway.
const POLL_MS = 2000;

const tabs = [...document.querySelectorAll("[role=tab]")];
const fragment = () => new URLSearchParams(location.hash.slice(1));
const showPane = (name) => (document.body.dataset.pane = name);
let mainKey;

function signIn(secret) {
  sessionStorage.setItem("secret", secret);
  $("login").close();
  connect(secret);
}

function askForSecret(why = "") {
  sessionStorage.removeItem("secret");
  $("refusal").textContent = why;
  $("secret").value = "";
  $("offline").hidden = true;
  if (!$("login").open) $("login").showModal();
}

/** Take a token out of the address bar, and out of the tab's history. */
function takeToken() {
  const [token, key] = [fragment().get("token"), fragment().get("session")];
  if (token !== null) history.replaceState(null, "", key ? linkTo(key) : location.pathname);
  return token;
}

async function showSession() {
  const asked = fragment().get("session") || mainKey;
  const key = await openChat(asked);
  if (!key) return;
  markCurrent(key);
  inspect(key);
}

function showTab(chosen) {
  for (const tab of tabs) {
    tab.ariaSelected = tab === chosen;
    tab.tabIndex = tab === chosen ? 0 : -1;
    $(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
  if (isUp()) [refreshContext, refreshActivity].forEach((refresh) => refresh());
}

function poll() {
  if (!isUp() || document.hidden) return;
  refreshActivity();
  if (!$("search").value.trim()) refreshSessions(); // A search reads every row.
}

on("up", (hello) => {
  mainKey = hello.snapshot.sessionDefaults.mainSessionKey;
  $("offline").hidden = true;
  document.body.classList.add("up");
  refreshSessions();
  showSession();
  refreshActivity();
});
on("down", () => {
  $("offline").hidden = false;
  $("pulse-text").textContent = "Not connected";
  document.body.classList.remove("up");
});
on("refused", askForSecret);

addEventListener("hashchange", () => {
  const token = takeToken();
  showPane("chat");
  if (token) signIn(token);
  else if (isUp()) showSession();
});

// Every refusal is shown here. A lost connection has its own banner.
addEventListener("unhandledrejection", (event) => {
  if (event.reason instanceof Offline || event.reason instanceof Refusal) event.preventDefault();
  if (!(event.reason instanceof Offline)) toast(event.reason.message);
});

addEventListener("keydown", (event) => {
  if (document.querySelector("dialog[open]") || event.isComposing) return;
  if (event.key === "Escape" && $("chat").contains(event.target)) stop();
  if (event.key === "/" && !event.target.matches("input, textarea")) {
    event.preventDefault();
    showPane("list");
    $("search").focus();
  }
});

for (const [at, tab] of tabs.entries()) {
  tab.onclick = () => showTab(tab);
  tab.onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return;
    const other = tabs.at((at + step) % tabs.length);
    showTab(other);
    other.focus();
  };
}
for (const button of document.querySelectorAll("[data-to]")) {
  button.onclick = () => showPane(button.dataset.to);
}
$("sessions").onclick = ({ target }) => {
  if (!target.closest("a")) return;
  showPane("chat");
  if (matchMedia("(pointer: fine)").matches) $("draft").focus();
};
$("pulse").onclick = () => {
  showPane("inspector");
  showTab(tabs.at(-1));
};
$("new").onclick = async () => {
  location.hash = linkTo((await call("sessions.create")).key);
  showPane("chat");
  $("draft").focus();
  refreshSessions();
};
$("theme").onclick = () => {
  const root = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme || preferred) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme === preferred ? "" : root.dataset.theme);
};
$("login").onsubmit = () => signIn($("secret").value);
$("login").oncancel = (event) => event.preventDefault();

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
document.addEventListener("visibilitychange", poll);
setInterval(poll, POLL_MS);
showTab(tabs[0]);
const secret = takeToken() || sessionStorage.getItem("secret");
if (secret) signIn(secret);
else askForSecret();
