// Tokens over time. Calls are evenly spaced, since conversations come in bursts.

import { pointAt } from "../actions/inspector.js";
import { h } from "../dom.js";
import { count, dotted, moment, several, short } from "../words.js";
import { nothing } from "./controls.js";

/** @import { Chat } from "../state.js" */

const [WIDTH, HEIGHT] = [340, 170];
const [LEFT, RIGHT, TOP, BOTTOM] = [34, WIDTH - 10, 24, HEIGHT - 20];
const MAX_NUMBERED = 14;

/** A compaction is two sizes in one place, so the line drops straight down. @param {TokenHistory} history */
function pointsOf({ calls, compactions }) {
  const steps = [
    ...calls.map(({ at, promptTokens, outputTokens }) => ({ at, sizes: [promptTokens + outputTokens], index: -1 })),
    ...compactions.map(({ at, tokensBefore, tokensAfter, abandoned }, index) => ({
      at, index, sizes: abandoned ? [] : [tokensBefore, tokensAfter].filter((size) => typeof size === "number"),
    })),
  ].filter(({ sizes }) => sizes.length).toSorted((a, b) => a.at - b.at);
  const gap = (RIGHT - LEFT) / Math.max(steps.length - 1, 1);
  return steps.map((step, place) => ({ ...step, x: LEFT + place * gap }));
}

/** @param {Chat} chat @param {TokenHistory} history @param {number} triggerTokens */
export function chart(chat, history, triggerTokens) {
  const points = pointsOf(history);
  if (points.length < 2) return nothing("The chart starts after two replies.");
  const peak = Math.max(...points.flatMap(({ sizes }) => sizes));
  // A conversation far below the threshold would be a flat line on the threshold's scale.
  const showsTrigger = peak > triggerTokens / 4;
  const upper = showsTrigger ? triggerTokens : peak;
  const y = (/** @type {number} */ tokens) => BOTTOM - (tokens / (Math.max(peak, upper, 1) * 1.05)) * (BOTTOM - TOP);
  const line = points.flatMap(({ x, sizes }) => sizes.map((size) => `${x},${y(size)}`)).join(" ");
  const rule = (/** @type {number} */ tokens, /** @type {string} */ kind) => h("g", { class: kind },
    h("line", { x1: LEFT, x2: RIGHT, y1: y(tokens), y2: y(tokens) }),
    h("text", { x: LEFT - 6, y: y(tokens) + 3, "text-anchor": "end" }, short(tokens)));
  const marks = points.filter(({ index }) => index >= 0);
  const undone = history.compactions.filter(({ abandoned }) => abandoned).length;
  const pointed = chat.pointed === undefined ? undefined : points[chat.pointed];
  const onpointermove = (/** @type {PointerEvent & {currentTarget: Element}} */ event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const share = (((event.clientX - box.left) / box.width) * WIDTH - LEFT) / (RIGHT - LEFT);
    pointAt(chat, Math.round(Math.min(Math.max(share, 0), 1) * (points.length - 1)));
  };
  const label = `Context size by model call, peaking at ${count(peak)} tokens`;
  return h("figure", {},
    h("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label, onpointermove, onpointerleave: () => pointAt(chat, undefined) },
      rule(0, "grid"),
      rule(Math.round(upper / 2), "grid"),
      rule(upper, showsTrigger ? "trigger" : "grid"),
      h("polygon", { class: "area", points: `${LEFT},${BOTTOM} ${line} ${RIGHT},${BOTTOM}` }),
      marks.map((mark) => marker(mark, marks.length <= MAX_NUMBERED)),
      h("polyline", { class: "trace", points: line }),
      h("text", { x: LEFT, y: HEIGHT - 4 }, moment(points[0].at)),
      h("text", { x: RIGHT, y: HEIGHT - 4, "text-anchor": "end" }, moment(points.at(-1)?.at)),
      pointed && h("circle", { class: "cursor", cx: pointed.x, cy: y(pointed.sizes[0]), r: 3.5 })),
    h("figcaption", {}, pointed
      ? `${moment(pointed.at)} · ${pointed.sizes.map(count).join(" → ")} tokens`
      : dotted(
        several(history.calls.length, "model call"),
        showsTrigger && "dashed: the threshold",
        undone && `${several(undone, "compaction")} undone by going back`)));
}

/** @param {{x: number, index: number}} point @param {boolean} isNumbered */
const marker = ({ x, index }, isNumbered) =>
  h("g", { class: "mark", onclick: () => revealSummary(index) },
    h("line", { x1: x, x2: x, y1: 12, y2: BOTTOM }),
    h("circle", { cx: x, cy: 10, r: isNumbered ? 8 : 3 }),
    isNumbered && h("text", { x, y: 13.5, "text-anchor": "middle" }, String(index + 1)));

/** @param {number} index */
function revealSummary(index) {
  const details = document.querySelector(`[data-id=compaction-${index}]`);
  details?.setAttribute("open", "");
  details?.querySelector("summary")?.focus();
}
