"""Starts a session's actor when it gets mail, restarts it when it crashes, and lets it retire.

One for one: no session's crash reaches another. An actor may crash `MAX_RESTARTS` times in
`RESTART_SECONDS`; past that its runs end as errors, and its session refuses work for that long.
"""

import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from typing import TypeVar

import trio

from turnkeeper import tracing
from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.runs.record import Outcome, RunRecord
from turnkeeper.runs.recovery import are_for_a_program
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import (
    LEFT_ALONE,
    is_left_to_others,
    quarantine_suspects,
    sync_with_storage,
)
from turnkeeper.runtime.services.events import RowChanged
from turnkeeper.runtime.services.mailbox import Mailbox
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.subjects import work_for, work_in
from turnkeeper.runtime.supervision.loop import IDLE_SECONDS, REST_AFTER_SECONDS, run_actor
from turnkeeper.tasks import Answer

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_RESTARTS = 5
RESTART_SECONDS = 60
_WATCH_SECONDS = 1


class Supervisor:
    def __init__(self, services: Services, nursery: trio.Nursery) -> None:
        self.services, self._nursery = services, nursery
        self.sessions: dict[str, SessionState] = {}
        self._dormant: dict[str, list[RunRecord]] = {}
        self._stopped = False
        nursery.start_soon(services.alarms.serve)
        services.storage.on_edited = self._rows_edited

    async def ask(
        self, key: str, step: Callable[[SessionState], Awaitable[T]], *, urgent: bool = False
    ) -> T:
        """Have the key's actor take `step`. Calls take effect in the order that they are made."""
        if self._stopped:
            raise UnavailableError("The runtime has stopped.")
        state = self._state_of(key)

        async def synced_step() -> T:
            await sync_with_storage(state)
            return await step(state)

        return await state.mailbox.post(synced_step, urgent=urgent).wait()

    async def recover(self, only: Collection[str] | None = None) -> None:
        """Take up what was acknowledged and has no outcome. The crash is counted first.

        With `only`, any other session's runs are left alone until it is asked to do something.
        """
        for record in await self.services.storage.abandoned_runs():
            self._dormant.setdefault(record.session_key, []).append(record)
        wanted = {key: runs for key, runs in self._dormant.items() if only is None or key in only}
        has_code = self.services.has_code
        left = {key for key, runs in wanted.items() if are_for_a_program(runs, has_code=has_code)}
        if left:
            logger.warning("The runs of %d session(s) %s", len(left), LEFT_ALONE)
        states = [self._new_state(key) for key in sorted(wanted.keys() - left)]
        async with trio.open_nursery() as commits:
            for state in states:
                commits.start_soon(state.queue.count_crash)
        for state in states:
            quarantine_suspects(state)
            self._start(state)
        if count := sum(len(state.queue) for state in states):
            logger.info("Resuming %d run(s) in %d session(s)", count, len(states))
        unowned = await self.services.storage.ownership.unowned()
        await self._look_at([key for key in unowned if only is None or key in only])

    def wake(self, key: str) -> None:
        """Storage has news of a session."""
        if not self._stopped:
            state = self._state_of(key)
            if not state.mailbox:
                state.mailbox.wake(partial(sync_with_storage, state))

    async def watch(self, keys: Collection[str]) -> None:
        """Learn of the runs that these sessions have in other runtimes, for `active_runs`."""
        await self._look_at(await self.services.storage.ownership.at_work_elsewhere(keys))

    async def drain(self, seconds: float) -> None:
        """Refuse new messages, and give those that were accepted a while to finish.

        A parked run is not waited for, nor are those behind it. They resume at the next start.
        """
        self.services.stopping = True
        self.services.storage.ownership.stop_claiming()
        states = list(self.sessions.values())
        with trio.move_on_after(seconds):
            while busy := [(s, runs) for s in states if (runs := _finishing_soon(s))]:
                for state, runs in busy:
                    for run in runs:
                        while not run.ended.given and _finishing_soon(state):
                            await run.changed.park()
                # Not for those that have come to other runtimes since: they may never stop coming.
                states = [state for state in self.sessions.values() if state.is_owner]
            for state in list(self.sessions.values()):  # Let the steps in hand be finished.
                is_awake = self.sessions.get(state.key) is state and not state.mailbox.is_resting
                if is_awake and (state.mailbox or state.writer.opened_for):
                    await _looked(state.mailbox.wake())

    async def hand_over(self) -> None:
        """After the actors have gone: what is unfinished waits for the next start."""
        error = UnavailableError("The runtime stopped first. The run resumes when it next starts.")
        async with trio.open_nursery() as commits:
            for state in self.sessions.values():
                if state.is_owner and state.queue:
                    commits.start_soon(_record, state, state.queue.record_clean_stop)
                for run in state.queue:
                    run.end(error)
                state.mailbox.close(UnavailableError("The runtime has stopped."))

    def refuse_all(self) -> None:
        self._stopped = self.services.stopping = True

    async def _look_at(self, keys: Collection[str]) -> None:
        if keys and not self._stopped:
            states = [self._state_of(key) for key in keys]
            looks = [state.mailbox.wake(partial(sync_with_storage, state)) for state in states]
            with trio.move_on_after(_WATCH_SECONDS):  # A read does not wait for a busy actor.
                for look in looks:
                    await _looked(look)

    def _state_of(self, key: str) -> SessionState:
        return self.sessions.get(key) or self._start(self._new_state(key))

    def _new_state(self, key: str) -> SessionState:
        state = SessionState(key, self.services, self.ask)
        if records := self._dormant.pop(key, None):
            state.queue.take_up(records)
        return state

    def _start(self, state: SessionState) -> SessionState:
        self.sessions[state.key] = state
        self._nursery.start_soon(self._supervise, state, name=state.key)
        return state

    async def _supervise(self, state: SessionState) -> None:
        work_for(state.key)
        work_in(self.services.config.state_dir)
        tracing.call_from(None)  # The actor outlives the span of the message that started it.
        crashes: list[float] = []
        retire = partial(self._retire, state)
        while self.sessions.get(state.key) is state and not state.mailbox.is_resting:
            try:
                if await run_actor(state, retire, has_crashed=bool(crashes)) and not state.mailbox:
                    self._rest(state)
            except* Exception:
                logger.exception("The actor of %s crashed", state.key)
                state.queue.interrupt()
                crashes = [*crashes[-MAX_RESTARTS:], trio.current_time()]
                if len(crashes) > MAX_RESTARTS and crashes[-1] - crashes[0] < RESTART_SECONDS:
                    await self._give_up_for_now(state)
                    crashes.clear()

    def _rest(self, state: SessionState) -> None:
        """Keep an idle actor's state, and no task, until it gets mail or it is time to retire."""
        del state.nursery  # It would keep the task in memory.
        deadline = trio.current_time() + IDLE_SECONDS - REST_AFTER_SECONDS
        state.mailbox.rest(deadline, partial(self._end_rest, state))

    def _end_rest(self, state: SessionState) -> None:
        if not state.mailbox:
            state.writer.forget()  # The state refers to itself, so only the collector frees that.
            self._retire(state)
        elif not self._stopped:
            self._start(state)

    def _retire(self, state: SessionState) -> None:
        del self.sessions[state.key]
        state.ownership.forget(state.key)

    async def _give_up_for_now(self, state: SessionState) -> None:
        why = f"Session {state.key} keeps crashing; see the log. Try again in a minute."
        state.mailbox.close(UnavailableError(why))
        outcome = Outcome("error", why, "crashed", ended_at=self.services.clock.now_ms())
        if state.is_owner:
            await _record(state, partial(state.queue.fail_all, outcome))
        await trio.sleep(RESTART_SECONDS)
        state.mailbox = Mailbox(self.services.alarms)

    def _rows_edited(self, keys: Collection[str]) -> None:
        for key in keys:
            self.services.events.publish(RowChanged(key, "edit"))
            if state := self.sessions.get(key):
                state.mailbox.wake(partial(sync_with_storage, state))


def _finishing_soon(state: SessionState) -> list[LiveRun]:
    runs = state.queue.active
    return [] if runs and (runs[0].parked or is_left_to_others(state)) else runs


async def _record(state: SessionState, commit: Callable[[], Awaitable[None]]) -> None:
    try:
        await commit()
    except TurnkeeperError as error:
        about = {"session_key": state.key}
        logger.error("Could not record the runs of %s: %s", state.key, error, extra=about)


async def _looked(look: Answer[object]) -> None:
    """An actor that fails to look up has its own trouble, which is not the waiter's."""
    with suppress(TurnkeeperError):
        await look.wait()
