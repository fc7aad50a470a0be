"""Maintenance in a running runtime: on demand, and after writes. Never after a read or a start."""

import logging
from collections.abc import Awaitable, Callable, Collection, Container, Sequence
from functools import partial

import trio
from msgspec.structs import replace

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runtime.actor import transcripts
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.background.maintenance.sweep import (
    Mode,
    Report,
    Sweep,
    active_keys,
    chosen_agents,
)
from turnkeeper.runtime.services.events import Event, RowChanged, RunEnded
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions import keys
from turnkeeper.sessions.inventory import StoredRow
from turnkeeper.sessions.limits import Limits, is_protected
from turnkeeper.sessions.maintenance import Occasion
from turnkeeper.storage.interface import Survey

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 1
TIME_SHARE = 0.02
"""Passes over a large store are spaced so that they take at most this share of the time."""
LONGEST_PERIOD_MS = 3_600_000
_ROWS_AT_ONCE = 32
"""Enough removals to share a commit, and few enough that starting their actors stalls nobody."""


class _Watch:
    """What is known of one store between passes."""

    def __init__(self) -> None:
        self.counted: set[str] = set()
        """The keys that count towards `maxEntries`, unless storage counts them."""
        self.ages_checked_at: int | None = None


class Maintenance:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._survey_of = self._services.storage.survey
        self._config = self._services.config
        self._limits = Limits.of(self._config.session.maintenance)
        self._one_at_a_time = trio.Lock()
        self._watches: dict[str, _Watch] = {}
        self._written: set[str] = set()
        self._woken = trio.Event()

    async def cleanup(
        self,
        *,
        agent_ids: Sequence[str] | None = None,
        dry_run: bool = False,
        enforce: bool = False,
        active_key: str | None = None,
        fix_missing: bool = False,
    ) -> Sequence[Report]:
        """Apply every limit of `session.maintenance` now, and return a report for each agent.

        Args:
            agent_ids: Only these agents. By default, all.
            dry_run: Only report what would go.
            enforce: Apply the limits even if the mode is `warn`.
            active_key: A session to spare, besides those that are running.
            fix_missing: Also remove the rows whose transcript is missing.

        Raises:
            InvalidRequestError: There is no such agent.
        """
        mode: Mode = "enforce" if enforce else self._config.session.maintenance.mode
        reports = []
        for agent_id in chosen_agents(self._config, agent_ids):
            async with self._one_at_a_time:
                busy = await self._busy() | active_keys(active_key, self._config, agent_id)
                now_ms = self._services.clock.now_ms()
                occasion = Occasion(now_ms=now_ms, busy=busy, fix_missing=fix_missing)
                apply = mode == "enforce" and not dry_run
                sweep = await self._sweep(agent_id, self._survey_of(agent_id), occasion, apply)
            reports.append(sweep.report(mode, dry_run=dry_run))
        return reports

    async def serve(self) -> None:
        with self._services.events.listen_here(self._notice, RunEnded, RowChanged):
            pause: float = PAUSE_SECONDS
            while True:
                await self._woken.wait()
                await trio.sleep(pause)
                written, self._written, self._woken = self._written, set(), trio.Event()
                started = trio.current_time()
                for agent_id in written & self._config.agents.keys():
                    try:
                        async with self._one_at_a_time:
                            await self._after_writes(agent_id)
                    except TurnkeeperError as error:  # The next write tries again.
                        logger.warning("Maintenance of agent %s waits: %s", agent_id, error)
                    except Exception:
                        logger.exception("Maintenance of agent %s failed", agent_id)
                pause = max(PAUSE_SECONDS, (trio.current_time() - started) / TIME_SHARE)

    def _notice(self, event: Event) -> None:
        # A hand edit is noticed by reads too, and a deletion leaves nothing more to clean up.
        if isinstance(event, RowChanged) and event.reason in ("edit", "delete"):
            return
        key = event.session_key
        agent_id = keys.agent_of(key)
        watch = self._watches.get(agent_id) or self._watches.setdefault(agent_id, _Watch())
        if key not in watch.counted and self._limits.caps(key):
            row = self._services.storage.row(key)
            if row and not is_protected(key, row, self._config.session.main_key):
                watch.counted.add(key)
        self._written.add(agent_id)
        self._woken.set()

    async def _after_writes(self, agent_id: str) -> None:
        watch, limits, survey = self._watches[agent_id], self._limits, self._survey_of(agent_id)
        mode, wall_ms = self._config.session.maintenance.mode, self._services.clock.now_ms()
        now_ms = self._services.storage.steady_clock.earliest_ms()
        period_ms = min(limits.shortest_age_ms / 10, LONGEST_PERIOD_MS)
        checked_at = watch.ages_checked_at
        is_time = checked_at is None or abs(wall_ms - checked_at) >= period_ms
        if (capped := await survey.count_capped(limits)) is None:
            capped = len(watch.counted)
        else:
            watch.counted = set()
        if mode == "warn" and not is_time:
            return
        with_files = bool(limits.max_bytes and await survey.used_bytes() > limits.max_bytes)
        if is_time:
            watch.ages_checked_at, oldest = wall_ms, await survey.oldest_archive()
            with_files |= oldest is not None and now_ms - oldest > limits.shortest_age_ms
        if not (is_time or with_files or capped >= limits.high_water):
            return
        watch.counted = set()  # Writes during the pass are added to what it finds.
        rows = files = 0
        while True:
            occasion = Occasion(now_ms=now_ms, busy=await self._busy(), on_demand=False)
            sweep = await self._sweep(agent_id, survey, occasion, mode == "enforce", with_files)
            rows, files = rows + len(sweep.plan.rows), files + len(sweep.plan.files)
            if not sweep.has_more or (mode == "warn" and (rows or files)):
                break
        sweep.plan.counted |= watch.counted
        watch.counted = sweep.plan.counted
        if mode == "warn" and (rows or files):
            logger.warning(
                "Maintenance is in warn mode. It would remove %s%d row(s) and %d file(s) of agent "
                "%s; to list them, run: turnkeeper sessions cleanup --dry-run",
                "at least " if sweep.has_more else "",
                rows,
                files,
                agent_id,
            )

    async def _sweep(
        self,
        agent_id: str,
        survey: Survey,
        occasion: Occasion,
        apply: bool,
        with_files: bool = True,
    ) -> Sweep:
        await self._services.storage.refresh(agent_id)
        sweep = Sweep(agent_id, survey, self._limits)
        await sweep.prepare(occasion, with_files=with_files)
        if apply:
            await sweep.carry_out(_Actors(self._supervisor, survey))
            if (plan := sweep.plan).rows or plan.files:
                counts = len(plan.rows), len(plan.files), agent_id
                logger.info("Maintenance removed %d row(s) and %d file(s) of agent %s", *counts)
        return sweep

    async def _busy(self) -> set[str]:
        waiting = {run.session_key for run in await self._services.storage.unfinished_runs()}
        waiting |= await self._services.storage.waits.sessions()
        return waiting | {
            key for key, state in self._supervisor.sessions.items() if state.compaction
        }


