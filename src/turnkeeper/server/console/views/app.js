// The whole page: the sign-in form, or the panes with whatever floats above them.

import { signIn } from "../actions/account.js";
import { h } from "../dom.js";
import { isUnread, titleOf } from "../words.js";
import { chatPane } from "./chat.js";
import { button } from "./controls.js";
import { inboxPane } from "./inbox.js";
import { inspectorPane } from "./inspector.js";
import { sidebar } from "./sidebar.js";
import { usagePane } from "./usage.js";

/** @import { Account, page } from "../state.js" */

/** @param {typeof page} state */
export function app({ account, route, refusal }) {
  if (!account) return [signInForm(refusal)];
  const { chat, question, toast } = account;
  const wholePane = account.isOperator && { inbox: inboxPane, usage: usagePane }[route.view];
  const isInspected = account.isOperator && chat && !wholePane;
  const view = isInspected || wholePane || route.view === "list" ? route.view : "chat";
  return [
    h("div", { id: "app", key: account.secret, "data-view": view, class: isInspected && "inspected" },
      sidebar(account, route),
      wholePane ? wholePane(account, route) : chat && chatPane(chat),
      isInspected && inspectorPane(chat),
      h("div", { id: "floating" },
        account.hasLostConnection && h("p", { id: "offline", role: "status" }, "Connection lost. Reconnecting…"),
        toast && h("p", { id: "toast", role: "alert" }, toast)),
      question && dialog(question)),
  ];
}

/** @param {typeof page} state */
export function documentTitle({ account }) {
  const unread = account?.isOperator && account.list.page?.sessions.filter(isUnread).length;
  return `${unread ? `(${unread}) ` : ""}${account?.chat ? `${titleOf(account.chat.row)} · ` : ""}Turnkeeper`;
}

/** @param {string} refusal */
function signInForm(refusal) {
  const onsubmit = (/** @type {SubmitEvent & {target: HTMLFormElement}} */ event) => {
    event.preventDefault();
    signIn(String(new FormData(event.target).get("secret")).trim());
  };
  return h("form", { id: "login", class: "sheet", onsubmit },
    h("img", { src: "console/icon.svg", alt: "", width: 32, height: 32 }),
    h("h2", {}, "Sign in to Turnkeeper"),
    h("p", {}, "Enter your token or the gateway's password. ", h("code", {}, "turnkeeper console"), " prints a link that signs you in."),
    h("input", {
      id: "secret", name: "secret", type: "password", required: true, autocomplete: "off",
      "aria-label": "Token or password", onmount: (/** @type {HTMLElement} */ field) => field.focus(),
    }),
    refusal && h("p", { id: "refusal", class: "bad", role: "alert" }, refusal),
    h("div", { class: "actions" }, h("button", { class: "primary" }, "Sign in")));
}

/** @param {NonNullable<Account["question"]>} question */
function dialog(question) {
  const { title, text, value, isLong, option, yes, answer } = question;
  const onsubmit = (/** @type {SubmitEvent & {target: HTMLFormElement}} */ event) => {
    event.preventDefault();
    const entries = new FormData(event.target);
    Object.assign(question, { value: String(entries.get("value") ?? ""), isChecked: entries.has("option") });
    answer(true);
  };
  const onmount = (/** @type {HTMLDialogElement} */ element) => {
    const field = /** @type {HTMLInputElement | null} */ (element.querySelector("#ask-value"));
    if (field) field.value = value ?? "";
    element.showModal();
  };
  return h("dialog", { id: "ask", key: title, "aria-label": title, onmount, onclose: () => answer(false) },
    h("form", { class: "sheet", onsubmit },
      h("h2", {}, title),
      text && h("p", {}, text),
      value !== undefined && h(isLong ? "textarea" : "input", { id: "ask-value", name: "value", rows: isLong && 6, "aria-label": title }),
      option && h("label", { class: "line" }, h("input", { type: "checkbox", name: "option" }), option),
      h("div", { class: "actions" },
        h("button", { id: "ask-yes", class: "primary" }, yes),
        button("Cancel", () => answer(false)))));
}
