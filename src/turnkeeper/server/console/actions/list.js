// The list of sessions. It holds one page, however many sessions there are.

import { changed } from "../state.js";
import { refresher } from "./effort.js";

/** @import { Account, SessionList } from "../state.js" */

export const PAGE = 50;
const MIN_QUERY_CHARS = 2;
/** An end user may have 64 requests in flight. */
const DESCRIBED_AT_ONCE = 25;

/** @param {Account} account @param {Partial<SessionList>} fields */
export function changeList(account, fields) {
  Object.assign(account.list, { offset: 0 }, fields);
  changed();
  refreshList(account);
  refreshHits(account);
}

export const refreshHits = refresher(async (/** @type {Account} */ { gateway, list }) => {
  const query = list.search;
  if (query.trim().length < MIN_QUERY_CHARS) return void (list.hits = undefined);
  const hits = await gateway.call("sessions.search", { query, limit: PAGE });
  if (query === list.search) list.hits = hits;
});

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
  const { described } = list;
  for (const key of described.keys()) if (!rows.some((row) => row.key === key)) described.delete(key);
  const stale = rows.filter(({ key, updatedAt, hasActiveRun }) => {
    const known = described.get(key);
    return !known || known.updatedAt !== updatedAt || known.hasActiveRun !== hasActiveRun;
  });
  while (stale.length) {
    // One transcript that cannot be read must not hide the others.
    await Promise.allSettled(stale.splice(0, DESCRIBED_AT_ONCE).map(async ({ key }) => {
      const { session } = await gateway.call("sessions.describe", { key, includeDerivedTitles: true, includeLastMessage: true });
      if (session) described.set(key, session);
    }));
    changed();
  }
}
