"""Runs, in SQL: the inbox while they are unfinished, and the idempotency keys for a day after."""

from collections.abc import Sequence

import msgspec

from turnkeeper import jsontext
from turnkeeper.runs.record import IDEMPOTENCY_MS, RunRecord
from turnkeeper.storage.sql import deliveries, waits
from turnkeeper.storage.sql.connection import Sql, for_each_row, storable

_INSERT = "INSERT INTO runs (run_id, session_key, expires_at, record) VALUES {} "
_RUN = msgspec.json.Decoder(RunRecord)


def add(sql: Sql, runs: Sequence[RunRecord], now_ms: int) -> dict[str, RunRecord]:
    """Add at most one run a session. Returns, by session, the earlier runs that have their ids."""
    statement = _INSERT + "ON CONFLICT DO NOTHING RETURNING session_key"
    added = {key for (key,) in for_each_row(sql, statement, list(map(_columns, runs)))}
    waits.on_accepted(sql, [run for run in runs if run.session_key in added])
    earlier = {}
    for run in (run for run in runs if run.session_key not in added):
        if known := find(sql, run.session_key, run.run_id, now_ms):
            earlier[run.session_key] = known
        else:  # It had expired.
            statement = "DELETE FROM runs WHERE run_id = ? AND session_key = ?"
            sql.execute(statement, (run.run_id, run.session_key))
            add(sql, [run], now_ms)
    return earlier


def save(sql: Sql, runs: Sequence[RunRecord], floor_ms: int) -> None:
    """Store runs, with the deliveries that their outcomes call for.

    A key or a delivery is kept from its run's end, or from `floor_ms` if that is later.
    """
    update = "SET expires_at = excluded.expires_at, record = excluded.record"
    statement = f"{_INSERT} ON CONFLICT (run_id, session_key) DO UPDATE {update}"
    for_each_row(sql, statement, [_columns(run, floor_ms) for run in runs])
    deliveries.add(sql, list(filter(None, map(deliveries.delivery_of, runs))), floor_ms)
    waits.on_saved(sql, runs, floor_ms)


def find(sql: Sql, key: str | None, run_id: str, now_ms: int) -> RunRecord | None:
    """The session's run of this id, unless it has expired. With no key, any session's latest."""
    if run_id != storable(run_id):
        return None  # No run has such an id, and the database could not be asked for it.
    found = sql.execute(
        """SELECT record FROM runs WHERE run_id = ? AND session_key = coalesce(?, session_key)
        AND (expires_at IS NULL OR expires_at >= ?) ORDER BY number DESC LIMIT 1""",
        (run_id, key, now_ms),
    ).fetchone()
    return _RUN.decode(found[0]) if found else None


def count_unfinished(sql: Sql, key: str) -> int:
    statement = "SELECT count(*) FROM runs WHERE expires_at IS NULL AND session_key = ?"
    return int(sql.execute(statement, (key,)).fetchone()[0])


def unfinished(sql: Sql, keys: Sequence[str] | None = None) -> list[RunRecord]:
    """The unfinished runs of these sessions, or of all. Each session's are in order of arrival."""
    select, order = (
        "SELECT record FROM runs WHERE expires_at IS NULL",
        "ORDER BY session_key, number",
    )
    if keys is None:
        rows = sql.execute(f"{select} {order}").fetchall()
    else:
        statement = f"{select} AND session_key IN ({{}}) {order}"
        rows = for_each_row(sql, statement, [(key,) for key in keys])
    return [_RUN.decode(record) for (record,) in rows]


def last_sure_time(sql: Sql, doubted_ms: int) -> int | None:
    """When the last run ended, not counting those within `doubted_ms` of the newest.

    Those may all have been dated by one wrong clock. They count only if there is no other run.
    """
    newest = sql.execute(
        "SELECT expires_at FROM runs WHERE expires_at IS NOT NULL ORDER BY number DESC LIMIT 1"
    ).fetchone()
    if not newest:
        return None
    statement = "SELECT max(expires_at) FROM runs WHERE expires_at <= ?"
    (earlier,) = sql.execute(statement, (newest[0] - doubted_ms,)).fetchone()
    return int(earlier or newest[0]) - IDEMPOTENCY_MS


def forget_expired(sql: Sql, now_ms: int) -> None:
    """Delete old keys, deliveries and waits. It takes a bounded number, so call it often."""
    expired = "SELECT number FROM runs WHERE expires_at < ? LIMIT 5000"
    sql.execute(f"DELETE FROM runs WHERE number IN ({expired})", (now_ms,))
    deliveries.forget_expired(sql, now_ms)
    waits.forget_expired(sql, now_ms)


def _columns(run: RunRecord, floor_ms: int = 0) -> tuple[str, str, int | None, bytes]:
    expires_at = None
    if run.outcome and not run.request:
        expires_at = max(run.outcome.ended_at, floor_ms) + IDEMPOTENCY_MS
    return run.run_id, run.session_key, expires_at, jsontext.encode(run)