async def _release_lock(state: SessionState) -> None:
    await state.queue.release_lock_if_idle()


class _Actors:
    """See `RowWriter`. Each row is changed by its own actor."""

    def __init__(self, supervisor: Supervisor, survey: Survey) -> None:
        self._supervisor, self._survey = supervisor, survey

    async def remove(self, rows: Sequence[StoredRow], shared: Container[str]) -> Collection[str]:
        async def step(row: StoredRow, state: SessionState) -> None:
            if row.transcript not in shared and await self._survey.has_transcript(row):
                await transcripts.move(state, None, "delete", "deleted")
                return
            await state.storage.move(row.key, None)
            await state.close_transcript()
            state.publish(RowChanged(row.key, "delete"))

        return await self._each(rows, step)

    async def repoint(self, repairs: Sequence[tuple[StoredRow, str]]) -> Collection[str]:
        names = {row.key: name for row, name in repairs}

        async def step(row: StoredRow, state: SessionState) -> None:
            await state.close_transcript()
            await state.save(replace(state.row_or_new(), session_file=names[row.key]), "patch")

        return await self._each([row for row, _ in repairs], step)

    async def settle(self, keys: Collection[str]) -> None:
        for key in keys:
            if key in self._supervisor.sessions:
                await self._supervisor.ask(key, _release_lock, urgent=True)

    async def _each(
        self, rows: Sequence[StoredRow], step: Callable[[StoredRow, SessionState], Awaitable[None]]
    ) -> set[str]:
        done: set[str] = set()
        waiting = iter(rows)

        async def if_untouched(row: StoredRow, state: SessionState) -> None:
            is_idle = not (state.queue or state.compaction or state.mailbox)
            if is_idle and state.storage.row_json(row.key) == row.data:
                await step(row, state)
                done.add(row.key)

        async def work() -> None:
            for row in waiting:
                try:
                    await self._supervisor.ask(row.key, partial(if_untouched, row))
                except TurnkeeperError as error:
                    about = {"session_key": row.key}
                    logger.warning("Maintenance passed over %s: %s", row.key, error, extra=about)

        async with trio.open_nursery() as nursery:
            for _ in rows[:_ROWS_AT_ONCE]:
                nursery.start_soon(work)
        return done
