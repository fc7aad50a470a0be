"""Cron jobs and their run log, in SQL.

A job is only written over the revision that was read, so any number of schedulers can share these.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from turnkeeper.storage.sql import deliveries
from turnkeeper.storage.sql.connection import Sql, Transact, query, storable, write
from turnkeeper.storage.steady_clock import SteadyClock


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


class CronTables:
    """`Storage.cron`. A job's record and a run's entry are bytes that only the scheduler reads."""

    def __init__(self, transact: Transact, clock: SteadyClock) -> None:
        self._transact, self._clock = transact, clock

    async def add(self, job_id: str, columns: JobColumns) -> bool:
        """Returns `False`, and changes nothing, if there is a job with this id."""
        statement = "INSERT INTO cron_jobs VALUES (?, 0, ?, ?, ?, ?) ON CONFLICT DO NOTHING"
        return await write(self._transact, statement, job_id, *columns) > 0

    async def find(self, job_id: str) -> tuple[int, bytes] | None:
        """The job's revision and its record."""
        statement = "SELECT revision, record FROM cron_jobs WHERE id = ?"
        found = await query(self._transact, statement, storable(job_id))
        return found[0] if found else None

    async def records(self) -> list[bytes]:
        """Every job's record."""
        return [each for (each,) in await query(self._transact, "SELECT record FROM cron_jobs")]

    async def swap(
        self,
        job_id: str,
        revision: int,
        columns: JobColumns | None,
        run: RunColumns | None,
        keep_lines: int,
        notice: deliveries.Delivery | None = None,
    ) -> bool:
        """Replace the job, or with no `columns` remove it. Log `run` and queue `notice` with that.

        Returns `False`, and changes nothing, if the job is no longer at `revision`.
        """
        change = (
            """UPDATE cron_jobs
            SET revision = revision + 1, due_at = ?, firing_at = ?, updated_at = ?, record = ?"""
            if columns
            else "DELETE FROM cron_jobs"
        )

        if run:
            ended_at = max(run.ended_at, self._clock.floor_ms())
            run = run._replace(ended_at=ended_at, words=storable(run.words))

        def swap(sql: Sql) -> bool:
            values = (*(columns or ()), job_id, revision)
            swapped = sql.execute(f"{change} WHERE id = ? AND revision = ?", values).rowcount > 0
            if swapped and run:
                _log(sql, run, keep_lines)
            if swapped and notice:
                deliveries.add(sql, [notice], self._clock.floor_ms())
            return swapped

        return await self._transact(swap)

    async def needing_attention(self, due_by: int, updated_after: int) -> list[str]:
        """The ids of the jobs that are firing, are due, or were updated after the given time."""
        statement = """SELECT id FROM cron_jobs WHERE firing_at >= 0
        UNION ALL SELECT id FROM cron_jobs WHERE due_at <= ?
        UNION ALL SELECT id FROM cron_jobs WHERE updated_at > ?"""
        return [each for (each,) in await query(self._transact, statement, due_by, updated_after)]

    async def next_due(self, after: int) -> int | None:
        """The first time after `after` at which any job is due."""
        statement = "SELECT min(due_at) FROM cron_jobs WHERE due_at > ?"
        [(due_at,)] = await query(self._transact, statement, after)
        return None if due_at is None else int(due_at)

    async def count(self) -> int:
        """How many jobs there are."""
        [(count,)] = await query(self._transact, "SELECT count(*) FROM cron_jobs")
        return int(count)

    async def is_logged(self, run_id: str) -> bool:
        """Whether the run log has this run."""
        return bool(await query(self._transact, "SELECT 1 FROM cron_runs WHERE run_id = ?", run_id))

    async def runs(
        self,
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
        """A page of the log's entries, and how many match in all. An empty filter admits all."""
        among = {
            "job_id": job_ids,
            "run_id": run_ids,
            "status": statuses,
            "delivery_status": delivery_statuses,
        }
        tests = [f"{column} IN ({_marks(values)})" for column, values in among.items() if values]
        matching = "FROM cron_runs WHERE " + " AND ".join([*tests, "words LIKE ? ESCAPE '!'"])
        literal = words.replace("!", "!!").replace("%", "!%").replace("_", "!_")
        values = [*map(storable, [*chain(*among.values()), f"%{literal}%"])]
        page = f"ORDER BY number {'DESC' if newest_first else 'ASC'} LIMIT ? OFFSET ?"

        def read(sql: Sql) -> tuple[list[bytes], int]:
            found = sql.execute(f"SELECT entry {matching} {page}", (*values, limit, offset))
            entries = [entry for (entry,) in found.fetchall()]
            return entries, sql.execute(f"SELECT count(*) {matching}", values).fetchone()[0]

        return await self._transact(read)

    async def forget_removed_jobs(self, ended_before: int) -> None:
        """Delete the logged runs that ended before that time, and whose job is gone."""
        statement = """DELETE FROM cron_runs
        WHERE job_id NOT IN (SELECT id FROM cron_jobs) AND ended_at < ?"""
        await write(self._transact, statement, ended_before)


def _log(sql: Sql, run: RunColumns, keep_lines: int) -> None:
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


def _marks(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))
