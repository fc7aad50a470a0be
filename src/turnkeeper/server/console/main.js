// Joins the browser's events to actions, and the state's changes to the document.

import { followAddress, poll, resume } from "./actions/account.js";
import { markSeen } from "./actions/session.js";
import { stop } from "./actions/sending.js";
import { draw } from "./dom.js";
import { changes, page } from "./state.js";
import { app, documentTitle } from "./views/app.js";
import { keepingPlace } from "./views/scrolling.js";
import { link } from "./words.js";

// The list is polled, since a subscription to every session would carry all of a busy gateway.
const POLL_MS = 1500;

changes.addEventListener("change", () => {
  keepingPlace(page.account?.chat, () => draw(document.body, app(page)));
  document.title = documentTitle(page);
  if (page.account?.chat) markSeen(page.account.chat);
});

addEventListener("hashchange", () => followAddress(true));
document.addEventListener("visibilitychange", poll);
setInterval(poll, POLL_MS);

// The second click of a double click would land on whatever the first has put under the pointer.
addEventListener("click", (event) => {
  const target = event.target instanceof Element ? event.target : undefined;
  if (event.detail < 2 || !target?.closest("button:not(.repeats)")) return;
  event.stopPropagation();
  event.preventDefault();
}, true);

addEventListener("keydown", (event) => {
  const { account, route } = page;
  if (!account || account.question || event.isComposing || !(event.target instanceof Element)) return;
  if (event.key === "Escape" && event.target.closest("#chat") && account.chat?.isRunning) stop(account.chat);
  if (event.key === "/" && !event.target.matches("input, textarea")) {
    event.preventDefault();
    const search = document.getElementById("search");
    if (search?.checkVisibility()) search.focus();
    else location.hash = link({ session: route.session, view: "list" });
  }
});

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
resume();
