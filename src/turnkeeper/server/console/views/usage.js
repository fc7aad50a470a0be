// Tokens and cost: the totals, a chart by day, and a table that sorts.

import { changeUsage, lastDays, sortUsage } from "../actions/usage.js";
import { h } from "../dom.js";
import { count, dollars, link, short, titleOf } from "../words.js";
import { button, choices, iconButton, nothing, tiles } from "./controls.js";

/** @import { Account, Route, Usage } from "../state.js" */

/** @type {[number, string][]} */
const PERIODS = [[1, "Today"], [7, "7 days"], [30, "30 days"], [90, "90 days"]];
/** @type {[string, string][]} */
const GROUPINGS = [["day", "Day"], ["model", "Model"], ["sender", "Sender"], ["session", "Session"]];
/** @type {[Exclude<keyof Spend, "name">, string][]} */
const FIGURES = [["calls", "Calls"], ["input", "Input"], ["cacheRead", "Cached"], ["output", "Output"], ["tokens", "Tokens"], ["costUsd", "Cost"]];

/** @param {Account} account @param {Route} route */
export function usagePane(account, { session }) {
  const { usage } = account;
  const { report } = usage;
  return h("main", { id: "usage" },
    h("header", {}, iconButton("left", "Sessions", { class: "to-list", href: link({ session, view: "list" }) }), h("h1", {}, "Usage")),
    h("div", { class: "sheets" },
      choices("Period", PERIODS, usage.days, (days) => changeUsage(account, { days })),
      report && tiles([
        ["Cost", dollars(report.total.costUsd), "estimated"],
        ["Tokens", short(report.total.tokens), `${short(report.total.cacheRead)} from a cache`],
        ["Model calls", count(report.total.calls), "with summaries"],
      ]),
      report && usage.days > 1 && dailyChart(usage, report.total.costUsd > 0),
      choices("Group by", GROUPINGS, usage.by, (by) => changeUsage(account, { by })),
      report && (report.groups.length ? table(account, report) : nothing("No model was called in this period.")),
      report?.hasMore && nothing(`These are the ${count(report.groups.length)} that cost most.`)));
}

/** A model with no price costs nothing, so then the chart is of tokens. @param {Usage} usage @param {boolean} isPriced */
function dailyChart({ days, daily }, isPriced) {
  const spends = new Map(daily.map((spend) => [spend.name, isPriced ? spend.costUsd : spend.tokens]));
  const word = isPriced ? dollars : count;
  const [dates, peak] = [lastDays(days), Math.max(0, ...spends.values())];
  const label = `${isPriced ? "Cost" : "Tokens"} by day (UTC), at most ${word(peak)}`;
  return h("figure", { id: "daily" },
    h("figcaption", {}, label),
    h("div", { class: "columns", role: "img", "aria-label": label }, dates.map((date) =>
      h("span", { title: `${date}: ${word(spends.get(date) ?? 0)}` },
        h("i", { style: { height: `${(100 * (spends.get(date) ?? 0)) / (peak || 1)}%` } })))),
    h("small", { class: "line" }, h("span", { class: "grow" }, dates[0]), dates.at(-1)));
}

/** @param {Account} account @param {UsageReport} report */
function table({ usage, list }, { groups }) {
  const { by, sortBy, isAscending } = usage;
  const nameOf = (/** @type {Spend} */ { name }) =>
    (by === "session" && name.startsWith("agent:") ? titleOf(list.described.get(name) ?? { key: name }) : name) || "(none)";
  const sorted = groups.toSorted((a, b) =>
    (isAscending ? 1 : -1) * (sortBy === "name" ? nameOf(a).localeCompare(nameOf(b)) : a[sortBy] - b[sortBy]));
  const head = (/** @type {keyof Spend} */ column, /** @type {string | undefined} */ label) =>
    h("th", { class: column, "aria-sort": column === sortBy && (isAscending ? "ascending" : "descending") },
      button(label ?? "", () => sortUsage(usage, column), { class: "repeats" }));
  return h("table", {},
    h("thead", {}, h("tr", {}, head("name", new Map(GROUPINGS).get(by)), FIGURES.map(([column, label]) => head(column, label)))),
    h("tbody", {}, sorted.map((spend) => h("tr", { key: spend.name },
      h("td", { class: "name" }, by === "session" && spend.name.startsWith("agent:")
        ? h("a", { href: link({ session: spend.name }), title: spend.name }, nameOf(spend))
        : nameOf(spend)),
      FIGURES.map(([column]) => h("td", { class: column }, (column === "costUsd" ? dollars : count)(spend[column])))))));
}
