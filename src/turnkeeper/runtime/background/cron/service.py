"""The scheduler, and the public handle on its jobs."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import trio
from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.runs.recovery import is_for_another_node
from turnkeeper.runtime.background.cron.editing import new_job, patched, run_key, validated
from turnkeeper.runtime.background.cron.firing import NO_ROUTE, claimed, due_run_id, rescheduled
from turnkeeper.runtime.background.cron.jobs import Job, JobPatch, NewJob
from turnkeeper.runtime.background.cron.ledger import Change, Ledger, Record
from turnkeeper.runtime.background.cron.reports import (
    CronEvent,
    CronStatus,
    DeliveryPreview,
    JobPage,
    JobQuery,
    Launch,
    Removal,
    RunPage,
    RunQuery,
    paging,
)
from turnkeeper.runtime.background.cron.retention import retain
from turnkeeper.runtime.background.cron.running import carry_out, plan_firing, route_of
from turnkeeper.runtime.background.cron.schedule import At
from turnkeeper.runtime.services import topics
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.tasks import open_services

logger = logging.getLogger(__name__)

POLL_SECONDS = 5
"""How soon a jump of the wall clock, or another scheduler's change, is noticed."""
SET_BACK_MS = 60_000
"""A job that was written this far in the future was scheduled by a clock that was wrong."""
FAULT_PAUSE_SECONDS = 30
STARTS_AT_ONCE = 8
"""Jobs that are due together start this many at a time, so that people's turns fit between."""
START_SECONDS = 1
"""How long the next jobs wait for one that is slow to start."""

_JOB_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,127}")


