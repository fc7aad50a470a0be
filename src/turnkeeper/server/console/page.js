// Building elements and wording values. Strings become text nodes, never markup.

export const $ = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace the content. Whatever has the same `data-id` as before stays open or focused. */
export function redraw(parent, ...children) {
  const same = (old) => parent.querySelector(`[data-id="${CSS.escape(old.dataset.id)}"]`);
  const opened = [...parent.querySelectorAll("details[open]")];
  const focused = parent.querySelector(":focus")?.closest("[data-id]");
  parent.replaceChildren(...children.flat().filter(Boolean));
  for (const old of opened) same(old)?.setAttribute("open", "");
  const twin = focused && same(focused);
  (twin?.querySelector("summary") ?? twin)?.focus({ preventScroll: true });
}

export const folded = (id, label, aside, ...body) =>
  h("details", { "data-id": id },
    h("summary", {}, h("span", { class: "grow" }, label), h("small", {}, aside)), ...body);

export const count = (number) => number.toLocaleString("en");
export const short = new Intl.NumberFormat("en", { notation: "compact" }).format;

const TIME = new Intl.DateTimeFormat([], { timeStyle: "short" });
const DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });
const isToday = (ms) => new Date(ms).toDateString() === new Date().toDateString();

export function moment(ms) {
  if (!new Date(ms).getTime()) return "";
  return isToday(ms) ? TIME.format(ms) : `${DAY.format(ms)}, ${TIME.format(ms)}`;
}

export function duration(ms) {
  const units = [["d", 86_400_000], ["h", 3_600_000], ["min", 60_000]];
  const [unit, size] = units.find(([, each]) => ms >= each) ?? ["s", 1000];
  return `${Math.floor(Math.max(ms, 0) / size)} ${unit}`;
}

export const linkTo = (key) => `#${new URLSearchParams({ session: key })}`;

/** The session's name; or its key, less the agent, and with a generated id cut short. */
export const titleOf = (row) =>
  row.label || row.displayName || row.subject ||
  row.key.replace(/^agent:main:|^agent:/, "").replace(/dashboard:(\w{8})[\w-]*$/, "Chat $1");

let toastTimer;

export function toast(text) {
  Object.assign($("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("toast").hidden = true), 6000);
}

/** Resolves to the text entered, which is "" if no `value` was given; or to null on cancel. */
export function ask({ title, text = "", yes, value }) {
  const dialog = $("ask");
  $("ask-title").textContent = title;
  $("ask-text").textContent = text;
  $("ask-yes").textContent = yes;
  Object.assign($("ask-value"), { value: value ?? "", hidden: value === undefined });
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? $("ask-value").value : null);
  });
}

/** Run `job` now; calls that come while it runs share one more run, after a pause. */
export function coalesced(job, pauseMs) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted) {
        wanted = false;
        await job();
        if (wanted) await new Promise((resolve) => setTimeout(resolve, pauseMs));
      }
    } finally {
      running = false;
    }
  };
}
