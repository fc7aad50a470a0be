// The list of sessions. It holds one page, however many sessions there are.

import { changed } from "../state.js";
import { refresher } from "./effort.js";

/** @import { Account, SessionList } from "../state.js" */

export const PAGE = 50;

/** @param {Account} account @param {Partial<SessionList>} fields */
export function changeList(account, fields) {
  Object.assign(account.list, { offset: 0 }, fields);
  changed();
  refreshList(account);
}

export const refreshList = refresher(async (/** @type {Account} */ account) => {
  const { gateway, list } = account;
  const { filter, offset, search } = list;
  const state = ["all", "archived"].includes(filter) ? undefined : filter;
  const params = { limit: PAGE, offset, search, state, archived: filter === "archived" };
  const found = await gateway.call("sessions.list", params);
  if (search.trim() && filter === "all" && !found.hasMore) {
    const archived = await gateway.call("sessions.list", { ...params, offset: 0, archived: true });
    found.sessions.push(...archived.sessions);
    found.totalCount += archived.sessions.length;
  }
  if (filter !== list.filter || offset !== list.offset || search !== list.search) return;
  if (offset && !found.sessions.length) return changeList(account, { offset: 0 });
  list.page = found;
  changed();
  await describe(account, found.sessions);
});

/** A row's first and last words come from its transcript, so only changed rows are asked for.
 * @param {Account} account @param {Row[]} rows */
async function describe({ gateway, list }, rows) {
  const described = await Promise.all(rows.map(async (row) => {
    const known = list.described.get(row.key);
    if (known && known.updatedAt === row.updatedAt && known.hasActiveRun === row.hasActiveRun) return known;
    const params = { key: row.key, includeDerivedTitles: true, includeLastMessage: true };
    // One transcript that cannot be read must not hide the others.
    return (await gateway.call("sessions.describe", params).catch(() => undefined))?.session ?? row;
  }));
  list.described = new Map(described.map((row) => [row.key, row]));
}
