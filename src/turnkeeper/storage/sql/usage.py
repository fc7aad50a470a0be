"""The usage ledger, in SQL: one line for each day, account, model and runtime.

- `Ledger.charge` only adds to memory. The backend writes what is unsaved in its next commit of any
  session, so a turn's calls are durable with its outcome and cost no sync of their own. If no such
  commit comes within `SAVE_SECONDS`, the ledger asks for one.
- A runtime adds only to its own lines, so nodes never wait for each other. It numbers its batches,
  and a line keeps its writer and the number of the last batch that it took, through an erasure too.
  So a batch whose commit may or may not have happened is offered again, and counts once.
- A row's `estimatedCostUsd` is its session's total here, as of the transaction that patches it.
- Costs are whole nanodollars, so their sums are exact.
"""

import hashlib
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import partial
from operator import add
from typing import NamedTuple, NoReturn

import trio

from turnkeeper.clock import Clock
from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.usage import ERASED, Account, Spend, UsageQuery, UsageReport, day_of
from turnkeeper.storage.sql.connection import Sql, Transact, for_each_row, storable
from turnkeeper.tasks import Sleeper
from turnkeeper.transcript.messages import Usage

logger = logging.getLogger(__name__)

SAVE_SECONDS = 1

_NANODOLLARS = 1_000_000_000
_ID_BYTES = 6
"""Of each half of a line's id, which is in hex: its writer, and then a hash."""
_MAX_NAME_CHARS = 200
"""A sender's id is anyone's text, and PostgreSQL refuses an index entry of over 2,700 bytes."""
_AMOUNTS = ("calls", "input", "output", "cache_read", "cache_write", "estimated", "cost")
_MAX_AMOUNT = 10**14
"""Of one call. A count that no model could reach must not overflow a sum, and so fail commits."""
_COLUMNS = {"session": "session_key", "agent": "agent_id"}
_SUMS = ", ".join(f"CAST(sum({name}) AS BIGINT)" for name in _AMOUNTS)
_ADD = f"""INSERT INTO usage VALUES {{}}
ON CONFLICT (session_key, id) DO UPDATE
SET batch = excluded.batch, {", ".join(f"{n} = usage.{n} + excluded.{n}" for n in _AMOUNTS)}
WHERE usage.batch < excluded.batch"""

_Amounts = Sequence[int]


class _Line(NamedTuple):
    session_key: str
    day: str
    agent_id: str
    sender: str
    purpose: str
    model: str


class Batch(NamedTuple):
    """Charges that are written together. They never change once it is numbered."""

    writer: str
    number: int
    lines: dict[_Line, _Amounts]
    in_doubt: bool = False
    """Whether an earlier commit may have written it."""


class Ledger:
    """`Storage.usage`.

    Args:
        clock: Dates the charges.
        transact: Runs the quick look-ups, and changes.
        read: Runs the reports that may be long, without holding up commits.
        commit: Makes a commit that holds nothing but `unsaved`.
    """

    def __init__(
        self,
        clock: Clock,
        transact: Transact,
        read: Transact,
        commit: Callable[[], Awaitable[object]],
    ) -> None:
        self._clock, self._transact, self._read, self._commit = clock, transact, read, commit
        self._open = Batch(os.urandom(_ID_BYTES).hex(), 1, {})
        self._numbered: list[Batch] = []
        self._charged = Sleeper()

    def charge(self, account: Account, model: str, usage: Usage, *, estimated: bool) -> None:
        """Add one model call, whose `usage` has its cost."""
        key, agent_id, sender, purpose = account
        day = day_of(self._clock.now_ms()).isoformat()
        line = _Line(key, day, agent_id, _name(sender), purpose, _name(model))
        tokens = (usage.input, usage.output, usage.cache_read, usage.cache_write)
        amounts = (1, *tokens, sum(tokens) * estimated, usage.cost.total * _NANODOLLARS)
        _add_to(
            self._open.lines, line, [round(min(n, _MAX_AMOUNT)) if n > 0 else 0 for n in amounts]
        )
        self._charged.wake()

    def unsaved(self) -> Sequence[Batch]:
        """For the backend to `write` in its next commit, and then to report as `saved`."""
        batches = list(self._numbered)
        if (newest := self._open).lines:
            batches.append(newest)
            self._numbered.append(newest._replace(in_doubt=True))
            self._open = Batch(newest.writer, newest.number + 1, {})
        return batches

    def saved(self, batches: Sequence[Batch]) -> None:
        """These batches, which `unsaved` gave, are durable."""
        del self._numbered[: len(batches)]

    async def save(self) -> None:
        """Make every charge so far durable."""
        if self._open.lines or self._numbered:
            await self._commit()

    async def keep_saved(self) -> NoReturn:
        """Save the charges that no session's commit has taken along, until cancelled."""
        try:
            while True:
                if not (self._open.lines or self._numbered):
                    await self._charged.sleep()
                newest = self._open.number
                await trio.sleep(SAVE_SECONDS)
                if self._numbered or self._open.number == newest:
                    with suppress(TurnkeeperError):  # They stay unsaved, for the next round.
                        await self.save()
        finally:
            with trio.CancelScope(shield=True):
                try:
                    await self.save()
                except TurnkeeperError as error:
                    logger.error("The last model calls are missing from the ledger. %s", error)

    async def report(self, query: UsageQuery) -> UsageReport:
        """Sum the calls that match, this runtime's unsaved ones included."""
        names = {
            _COLUMNS.get(field, field): storable(name) if field == "session" else _name(name)
            for field in ("session", "sender", "agent", "model")
            if (name := getattr(query, field)) is not None
        }
        unsaved = (line for batch in (*self._numbered, self._open) for line in batch.lines)
        if any(all(getattr(line, c) == name for c, name in names.items()) for line in unsaved):
            await self.save()
        conditions = {f"{column} = ?": name for column, name in names.items()}
        if query.days:
            first = day_of(self._clock.now_ms()).toordinal() - query.days + 1
            conditions["day >= ?"] = date.fromordinal(max(first, 1)).isoformat()
        for condition, day in (("day >= ?", query.since), ("day <= ?", query.until)):
            if day:
                conditions[condition] = day.isoformat()
        run = self._transact if query.session or query.sender else self._read
        return await run(partial(_report, query, conditions))

    async def forget_sender(self, name: str) -> None:
        """Take a sender's name off their amounts, in every session and in none."""
        await self.save()
        await self._transact(lambda sql: _rename(sql, "sender", _name(name), sender=ERASED))


