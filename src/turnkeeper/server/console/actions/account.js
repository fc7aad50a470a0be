// Signing in and out, and following the address bar.

import { Gateway } from "../gateway.js";
import { Account, changed, keep, page, readKept, readRoute } from "../state.js";
import { link } from "../words.js";
import { closeChat, loadChat, openChat, receive, refreshPending } from "./chat.js";
import { newId } from "./effort.js";
import { refreshInbox } from "./inbox.js";
import { refreshActivity, refreshInspector } from "./inspector.js";
import { refreshHits, refreshList } from "./list.js";
import { flushOutbox } from "./sending.js";
import { refreshUsage } from "./usage.js";

/** @import { Refresh } from "./effort.js" */

/** @param {string} secret */
export function signIn(secret) {
  leave();
  const gateway = new Gateway(secret, {
    up(hello) {
      Object.assign(account, { hello, hasLostConnection: false });
      if (account.chat) loadChat(account.chat);
      followAddress(false);
      flushOutbox(account);
    },
    down() {
      account.hasLostConnection = true;
      changed();
    },
    refused(why) {
      signOut(why);
    },
    event(event) {
      if (account.chat) receive(account.chat, event);
    },
  });
  const account = new Account(secret, gateway);
  Object.assign(page, { account, refusal: "" });
  keep();
  followAddress(false);
}

/** @param {string} why The gateway's reason, if it ended the sign-in. */
export function signOut(why = "") {
  // A link that came with a wrong token may still be followed. One person's last chat may not.
  if (page.account?.hello) history.replaceState(null, "", location.pathname);
  leave();
  page.refusal = why;
  keep();
  changed();
}

function leave() {
  if (page.account?.chat) closeChat(page.account.chat);
  page.account?.question?.answer(false);
  page.account?.gateway.close();
  page.account = undefined;
}

/** At the page's start: sign in with the link's token, or else with the one that this tab kept. */
export function resume() {
  const secret = takeToken() ?? readKept()?.secret;
  if (secret) signIn(secret);
  changed();
}

/** Take a token out of the address bar, and out of the tab's history. */
function takeToken() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const token = fields.get("token");
  if (token === null) return undefined;
  fields.delete("token");
  history.replaceState(null, "", fields.size ? `#${fields}` : location.pathname);
  return token.trim();
}

/** Show what the address bar names, connected or not.
 * @param {boolean} wasChosen Whether a person went there, as opposed to a reload. */
export function followAddress(wasChosen) {
  const token = takeToken();
  if (token) return signIn(token);
  const { account } = page;
  page.route = readRoute();
  changed();
  if (!account) return;
  const name = page.route.session || account.chat?.name || firstSession(account);
  if (name && !page.route.session && account.hello?.auth.sessions) {
    // An end user's first chat has a new key, which a reload must find again with its draft.
    history.replaceState(null, "", link({ session: name, view: page.route.view }));
    page.route = readRoute();
  }
  if (name) openChat(account, name, wasChosen && page.route.view === "chat");
  if (account.gateway.isUp) refreshAll(account, (refresh, owner) => refresh(owner));
}

/** @param {Account} account */
function firstSession(account) {
  if (!account.hello) return undefined;
  return account.isOperator ? account.hello.snapshot.sessionDefaults.mainSessionKey : newKey(account.hello);
}

/** @param {Hello} hello */
function newKey({ auth, snapshot }) {
  const pattern = auth.sessions ?? `agent:${snapshot.sessionDefaults.defaultAgentId}:dashboard:*`;
  return pattern.replaceAll("*", newId());
}

/** The session is made by its first message, so a chat that nobody writes in leaves nothing.
 * @param {Account} account */
export function startChat({ hello }) {
  if (hello) location.hash = link({ session: newKey(hello) });
}

/** Refresh what no event tells of. A hidden tab needs only the list, for the count in its title. */
export function poll() {
  const { account } = page;
  if (!account?.gateway.isUp) return;
  if (document.hidden) refreshList.ifRested(account);
  else refreshAll(account, (refresh, owner) => refresh.ifRested(owner));
  changed();
}

/** @param {Account} account @param {<T>(refresh: Refresh<T>, owner: T) => void} run */
function refreshAll(account, run) {
  const { chat, tab } = account;
  run(refreshList, account);
  run(refreshHits, account);
  if (chat) run(refreshPending, chat);
  if (!account.isOperator) return;
  run(refreshActivity, account);
  run(refreshInbox, account);
  if (page.route.view === "usage") run(refreshUsage, account);
  if (chat && tab === "request") run(refreshInspector, chat);
}
