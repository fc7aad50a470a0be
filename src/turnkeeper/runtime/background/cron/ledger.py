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
from turnkeeper.storage.sql.deliveries import Delivery


class Firing(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A claimed run, with all that any scheduler needs to finish it after a crash."""

    run_id: str
    at_ms: int
    job: Job
    """The job as it was when the run was claimed."""
    session_key: str
    route: Inbound | None = None
    to_operator: bool = False
    """Whether `route` leads to the operator's own chat."""
    preferences: Row | None = None
    """What an isolated run keeps of the last one's row, which is deleted before the run starts."""
    on_schedule: bool = True
    """`False` for a run that was forced."""
    submitted: bool = False
    """The session has accepted the run.

    Its idempotency key is forgotten after a day. This keeps a later start from sending it again.
    """


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A job, and what the scheduler remembers of it."""

    job: Job
    firing: Firing | None = None
    preferences: Row | None = None
    """Those of an isolated session that retention has removed, for the next run."""
    succeeded_at_ms: int | None = None
    told_at_ms: int | None = None
    """When the job's chat was last told of a failure."""


class Change(NamedTuple):
    record: Record | None
    """`None` removes the job."""
    event: CronEvent | None = None
    notice: Delivery | None = None
    """Word of a failure, for the job's chat."""


_RECORD = msgspec.json.Decoder(Record)
_ENTRY = msgspec.json.Decoder(CronEvent)


class Ledger:
    """Reads and writes jobs. `on_change` is called with each change, once it is durable."""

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

        The same transaction logs a `finished` event and queues the notice. Returns `None` if
        nothing was stored.
        """
        while (found := await self._find(job_id)) and (change := decide(found[1])):
            columns = _job_columns(change.record) if change.record else None
            event = change.event
            run = _run_columns(event) if event and event.action == "finished" else None
            swap = self._tables.swap
            if await swap(job_id, found[0], columns, run, self._keep_lines, change.notice):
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
