// Tokens and cost, from the gateway's ledger. Its days are UTC.

import { changed } from "../state.js";
import { refresher } from "./effort.js";

/** @import { Account, Usage } from "../state.js" */

const MAX_GROUPS = 200;

/** The last `days` dates as `YYYY-MM-DD`, oldest first. @param {number} days */
export const lastDays = (days) =>
  Array.from({ length: days }, (_, at) => new Date(Date.now() - (days - 1 - at) * 86_400_000).toISOString().slice(0, 10));

export const refreshUsage = refresher(async (/** @type {Account} */ { gateway, usage }) => {
  const { by, days } = usage;
  const params = { since: lastDays(days)[0], limit: MAX_GROUPS };
  const daily = await gateway.call("sessions.usage", { ...params, by: "day" });
  const report = by === "day" ? daily : await gateway.call("sessions.usage", { ...params, by });
  if (by === usage.by && days === usage.days) Object.assign(usage, { report, daily: daily.groups });
});

/** @param {Account} account @param {{by?: string, days?: number}} fields */
export function changeUsage(account, fields) {
  const order = fields.by && { sortBy: fields.by === "day" ? "name" : "costUsd", isAscending: false };
  Object.assign(account.usage, fields, order, { report: undefined });
  changed();
  refreshUsage(account);
}

/** The same column again turns the order round. @param {Usage} usage @param {keyof Spend} column */
export function sortUsage(usage, column) {
  usage.isAscending = usage.sortBy === column ? !usage.isAscending : column === "name";
  usage.sortBy = column;
  changed();
}
