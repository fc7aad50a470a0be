"""Sharing a backlog among the readers of several nodes, so that each item goes to one node.

- A node takes an item by writing its id in the row's `taken_by`, just before it hands the item out.
  Any reader on that node may then have it, as on a state directory.
- A node takes an item only if it has every earlier unconfirmed item of the same chat, and no other
  node has a later one. So a chat's items stay in order. One statement checks that and takes.
- An item is freed when its node's lease has ended, or when the readers that had it are all closed
  or dropped. A freed item comes again, even to a reader that had it before.
- Taking is not synced. If a crash of the server undoes it, the item is only handed out again.
"""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.lease import Lease
from turnkeeper.storage.sql.backlogs import Backlog
from turnkeeper.storage.sql.connection import Sql

T = TypeVar("T")

SWEEP_SECONDS = 0.5
DROPPED_SECONDS = 5
"""A program may still be at work on the last item of a reader that it no longer refers to."""

_HOLDER_IS_ALIVE = "EXISTS (SELECT FROM nodes WHERE nodes.id = taken_by AND expires_at > now())"


class Holding:
    """The items that one reader has. It outlives the reader, until they are freed."""

    def __init__(self, table: str) -> None:
        self.table = table
        self.handed_out: set[int] = set()
        self.taking: set[int] = set()
        """The items that are being taken, or that an error or a cancellation has left in doubt."""
        self.free_at = math.inf
        """When its items are to be freed. That is never, while the reader is there."""

    @property
    def numbers(self) -> set[int]:
        return self.handed_out | self.taking


class Handouts:
    """This node's readers. It frees the items of those that have gone."""

    def __init__(self, database: Database, lease: Lease) -> None:
        self.database, self.lease = database, lease
        self._readers: dict[Holding, weakref.ref[object]] = {}
        self._admitted, self._freeing = trio.Event(), trio.Lock()

    async def admit(self, reader: object, holding: Holding) -> None:
        """Call it before each take, so that no sweep frees the item that is being taken."""
        self._readers[holding] = weakref.ref(reader)
        self._admitted.set()
        if self._freeing.locked():
            async with self._freeing:
                pass

    async def keep_swept(self) -> None:
        while True:
            if not self._readers:
                self._admitted = trio.Event()
                await self._admitted.wait()
            await trio.sleep(SWEEP_SECONDS)
            now = trio.current_time()
            for holding, reader in list(self._readers.items()):
                if reader() is None:
                    holding.free_at = min(holding.free_at, now + DROPPED_SECONDS)
                if holding.free_at <= now:
                    with suppress(TurnkeeperError):  # The next sweep tries again.
                        await self._forget(holding)

    async def _forget(self, gone: Holding) -> None:
        async with self._freeing:
            others = (h for h in self._readers if h is not gone and h.table == gone.table)
            numbers = sorted(gone.numbers.difference(*(other.numbers for other in others)))
            which = "taken_by = ? AND number = ANY(?::bigint[])"
            free = partial(_free, gone.table, which, (self.database.node_id, numbers))
            if not numbers or await self.database.transact(free):
                del self._readers[gone]


class NodeReader(Generic[T]):
    """See `BacklogReader`. It may be made in any thread."""

    is_shared = True

    def __init__(self, handouts: Handouts, backlog: Backlog[T]) -> None:
        self._handouts, self._backlog, self._holding = handouts, backlog, Holding(backlog.table)
        self._database = handouts.database
        self._candidates, self._one_at_a_time = deque[int](), trio.Lock()

    async def take(self) -> T | None:
        async with self._one_at_a_time:
            if (item := await self._take_a_candidate()) is None:
                await self._find_candidates()
                item = await self._take_a_candidate()
        return item

    def close(self) -> None:
        self._holding.free_at = -math.inf

    async def _find_candidates(self) -> None:
        backlog, holding, node = self._backlog, self._holding, self._database.node_id
        values, may_inherit = backlog.values(), self._handouts.lease.may_inherit
        on_offer = await self._database.run(partial(_on_offer, backlog, node, values, may_inherit))
        if any(holder not in (None, node) for holder in on_offer.values()):
            # All at once, so that a node that comes back to life does not have a part of a chat.
            of_the_dead = f"{backlog.condition} AND taken_by <> ? AND NOT {_HOLDER_IS_ALIVE}"
            free = partial(_free, backlog.table, of_the_dead, (*values, node))
            await self._database.transact(free)
        holding.handed_out = {n for n in holding.handed_out if on_offer.get(n) == node}
        self._candidates += (number for number in on_offer if number not in holding.handed_out)

    async def _take_a_candidate(self) -> T | None:
        backlog, holding = self._backlog, self._holding
        while self._candidates:
            number = self._candidates.popleft()
            holding.taking.add(number)
            take = partial(_take, backlog, self._database.node_id, number, backlog.values())
            try:
                await self._handouts.admit(self, holding)
                row = await self._database.transact(take, sync=False)
            except BaseException:
                self._candidates.appendleft(number)  # It may be taken, so no later one goes first.
                raise
            if self._handouts.lease.is_resigned:  # Another node may have the item by now.
                raise UnavailableError("The runtime has stopped.")
            holding.taking.discard(number)
            if row and number not in holding.handed_out:
                holding.handed_out.add(number)
                return backlog.item_of(*row)
        return None


def _on_offer(
    backlog: Backlog[Any], node: str, values: Sequence[object], may_inherit: bool, sql: Sql
) -> dict[int, str | None]:
    """This node's items, and those whose chat no other living node has: the holder by number.

    The chats are not compared in SQL. After a burst the planner takes the table for empty, and
    would join it to itself in quadratic time.
    """
    statement = f"""SELECT number, {backlog.ordered_by}, taken_by,
    CASE WHEN taken_by <> ? THEN ? OR {_HOLDER_IS_ALIVE} END
    FROM {backlog.table} WHERE {backlog.condition} ORDER BY number"""
    rows = sql.execute(statement, (node, not may_inherit, *values)).fetchall()
    busy = {chat for _, chat, _, is_elsewhere in rows if is_elsewhere}
    return {n: holder for n, chat, holder, _ in rows if holder == node or chat not in busy}


def _free(table: str, which: str, values: Sequence[object], sql: Sql) -> bool:
    """Free the items that meet the condition `which`. Returns `False` if some are left.

    It passes over locked rows, so it cannot deadlock with a commit that changes several of them.
    """
    select = f"SELECT number FROM {table} WHERE {which}"
    numbers = [n for (n,) in sql.execute(f"{select} FOR UPDATE SKIP LOCKED", values).fetchall()]
    sql.execute(f"UPDATE {table} SET taken_by = NULL WHERE number = ANY(?::bigint[])", (numbers,))
    return not sql.execute(select, values).fetchall()


def _take(backlog: Backlog[Any], node: str, number: int, values: Sequence[object], sql: Sql) -> Any:
    """The item's row, or `None` if it is confirmed or not for this node.

    Of two nodes that race for an item, the second waits for the row's lock and then finds it taken.
    """
    table, condition, chat = backlog.table, backlog.condition, backlog.ordered_by
    statement = f"""UPDATE {table} AS item SET taken_by = ?
    WHERE number = ? AND {condition} AND coalesce(taken_by, ?) = ? AND NOT EXISTS (
        SELECT FROM {table} WHERE {chat} = item.{chat} AND {condition}
        AND (taken_by <> ? OR (taken_by IS NULL AND number < item.number))
    ) RETURNING {backlog.columns}"""
    rows = sql.execute(statement, (node, number, *values, node, node, *values, node)).fetchall()
    return rows[0] if rows else None
