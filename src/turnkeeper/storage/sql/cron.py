"""Cron jobs and their run log, in SQL.

A job is only written over the revision that was read, so any number of schedulers can share these.
"""

from collections.abc import Sequence
from typing import NamedTuple

from turnkeeper.storage.sql.connection import Sql


class JobColumns(NamedTuple):
    due_at: int | None
    firing_at: int | None
    updated_at: int
    record: bytes


class RunColumns(NamedTuple):
    job_id: str
    run_id: str
    session_key: str
    ended_at: int
    status: str
    delivery_status: str
    words: str
    """What a search of the log looks in, case-folded."""
    entry: bytes


def add(sql: Sql, job_id: str, columns: JobColumns) -> bool:
    statement = "INSERT INTO cron_jobs VALUES (?, 0, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
    return sql.execute(statement, (job_id, *columns)).rowcount > 0


def find(sql: Sql, job_id: str) -> tuple[int, bytes] | None:
    """The revision and the record."""
    found = sql.execute("SELECT revision, record FROM cron_jobs WHERE id = ?", (job_id,)).fetchone()
    return (found[0], found[1]) if found else None


def records(sql: Sql) -> list[bytes]:
    return [record for (record,) in sql.execute("SELECT record FROM cron_jobs").fetchall()]


def swap(sql: Sql, job_id: str, revision: int, columns: JobColumns | None) -> bool:
    """Replace the job, or with no `columns` remove it, unless someone else has changed it."""
    change = (
        """UPDATE cron_jobs
        SET revision = revision + 1, due_at = ?, firing_at = ?, updated_at = ?, record = ?"""
        if columns
        else "DELETE FROM cron_jobs"
    )
    values = (*(columns or ()), job_id, revision)
    return sql.execute(f"{change} WHERE id = ? AND revision = ?", values).rowcount > 0


def needing_attention(sql: Sql, due_by: int, updated_after: int) -> list[str]:
    found = sql.execute(
        """SELECT id FROM cron_jobs WHERE firing_at >= 0
        UNION ALL SELECT id FROM cron_jobs WHERE due_at <= ?
        UNION ALL SELECT id FROM cron_jobs WHERE updated_at > ?""",
        (due_by, updated_after),
    )
    return [job_id for (job_id,) in found.fetchall()]


def next_due(sql: Sql, after: int) -> int | None:
    found = sql.execute("SELECT min(due_at) FROM cron_jobs WHERE due_at > ?", (after,)).fetchone()
    return None if found[0] is None else int(found[0])


def count(sql: Sql) -> int:
    return int(sql.execute("SELECT count(*) FROM cron_jobs").fetchone()[0])


def log(sql: Sql, run: RunColumns, keep_lines: int) -> None:
    sql.execute(
        f"""INSERT INTO cron_runs ({", ".join(run._fields)}) VALUES ({_marks(run)})
        ON CONFLICT DO NOTHING""",
        run,
    )
    sql.execute(
        """DELETE FROM cron_runs WHERE job_id = ? AND number <=
        (SELECT number FROM cron_runs WHERE job_id = ? ORDER BY number DESC LIMIT 1 OFFSET ?)""",
        (run.job_id, run.job_id, min(keep_lines, 2**62)),
    )


def is_logged(sql: Sql, run_id: str) -> bool:
    return bool(sql.execute("SELECT 1 FROM cron_runs WHERE run_id = ?", (run_id,)).fetchone())


def runs(
    sql: Sql,
    *,
    job_ids: Sequence[str],
    run_ids: Sequence[str],
    statuses: Sequence[str],
    delivery_statuses: Sequence[str],
    words: str,
    newest_first: bool,
    offset: int,
    limit: int,
) -> tuple[list[bytes], int]:
    """A page of entries, and how many there are on all pages. An empty filter admits all."""
    among = {
        "job_id": job_ids,
        "run_id": run_ids,
        "status": statuses,
        "delivery_status": delivery_statuses,
    }
    tests = [f"{column} IN ({_marks(values)})" for column, values in among.items() if values]
    matching = "FROM cron_runs WHERE " + " AND ".join([*tests, "words LIKE ? ESCAPE '!'"])
    literal = words.replace("!", "!!").replace("%", "!%").replace("_", "!_")
    values = [*(value for values in among.values() for value in values), f"%{literal}%"]
    order = "DESC" if newest_first else "ASC"
    page = sql.execute(
        f"SELECT entry {matching} ORDER BY number {order} LIMIT ? OFFSET ?",
        (*values, limit, offset),
    ).fetchall()
    (total,) = sql.execute(f"SELECT count(*) {matching}", values).fetchone()
    return [entry for (entry,) in page], total


def forget_removed_jobs(sql: Sql, ended_before: int) -> None:
    sql.execute(
        "DELETE FROM cron_runs WHERE job_id NOT IN (SELECT id FROM cron_jobs) AND ended_at < ?",
        (ended_before,),
    )


def _marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
