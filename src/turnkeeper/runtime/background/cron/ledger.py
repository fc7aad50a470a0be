"""Jobs and their run log as they are stored."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.runtime.background.cron.jobs import Job
from turnkeeper.runtime.background.cron.reports import CronEvent, RunPage, RunQuery, paging
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.interface import Storage
from turnkeeper.storage.sql import cron


class Firing(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A run that has been claimed. All is fixed here, so any scheduler can carry it out again."""

    run_id: str
    at_ms: int
    job: Job
    """As it was then."""
    session_key: str
    route: Inbound | None = None
    preferences: Row | None = None
    """For an isolated run, whose old row may be gone before its new one is there."""
    on_schedule: bool = True
    submitted: bool = False
    """The session took it. Idempotency keys last a day, and a runtime can be down for longer."""


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    job: Job
    firing: Firing | None = None
    preferences: Row | None = None
    """Those of an isolated session that retention has removed, for the next run."""


class Change(NamedTuple):
    record: Record | None
    """`None` removes the job."""
    event: CronEvent | None = None


_RECORD = msgspec.json.Decoder(Record)
_ENTRY = msgspec.json.Decoder(CronEvent)


class Ledger:
    def __init__(self, storage: Storage, keep_lines: int, on_change: Callable[[Change], None]):
        self._tables, self._keep_lines, self._on_change = storage.cron, keep_lines, on_change

    async def add(self, change: Change) -> bool:
        assert change.record is not None
        job_id, columns = change.record.job.id, _job_columns(change.record)
        if added := await self._tables.add(job_id, columns):
            self._on_change(change)
        return added

    async def find(self, job_id: str) -> Record | None:
        found = await self._find(job_id)
        return found[1] if found else None

    async def jobs(self) -> list[Job]:
        return [_RECORD.decode(record).job for record in await self._tables.records()]

    async def change(self, job_id: str, decide: Callable[[Record], Change | None]) -> Change | None:
        """Store what `decide` makes of the job, asking again if someone else wrote first.

        A `finished` event is logged in the same transaction. `None` if nothing was stored.
        """
        while (found := await self._find(job_id)) and (change := decide(found[1])):
            columns = _job_columns(change.record) if change.record else None
            event = change.event
            run = _run_columns(event) if event and event.action == "finished" else None
            if await self._tables.swap(job_id, found[0], columns, run, self._keep_lines):
                self._on_change(change)
                return change
        return None

    async def runs(self, query: RunQuery) -> RunPage:
        job_id = None if query.scope == "all" else query.id or query.job_id
        status = None if query.status == "all" else query.status
        entries, total = await self._tables.runs(
            job_ids=_given(job_id),
            run_ids=_given(query.run_id),
            statuses=[*query.statuses] or _given(status),
            delivery_statuses=[*query.delivery_statuses] or _given(query.delivery_status),
            words=query.query.casefold(),
            newest_first=query.sort_dir == "desc",
            offset=query.offset,
            limit=query.limit,
        )
        return RunPage(*paging(total, query.offset, query.limit), [*map(_ENTRY.decode, entries)])

    async def _find(self, job_id: str) -> tuple[int, Record] | None:
        found = await self._tables.find(job_id)
        return (found[0], _RECORD.decode(found[1])) if found else None


def _job_columns(record: Record) -> cron.JobColumns:
    job, firing = record.job, record.firing
    firing_at = firing.at_ms if firing else None
    return cron.JobColumns(
        job.next_run_at_ms, firing_at, job.updated_at_ms, jsontext.encode(record)
    )


def _run_columns(event: CronEvent) -> cron.RunColumns:
    words = "\n".join(filter(None, (event.job_name, event.summary, event.error)))
    return cron.RunColumns(
        event.job_id,
        event.run_id or "",
        event.session_key or "",
        event.ts,
        event.status or "",
        event.delivery_status or "",
        words.casefold(),
        jsontext.encode(replace(event, job=None)),
    )


def _given(value: str | None) -> list[str]:
    return [value] if value else []