class Cron:
    """A runtime's scheduled jobs, as `runtime.cron`. Every change is durable when it returns."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._config, self._clock = self._services.config, self._services.clock
        self._storage = self._services.storage
        self._ledger = Ledger(self._storage, self._config.cron.run_log.keep_lines, self._changed)
        self._listeners: dict[object, Callable[[CronEvent], None]] = {}
        self._on_own_event: Callable[[CronEvent], None] = lambda event: None
        self._tended: set[str] = set()
        self._look_again = trio.Event()

    async def add(self, new: NewJob, job_id: str | None = None) -> Job:
        """Store a job, and return it with its id and its first due time.

        Args:
            new: The job.
            job_id: By default one is made up. With its own, a program cannot add a job twice.

        Raises:
            InvalidRequestError: The job cannot run, or `job_id` is malformed or in use.
        """
        if job_id is not None and not _JOB_ID.fullmatch(job_id):
            raise InvalidRequestError("A job's id is up to 128 of a-z, 0-9, _ and -.")
        clock = self._clock
        job = new_job(new, job_id or clock.new_id(), self._config, clock.now_ms(), clock.zone)
        if not await self._ledger.add(Change(Record(job), self._event("added", job))):
            raise InvalidRequestError(f"There is a job {job.id!r} already.")
        return job

    async def update(self, job_id: str, patch: JobPatch) -> Job:
        """Lay `patch` over the job `job_id`, and return the job. A started run is not changed.

        Raises:
            InvalidRequestError: There is no such job, or it could not run after the change.
        """

        def decide(record: Record) -> Change:
            job = patched(record.job, patch, self._config, self._clock.now_ms(), self._clock.zone)
            return Change(replace(record, job=job), self._event("updated", job))

        change = await self._ledger.change(job_id, decide)
        return _found(change and change.record).job

    async def remove(self, job_id: str) -> Removal:
        """Delete the job `job_id`, and return that it was. A started run carries on, unlogged.

        Raises:
            InvalidRequestError: There is no such job.
        """
        if not await self._ledger.change(
            job_id, lambda record: Change(None, self._event("removed", record.job))
        ):
            _found(None)
        return Removal(ok=True, removed=True)

    async def get(self, job_id: str) -> Job:
        """Return the job `job_id`. Raises `InvalidRequestError` if there is none."""
        return _found(await self._ledger.find(job_id)).job

    async def list(self, query: JobQuery | None = None) -> JobPage:
        """Return a page of the jobs that match `query`: by default the enabled, next due first."""
        query = validated(query or JobQuery(), JobQuery)
        matching = query.select(await self._ledger.jobs(), self._config.default_agent_id)
        limit = query.limit or max(len(matching), 1)
        jobs = matching[query.offset : query.offset + limit]
        previews = {job.id: await self._preview(job) for job in jobs}
        return JobPage(*paging(len(matching), query.offset, limit), jobs, previews)

    async def run(self, job_id: str, mode: Literal["force", "due"] = "force") -> Launch:
        """Start a run now. Returns its id, or why none started, and does not wait for its end.

        Args:
            job_id: The job.
            mode: `force` runs even a disabled job, and leaves its schedule alone. `due` runs the
                job only if its time has come.

        Raises:
            InvalidRequestError: There is no such job.
        """
        forced_id = f"manual:{job_id}:{self._clock.new_id()}" if mode == "force" else None
        if run_id := await self._claim(job_id, forced_id):
            return Launch(ok=True, enqueued=True, run_id=run_id)
        is_running = _found(await self._ledger.find(job_id)).firing or forced_id
        return Launch(ok=True, ran=False, reason="already-running" if is_running else "not-due")

    async def runs(self, query: RunQuery | None = None) -> RunPage:
        """Return the page of the run log that `query` names, newest first.

        Entries outlive their job by 30 days.
        """
        return await self._ledger.runs(validated(query or RunQuery(), RunQuery))

    async def status(self) -> CronStatus:
        """Return the number of jobs, where they are stored, and the next due time."""
        enabled, (kind, path) = self._config.cron.enabled, self._storage.tables_at()
        jobs, due_ms = await self._storage.cron.count(), await self._storage.cron.next_due(0)
        return CronStatus(enabled, path, kind, path, jobs, due_ms if enabled else None)

    @contextmanager
    def listen(self, listener: Callable[[CronEvent], None]) -> Iterator[None]:
        """Call `listener` with every event, within a `with` block. It must not block."""
        with self._listen_here(listener), self._services.events.subscribed(topics.CRON):
            yield

    @contextmanager
    def _listen_here(self, listener: Callable[[CronEvent], None]) -> Iterator[None]:
        """As `listen`, but of other nodes' events it gets only those that come anyway."""
        self._listeners[token := object()] = listener
        try:
            yield
        finally:
            del self._listeners[token]

    def _share(self, send: Callable[[CronEvent], None]) -> Callable[[CronEvent], None]:
        """Pass this runtime's events to `send`. Returns the function that takes a peer's."""
        self._on_own_event = send
        return self._tell

    async def serve(self) -> None:
        """Run jobs until cancelled. Start it after the supervisor has recovered its runs."""
        self._services.events.subscriptions.add(topics.SCHEDULE)
        async with open_services() as nursery:
            nursery.start_soon(retain, self._supervisor, self._ledger)
            while not self._services.stopping:
                self._look_again = trio.Event()
                try:
                    pause_seconds = await self._look(nursery)
                except Exception as error:  # An error that left this task would stop the runtime.
                    unexpected = not isinstance(error, TurnkeeperError)
                    logger.warning("Could not read the cron jobs: %s", error, exc_info=unexpected)
                    pause_seconds = FAULT_PAUSE_SECONDS
                with trio.move_on_after(pause_seconds):
                    await self._look_again.wait()
            await trio.sleep_forever()  # Runs that end while the runtime drains are still logged.

    async def _look(self, nursery: trio.Nursery) -> float:
        """Start a task for each job that is due or running. Returns how long to wait then."""
        now_ms = self._clock.now_ms()
        due_by = now_ms if self._config.cron.enabled else 0
        due_ms = await self._storage.cron.next_due(now_ms)
        found = await self._storage.cron.needing_attention(due_by, now_ms + SET_BACK_MS)
        untended = [job_id for job_id in found if job_id not in self._tended]
        starting: list[trio.Event] = []
        for job_id in untended:
            if len(starting) == STARTS_AT_ONCE:
                with trio.move_on_after(START_SECONDS):
                    for started in starting:
                        await started.wait()
                starting.clear()
            starting.append(trio.Event())
            self._tended.add(job_id)
            nursery.start_soon(self._tend, job_id, starting[-1])
        left_ms = due_ms - self._clock.now_ms() if due_ms else POLL_SECONDS * 1000
        return min(max(left_ms, 1) / 1000, POLL_SECONDS)

    async def _tend(self, job_id: str, started: trio.Event) -> None:
        """Claim the job's run if it is due, and see it through. `started` is set on the way."""
        try:
            if await self._is_for_another_node(job_id):
                started.set()
                await trio.sleep(FAULT_PAUSE_SECONDS)
                return
            await self._ledger.change(job_id, self._after_set_back)
            if self._config.cron.enabled and not self._services.stopping:
                await self._claim(job_id, None)
            await carry_out(self._supervisor, self._ledger, job_id, started)
        except Exception as error:  # The scheduler goes on with the other jobs.
            unexpected = not isinstance(error, TurnkeeperError)
            logger.error("Cron job %s is held up: %s", job_id, error, exc_info=unexpected)
            started.set()
            await trio.sleep(FAULT_PAUSE_SECONDS)
        finally:
            started.set()
            self._tended.discard(job_id)
            self._look_again.set()

    async def _is_for_another_node(self, job_id: str) -> bool:
        record = await self._ledger.find(job_id) if self._config.storage.url else None
        if record is None:
            return False
        now_ms, firing = self._storage.steady_clock.earliest_ms(), record.firing
        key = firing.session_key if firing else run_key(record.job, self._config)
        due_ms = firing.at_ms if firing else record.job.next_run_at_ms or now_ms
        return is_for_another_node(key, now_ms - due_ms, self._config)

    async def _claim(self, job_id: str, forced_id: str | None) -> str | None:
        """Returns the id of the run, if this call was the one that claimed it."""
        record = await self._ledger.find(job_id)
        run_id = record and (forced_id or due_run_id(record.job, self._clock.now_ms()))
        if not (record and run_id):
            return None
        has_run = await self._storage.cron.is_logged(run_id)
        firing, seen = await plan_firing(self._services, record, run_id, not forced_id), [record]

        def decide(stored: Record) -> Change | None:
            now_ms, zone = self._clock.now_ms(), self._clock.zone
            seen.append(stored)
            if stored != record or stored.firing:
                return None
            if run_id != (forced_id or due_run_id(stored.job, now_ms)):
                return None
            if has_run:  # The clock was set back, and this time has come round again.
                return Change(rescheduled(stored, now_ms, zone))
            return claimed(stored, firing, zone)

        if await self._ledger.change(job_id, decide):
            return None if has_run else run_id
        # The firing was planned for a job that has changed since.
        return await self._claim(job_id, forced_id) if seen[-1] != record else None

    def _after_set_back(self, record: Record) -> Change | None:
        """Schedule a job again if it was last scheduled by a clock that ran ahead."""
        now_ms = self._clock.now_ms()
        if record.job.updated_at_ms <= now_ms + SET_BACK_MS:
            return None
        if isinstance(record.job.schedule, At):  # Its time did not depend on the clock.
            return Change(replace(record, job=replace(record.job, updated_at_ms=now_ms)))
        return Change(rescheduled(record, now_ms, self._clock.zone))

    async def _preview(self, job: Job) -> DeliveryPreview:
        if route := await route_of(self._services, job):
            return DeliveryPreview(f"announce -> {route.channel}:{route.peer}", "routed")
        if job.delivery and job.delivery.mode == "announce":
            return DeliveryPreview("announce -> nowhere", NO_ROUTE)
        return DeliveryPreview("not requested", "not requested")

    def _event(self, action: Literal["added", "updated", "removed"], job: Job) -> CronEvent:
        now_ms, due_ms = self._clock.now_ms(), job.next_run_at_ms
        return CronEvent(job_id=job.id, action=action, ts=now_ms, job=job, next_run_at_ms=due_ms)

    def _changed(self, change: Change) -> None:
        if not (event := change.event):
            return
        events = [event]
        if change.record is None and event.action == "finished" and event.job:
            events.append(self._event("removed", event.job))
        for event in events:
            self._tell(event)
            self._on_own_event(event)

    def _tell(self, event: CronEvent) -> None:
        """Call the listeners with an event of this runtime or of another node."""
        self._look_again.set()
        for listener in tuple(self._listeners.values()):
            try:
                listener(event)
            except Exception:
                logger.exception("A listener failed on a cron event")


def _found(record: Record | None) -> Record:
    if record is None:
        raise InvalidRequestError("id not found")  # Clients look for these words.
    return record
