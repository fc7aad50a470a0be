"""Waits, in SQL.

A row's `stage` only moves forward, and each move is one conditional statement, so runtimes that
race cannot both make it:

    open ──────────────▶ decided ──▶ started ──▶ done
      ╰──▶ expired ─────╯   ╰──────▶ untold ────╯

`decided` is committed with the follow-up run, and `done` with that run's outcome. In two stages
something is *owed*: an `expired` wait has no follow-up yet, and the follow-up of an `untold` one
has ended without storing the outcome. Any stage but `started` and `done` can move to `cancelled`.
`due_at` is when an open wait expires, and when a closed one is forgotten.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.runs.record import Outcome, Request, RunRecord
from turnkeeper.runs.waits import Wait
from turnkeeper.runs.work import Decision, FollowUp
from turnkeeper.storage.sql.backlogs import Backlog
from turnkeeper.storage.sql.connection import Sql, Transact, for_each_row, query, storable, write
from turnkeeper.storage.steady_clock import SteadyClock

KEPT_MS = 30 * 24 * 3600 * 1000

_SELECT = "SELECT stage, ran, opening, decision, outcome FROM waits"
_LIVE = "stage IN ('open', 'expired', 'decided', 'untold')"
_CANCEL = f"UPDATE waits SET stage = 'cancelled', due_at = ? WHERE session_key = ? AND {_LIVE}"
_RETURNING = "RETURNING stage, ran, opening, decision, outcome"


class Opening(msgspec.Struct, frozen=True):
    """What is known of a wait when it is opened. This never changes."""

    wait: Wait
    request: Request
    """That of its follow-up."""
    needs_code: bool
    """As in the record of the run that opened it."""


class StoredWait(NamedTuple):
    opening: Opening
    wait: Wait
    """As it stands now."""
    stage: str
    decision: Decision | None
    outcome: Outcome | None
    """Of its follow-up."""


_OPENING = msgspec.json.Decoder(Opening)
_DECISION, _OUTCOME = msgspec.json.Decoder(Decision), msgspec.json.Decoder(Outcome)


def on_accepted(sql: Sql, runs: Sequence[RunRecord]) -> None:
    """Record the decision of each new follow-up. Call it in the transaction that adds the runs."""
    for run in runs:
        if isinstance(work := run.work, FollowUp):
            sql.execute(
                """UPDATE waits SET stage = 'decided', decision = coalesce(decision, ?)
                WHERE id = ? AND stage IN ('open', 'expired')""",
                (jsontext.encode(work.decision), work.wait_id),
            )


def on_saved(sql: Sql, runs: Sequence[RunRecord], floor_ms: int) -> None:
    """Close the wait of each follow-up that has ended, and cancel those that an aborted run opened.

    Call it in the transaction that saves the runs.
    """
    for run in runs:
        if outcome := run.outcome:
            forget_at = max(outcome.ended_at, floor_ms) + KEPT_MS
            if outcome.status == "aborted":
                sql.execute(f"{_CANCEL} AND run_id = ?", (forget_at, run.session_key, run.run_id))
            if isinstance(run.work, FollowUp):
                sql.execute(
                    """UPDATE waits SET due_at = ?, outcome = ?,
                    stage = CASE stage WHEN 'decided' THEN 'untold' ELSE 'done' END
                    WHERE id = ? AND decision IS NOT NULL AND outcome IS NULL""",
                    (forget_at, jsontext.encode(outcome), run.work.wait_id),
                )


def forget_expired(sql: Sql, now_ms: int) -> None:
    old = "SELECT number FROM waits WHERE stage IN ('done', 'cancelled') AND due_at < ? LIMIT 5000"
    sql.execute(f"DELETE FROM waits WHERE number IN ({old})", (now_ms,))


def sessions_that_wait(sql: Sql) -> set[str]:
    found = sql.execute(f"SELECT DISTINCT session_key FROM waits WHERE {_LIVE}").fetchall()
    return {key for (key,) in found}


class WaitTable:
    """`Storage.waits`. Each change is durable when it returns."""

    def __init__(self, transact: Transact, clock: SteadyClock) -> None:
        self._transact, self._clock = transact, clock

    async def add(self, opening: Opening) -> bool:
        """Returns `False`, and adds nothing, if its run has ended. Adding it again is harmless."""
        wait = opening.wait
        user = wait.person and storable(wait.person) if wait.approver == "user" else None
        statement = """INSERT INTO waits (id, session_key, run_id, user_id, stage, due_at, opening)
        VALUES (?, ?, ?, ?, 'open', ?, ?) ON CONFLICT DO NOTHING"""
        values = (wait.id, wait.session_key, wait.run_id, user, wait.expires_at)
        # This locks the run, so an abort on another node comes wholly before, or cancels the wait.
        hold_run = """UPDATE runs SET expires_at = NULL
        WHERE session_key = ? AND run_id = ? AND expires_at IS NULL RETURNING 1"""

        def add(sql: Sql) -> bool:
            if is_going := bool(sql.execute(hold_run, (wait.session_key, wait.run_id)).fetchall()):
                sql.execute(statement, (*values, jsontext.encode(opening)))
            return is_going

        return await self._transact(add)

    async def find(self, wait_id: str) -> StoredWait | None:
        return next(iter(await self._select("id = ?", storable(wait_id))), None)

    async def open(
        self,
        key: str | None = None,
        *,
        user: str | None = None,
        unconfirmed: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> list[Wait]:
        """The open waits, oldest first. The parameters are those of `Waits.list`."""
        filters = {
            "session_key = ?": key,
            "user_id = ?": user,
            "number > coalesce((SELECT number FROM waits WHERE id = ?), 0)": after,
        }
        given = {test: storable(value) for test, value in filters.items() if value is not None}
        where = " AND ".join(["stage = 'open'", *given, *(["confirmed = 0"] * unconfirmed)])
        order = "ORDER BY number" if limit is None else f"ORDER BY number LIMIT {limit:d}"
        return [stored.wait for stored in await self._select(f"{where} {order}", *given.values())]

    async def settled(self, limit: int) -> list[Wait]:
        """The waits that are no longer open, the last to be opened first."""
        where = f"stage <> 'open' ORDER BY number DESC LIMIT {limit:d}"
        return [stored.wait for stored in await self._select(where)]

    async def cancellable(self, key: str) -> list[Wait]:
        """The session's waits that are open, or whose outcome it has yet to be told."""
        where = f"session_key = ? AND {_LIVE} ORDER BY number"
        return [stored.wait for stored in await self._select(where, key)]

    async def opened_by(self, key: str, run_id: str) -> list[Wait]:
        where = "session_key = ? AND run_id = ? ORDER BY number"
        return [stored.wait for stored in await self._select(where, key, run_id)]

    async def sessions(self) -> set[str]:
        """The keys of the sessions that have a `cancellable` wait."""
        return await self._transact(sessions_that_wait)

    async def first_expiry(self) -> int | None:
        statement = "SELECT due_at FROM waits WHERE stage = 'open' ORDER BY due_at LIMIT 1"
        return next((due_at for (due_at,) in await query(self._transact, statement)), None)

    async def expire(self, now_ms: int, limit: int) -> list[Wait]:
        """Settle up to `limit` waits whose time is up, and return them."""
        statement = f"""UPDATE waits SET stage = 'expired', decision = ? WHERE number IN (
            SELECT number FROM waits WHERE stage = 'open' AND due_at <= ? ORDER BY due_at LIMIT ?
        ) AND stage = 'open' {_RETURNING}"""
        values = (jsontext.encode(Decision("expired", now_ms)), now_ms, limit)
        return await self._transact(
            lambda sql: [_stored(*row).wait for row in sql.execute(statement, values).fetchall()]
        )

    async def owed(self, after: int, limit: int) -> dict[int, StoredWait]:
        """A page of the `expired` and `untold` waits, by number. `after` is the last one's."""
        statement = """SELECT number, stage, ran, opening, decision, outcome FROM waits
        WHERE stage IN ('expired', 'untold') AND number > ? ORDER BY number LIMIT ?"""
        rows = await query(self._transact, statement, after, limit)
        return {number: _stored(*row) for number, *row in rows}

    async def close_untold(self, wait_id: str) -> None:
        statement = "UPDATE waits SET stage = 'done' WHERE id = ? AND stage = 'untold'"
        await write(self._transact, statement, wait_id)

    def unconfirmed(self) -> Backlog[Wait]:
        """The open waits that no adapter has confirmed."""
        return Backlog(
            table="waits",
            condition="stage = 'open' AND confirmed = 0",
            values=tuple,
            columns="opening",
            item_of=lambda opening: _OPENING.decode(opening).wait,
            ordered_by="number",  # No wait has to come after another.
            read_ahead=1,  # A wait that was settled meanwhile must not be handed out.
        )

    async def confirm(self, wait_id: str) -> bool:
        statement = "UPDATE waits SET confirmed = 1 WHERE id = ? AND confirmed = 0"
        return await write(self._transact, statement, storable(wait_id)) > 0

    async def start(self, wait_id: str, *, runs_the_tool: bool) -> bool:
        """Mark the follow-up as started. Only the first call for a wait returns `True`."""
        statement = "UPDATE waits SET stage = 'started', ran = ? WHERE id = ? AND stage = 'decided'"
        return await write(self._transact, statement, int(runs_the_tool), wait_id) > 0

    async def fail(self, wait_id: str, decision: Decision) -> bool:
        """Settle an open wait with no follow-up. Returns `False` if it was not open."""
        statement = """UPDATE waits SET stage = 'done', due_at = ?, decision = ?
        WHERE id = ? AND stage = 'open'"""
        values = (self._clock.stamp_ms() + KEPT_MS, jsontext.encode(decision), wait_id)
        return await write(self._transact, statement, *values) > 0

    async def cancel(self, waits: Sequence[Wait]) -> list[Wait]:
        """Cancel those that can still be. Returns the ones that were open until now."""
        forget_at = self._clock.stamp_ms() + KEPT_MS
        statement = f"""UPDATE waits SET stage = 'cancelled', due_at = {forget_at:d}
        WHERE {_LIVE} AND id IN ({{}}) {_RETURNING}"""
        ids = [(wait.id,) for wait in waits]
        rows = await self._transact(lambda sql: for_each_row(sql, statement, ids))
        return [stored.wait for row in rows if not (stored := _stored(*row)).decision]

    async def _select(self, where: str, *values: object) -> list[StoredWait]:
        def select(sql: Sql) -> list[StoredWait]:  # Off the loop, as there may be very many.
            rows = sql.execute(f"{_SELECT} WHERE {where}", values).fetchall()
            return [_stored(*row) for row in rows]

        return await self._transact(select)


def _stored(stage: str, ran: int, opening: Any, decision: Any, outcome: Any) -> StoredWait:
    first = _OPENING.decode(opening)
    wait, made = first.wait, _DECISION.decode(decision) if decision else None
    if made:
        decided = {"decided_by": made.by, "decided_at": made.at, "reason": made.reason}
        wait = replace(wait, status=made.verdict, ran=bool(ran), **decided)
    elif stage == "cancelled":
        wait = replace(wait, status="cancelled")
    return StoredWait(first, wait, stage, made, _OUTCOME.decode(outcome) if outcome else None)