def write(batches: Iterable[Batch], sql: Sql) -> None:
    """Add these batches to the ledger. Repeating that does no harm."""
    for batch in batches:
        if not (batch.in_doubt and _was_written(batch, sql)):
            writer, number, lines, _ = batch
            rows = [(*line, _id_of(writer, line), number, *sums) for line, sums in lines.items()]
            for_each_row(sql, _ADD, rows)


def _was_written(batch: Batch, sql: Sql) -> bool:
    """Any one of its lines tells, but another node's erasure may have renamed that since."""
    statement = f"""SELECT 1 FROM usage WHERE session_key IN (?, ?)
    AND substr(id, 1, {2 * _ID_BYTES}) = ? AND batch >= ? LIMIT 1"""
    values = (next(iter(batch.lines)).session_key, ERASED, batch.writer, batch.number)
    return bool(sql.execute(statement, values).fetchall())


def costs(sql: Sql, keys: Iterable[str]) -> dict[str, float]:
    """The total cost in dollars of each of these sessions that has made a model call."""
    statement = """SELECT session_key, CAST(sum(cost) AS BIGINT) FROM usage
    WHERE session_key IN ({}) GROUP BY session_key"""
    found = for_each_row(sql, statement, [(key,) for key in keys])
    return {key: cost / _NANODOLLARS for key, cost in found}


def anonymise(sql: Sql, key: str) -> None:
    """Keep a session's amounts, without its key or its senders' names."""
    _rename(sql, "session_key", key, session_key=ERASED, sender=ERASED)


def _rename(sql: Sql, column: str, name: str, **names: str) -> None:
    """The hash in each id is replaced too, as a name could be guessed from it."""
    columns = ", ".join((*_Line._fields, "id", "batch", *_AMOUNTS))
    statement = f"DELETE FROM usage WHERE {column} = ? RETURNING {columns}"
    rows, width = [], len(_Line._fields)
    for row in sql.execute(statement, (name,)).fetchall():
        line, (old_id, *numbers) = _Line(*row[:width]), row[width:]
        new_id = old_id[: 2 * _ID_BYTES] + os.urandom(_ID_BYTES).hex()
        rows.append((*line._replace(**names), new_id, *numbers))
    for_each_row(sql, _ADD, rows)


def _id_of(writer: str, line: _Line) -> str:
    return writer + hashlib.blake2b(repr(line).encode(), digest_size=_ID_BYTES).hexdigest()


def _add_to(lines: dict[_Line, _Amounts], line: _Line, amounts: _Amounts) -> None:
    lines[line] = tuple(map(add, lines[line], amounts)) if line in lines else amounts


def _name(text: str) -> str:
    return storable(text[:_MAX_NAME_CHARS])


def _report(query: UsageQuery, conditions: dict[str, str], sql: Sql) -> UsageReport:
    source = f"FROM usage WHERE {' AND '.join(conditions) or 'true'}"
    values = list(conditions.values())
    if query.by is None:
        sums = sql.execute(f"SELECT {_SUMS} {source}", values).fetchone()
        return UsageReport(_spend("", [each or 0 for each in sums]))
    column = _COLUMNS.get(query.by, query.by)
    order = (
        "day DESC" if query.by == "day" else f"sum(cost) DESC, sum(input + output) DESC, {column}"
    )
    # One statement gives the groups and their total, so the two agree beside a running gateway.
    totals = ", ".join(f"CAST(sum(sum({name})) OVER () AS BIGINT)" for name in _AMOUNTS)
    limit = f"LIMIT {min(query.limit + 1, _MAX_AMOUNT)}" if query.limit else ""
    statement = f"SELECT {column}, {_SUMS}, {totals} {source} GROUP BY {column} ORDER BY {order}"
    rows, width = sql.execute(f"{statement} {limit}", values).fetchall(), len(_AMOUNTS)
    groups = [_spend(row[0], row[1:-width]) for row in rows[: query.limit]]
    total = _spend("", rows[0][-width:]) if rows else Spend()
    return UsageReport(total, groups, len(rows) > len(groups))


def _spend(name: str, amounts: _Amounts) -> Spend:
    calls, uncached, output, read, written, estimated, cost = amounts
    tokens = uncached + output + read + written
    return Spend(
        name, calls, uncached, output, read, written, tokens, estimated, cost / _NANODOLLARS
    )
