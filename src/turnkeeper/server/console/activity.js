// What the whole runtime is doing: busy actors, their queues and their locks.

import { call } from "./gateway.js";
import { $, coalesced, count, duration, h, linkTo, redraw, titleOf } from "./page.js";

export const refreshActivity = coalesced(async () => {
  const isShown = !$("activity").hidden;
  const now = await call("runtime.activity", { limit: isShown ? 50 : 0 });
  $("pulse-text").textContent = `${count(now.busy)} busy · ${count(now.queued)} queued`;
  if (!isShown) return;
  const tiles = [
    ["Busy actors", count(now.busy), `of ${count(now.actors)} awake`],
    ["Queue depth", count(now.queued), "messages waiting"],
    ["Turns", count(now.turns), `of ${count(now.turnSlots)} at once`],
    ["Locks held", count(now.locksHeld), `${count(now.lockWaiters)} waiting for one`],
    ["Loop lag", `${now.loopLagMs} ms`, "latest sample"],
    ["Connections", count(now.connections), "with this one"],
  ];
  const more = now.busy - now.busiest.length;
  redraw($("activity"),
    h("dl", { class: "tiles" }, tiles.map(([name, value, aside]) =>
      h("div", {}, h("dt", {}, name), h("dd", {}, h("b", {}, value), h("small", {}, aside))))),
    h("h2", {}, "Busy sessions"),
    now.busiest.map(actor),
    !now.busy && h("p", { class: "none" }, "All sessions are idle."),
    more && h("p", { class: "none" }, `And ${count(more)} more.`));
}, 50);

function actor({ key, doing, queued, runningMs, lockPid, lockMs }) {
  const isBlocked = doing === "waiting for lock";
  const holder = lockPid ? `process ${lockPid}` : "another writer";
  const facts = [
    runningMs !== undefined && duration(runningMs),
    queued && `${count(queued)} queued`,
    lockMs !== undefined && `lock held by ${holder}`,
  ];
  return h("a", { class: "actor", href: linkTo(key), "data-id": key, title: key },
    h("span", { class: "line" },
      h("b", { class: "grow" }, titleOf({ key })),
      h("small", { class: isBlocked && "bad" }, doing)),
    h("small", {}, facts.filter(Boolean).join(" · ")));
}
