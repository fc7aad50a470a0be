// Where the conversation is scrolled to. A reader at its end follows it; any other keeps their place.

/** @import { Chat } from "../state.js" */

const NEAR_PIXELS = 60;

/** @type {WeakSet<Element>} The scrollers whose reader has left the end. */
const leftBehind = new WeakSet();

/** @param {Element} scroller */
const isAtEnd = (scroller) => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_PIXELS;

/** @param {Element} scroller */
function follow(scroller) {
  if (!leftBehind.has(scroller)) scroller.scrollTop = scroller.scrollHeight;
}

/** Keep to the end when no draw is the cause: a phone's keyboard opens, or a picture loads.
 * @param {HTMLElement} scroller */
export function watchScroller(scroller) {
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    if (isAtEnd(scroller)) leftBehind.delete(scroller);
    else if (scroller.scrollTop < lastTop) leftBehind.add(scroller);
    lastTop = scroller.scrollTop;
  });
  scroller.addEventListener("load", () => follow(scroller), true);
  new ResizeObserver(() => follow(scroller)).observe(scroller);
}

/** @param {Chat | undefined} chat @param {() => void} redraw */
export function keepingPlace(chat, redraw) {
  const before = document.getElementById("scroller");
  if (before && !isAtEnd(before)) leftBehind.add(before);
  const anchor = before && [...before.querySelectorAll("article")].find((each) => each.offsetTop >= before.scrollTop);
  const top = anchor?.getBoundingClientRect().top ?? 0;
  redraw();

  const scroller = document.getElementById("scroller");
  if (!scroller || !chat) return;
  if (anchor?.isConnected) scroller.scrollTop += anchor.getBoundingClientRect().top - top;
  const target = chat.scrollTo && scroller.querySelector(`[data-id="${CSS.escape(chat.scrollTo)}"]`);
  if (chat.scrollTo === "end") leftBehind.delete(scroller);
  if (target) {
    leftBehind.add(scroller);
    target.scrollIntoView({ block: "center" });
  }
  if (target || chat.scrollTo === "end") chat.scrollTo = undefined;
  chat.isFollowed = !leftBehind.has(scroller);
  follow(scroller);
}
