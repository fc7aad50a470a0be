// Tokens over time. Calls are evenly spaced, since conversations come in bursts.

import { count, h, moment, short, svg } from "./page.js";

const [WIDTH, HEIGHT] = [340, 170];
const [LEFT, RIGHT, TOP, BOTTOM] = [34, WIDTH - 10, 24, HEIGHT - 20];
const MAX_NUMBERED = 14;

/** A compaction is two points in one place, so the line drops straight down. */
function pointsOf({ calls, compactions }) {
  const steps = [
    ...calls.map(({ at, promptTokens, outputTokens }) => ({ at, sizes: [promptTokens + outputTokens] })),
    ...compactions.map(({ at, tokensBefore, tokensAfter }, index) => ({
      at, sizes: [tokensBefore, tokensAfter].filter((size) => size != null), index,
    })),
  ].filter(({ sizes }) => sizes.length).sort((a, b) => a.at - b.at);
  const gap = (RIGHT - LEFT) / Math.max(steps.length - 1, 1);
  return steps.map((step, place) => ({ ...step, x: LEFT + place * gap }));
}

export function chart(history, triggerTokens, onCompaction) {
  const points = pointsOf(history);
  if (points.length < 2) return h("p", { class: "none" }, "The chart starts after two replies.");
  const peak = Math.max(...points.flatMap(({ sizes }) => sizes));
  // A conversation far below the threshold would be a flat line on the threshold's scale.
  const showsTrigger = peak > triggerTokens / 4;
  const ceiling = Math.max(peak, showsTrigger ? triggerTokens : 1) * 1.05;
  const y = (tokens) => BOTTOM - (tokens / ceiling) * (BOTTOM - TOP);
  const line = points.flatMap(({ x, sizes }) => sizes.map((size) => `${x},${y(size)}`)).join(" ");
  const rule = (tokens, kind) => svg("g", { class: kind },
    svg("line", { x1: LEFT, x2: RIGHT, y1: y(tokens), y2: y(tokens) }),
    svg("text", { x: LEFT - 6, y: y(tokens) + 3, "text-anchor": "end" }, short(tokens)));
  const upper = showsTrigger ? triggerTokens : peak;
  const marks = points.filter(({ index }) => index !== undefined);
  const caption = h("figcaption");
  const cursor = svg("circle", { class: "cursor", r: 0 });

  const rest = () => {
    cursor.setAttribute("r", 0);
    const threshold = showsTrigger ? "; the dashed line is the threshold" : "";
    caption.textContent = `${count(history.calls.length)} model calls${threshold}`;
  };
  const point = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const across = ((event.clientX - box.left) / box.width) * WIDTH;
    const distance = ({ x }) => Math.abs(x - across);
    const { x, at, sizes } = points.reduce((a, b) => (distance(a) <= distance(b) ? a : b));
    for (const [name, value] of [["cx", x], ["cy", y(sizes[0])], ["r", 3.5]]) {
      cursor.setAttribute(name, value);
    }
    caption.textContent = `${moment(at)} · ${sizes.map(count).join(" → ")} tokens`;
  };
  rest();

  const label = `Context size by model call, peaking at ${count(peak)} tokens`;
  return h("figure", {},
    svg("svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label, onpointermove: point, onpointerleave: rest },
      rule(0, "grid"),
      rule(Math.round(upper / 2), "grid"),
      rule(upper, showsTrigger ? "trigger" : "grid"),
      svg("polygon", { class: "area", points: `${LEFT},${BOTTOM} ${line} ${RIGHT},${BOTTOM}` }),
      marks.map((mark) => marker(mark, marks.length <= MAX_NUMBERED, onCompaction)),
      svg("polyline", { class: "trace", points: line }),
      svg("text", { x: LEFT, y: HEIGHT - 4 }, moment(points[0].at)),
      svg("text", { x: RIGHT, y: HEIGHT - 4, "text-anchor": "end" }, moment(points.at(-1).at)),
      cursor),
    caption);
}

function marker({ x, index }, numbered, onCompaction) {
  return svg("g", { class: "mark", onclick: () => onCompaction(index) },
    svg("line", { x1: x, x2: x, y1: 12, y2: BOTTOM }),
    svg("circle", { cx: x, cy: 10, r: numbered ? 8 : 3 }),
    numbered && svg("text", { x, y: 13.5, "text-anchor": "middle" }, String(index + 1)));
}
