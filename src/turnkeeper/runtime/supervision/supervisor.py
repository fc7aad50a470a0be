"""Starts a session's actor when it gets mail, restarts it when it crashes, and lets it retire.

One for one: no session's crash reaches another. An actor may crash `MAX_RESTARTS` times in
`RESTART_SECONDS`; past that its runs end as errors, and its session refuses work for that long.
"""

import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import TypeVar

import trio

from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.runs import recovery
from turnkeeper.runs.record import Outcome, RunRecord
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.sync import keep_in_step
from turnkeeper.runtime.endings import announce, updated_record
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.services.events import RowChanged
from turnkeeper.runtime.services.mailbox import Mailbox
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.subjects import work_for
from turnkeeper.runtime.supervision.loop import run_actor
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
        state = self.sessions.get(key) or self._start(key)

        async def letter() -> T:
            await keep_in_step(state)
            return await step(state)

        return await state.mailbox.post(letter, urgent=urgent).wait()

    async def recover(self, *, resume: bool) -> None:
        """Take up what was acknowledged and has no outcome. Attempts are counted first.

        Unless `resume`, a session's runs are left alone until it is asked to do something.
        """
        services = self.services
        found = await services.storage.abandoned_runs()
        if not resume:
            for record in found:
                self._dormant.setdefault(record.session_key, []).append(record)
            return
        sessions = {
            key: recovery.recovered(list(runs), services.config.agents, services.clock.now_ms())
            for key, runs in groupby(sorted(found, key=_key_of), _key_of)
        }
        async with trio.open_nursery() as commits:
            for key, records in sessions.items():
                commits.start_soon(services.storage.commit, key, records)
        self._dormant.update(sessions)
        for key in sessions:
            self._start(key)
        runs = [run for state in self.sessions.values() for run in state.queue]
        services.admission.quarantine([run for run in runs if recovery.is_suspect(run.record)])
        if runs:
            logger.info("Resuming %d run(s) in %d session(s)", len(runs), len(sessions))
        await self._look_at(await services.storage.ownership.unowned())

    def wake(self, key: str) -> None:
        """Storage has news of a session."""
        if not self._stopped:
            state = self.sessions.get(key) or self._start(key)
            if not state.mailbox:
                state.mailbox.nudge(partial(keep_in_step, state))

    async def watch(self, keys: Collection[str]) -> None:
        """Learn of the runs that these sessions have in other runtimes, for `active_runs`."""
        await self._look_at(await self.services.storage.ownership.at_work_elsewhere(keys))

    async def drain(self, seconds: float) -> None:
        """Refuse new messages, and give those that were accepted a while to finish."""
        self.services.stopping = True
        self.services.storage.ownership.stop_claiming()
        runs = [run for state in self.sessions.values() for run in state.unended]
        with trio.move_on_after(seconds):
            while runs:
                for run in runs:
                    await run.ended.wait()
                # Not for those that have come to other runtimes since: they may never stop coming.
                runs = [run for s in self.sessions.values() if s.is_owner for run in s.unended]
            for state in list(self.sessions.values()):  # Let the letters in hand be finished.
                if self.sessions.get(state.key) is state and (state.mailbox or state.open):
                    await _looked(state.mailbox.nudge())

    async def hand_over(self) -> None:
        """After the actors have gone: what is unfinished waits for the next start."""
        error = UnavailableError("The runtime stopped first. The run resumes when it next starts.")
        async with trio.open_nursery() as commits:
            for state in self.sessions.values():
                if (runs := state.unended) and state.is_owner:
                    commits.start_soon(self._commit, state, [recovery.excused(runs[0].record)])
                for run in runs:
                    run.end(error)
                state.mailbox.close(UnavailableError("The runtime has stopped."))

    def refuse_all(self) -> None:
        self._stopped = self.services.stopping = True

    async def _look_at(self, keys: Collection[str]) -> None:
        if keys and not self._stopped:
            states = [self.sessions.get(key) or self._start(key) for key in keys]
            looks = [state.mailbox.nudge(partial(keep_in_step, state)) for state in states]
            with trio.move_on_after(_WATCH_SECONDS):  # A read does not wait for a busy actor.
                for look in looks:
                    await _looked(look)

    def _start(self, key: str) -> SessionState:
        state = self.sessions[key] = SessionState(key, self.services)
        state.queue = [LiveRun(record, in_doubt=True) for record in self._dormant.pop(key, ())]
        self._nursery.start_soon(self._supervise, state, name=key)
        return state

    async def _supervise(self, state: SessionState) -> None:
        work_for(state.key)
        crashes: list[float] = []
        while self.sessions.get(state.key) is state:
            try:
                await run_actor(state, partial(self._retire, state))
            except* Exception:
                logger.exception("The actor of %s crashed", state.key)
                state.forget_work()
                state.is_warm = True  # So that its crashes are still counted.
                crashes = [*crashes[-MAX_RESTARTS:], trio.current_time()]
                if len(crashes) > MAX_RESTARTS and crashes[-1] - crashes[0] < RESTART_SECONDS:
                    await self._give_up_for_now(state)
                    crashes.clear()

    def _retire(self, state: SessionState) -> None:
        del self.sessions[state.key]
        state.ownership.forget(state.key)

    async def _give_up_for_now(self, state: SessionState) -> None:
        why = f"Session {state.key} keeps crashing; see the log. Try again in a minute."
        state.mailbox.close(UnavailableError(why))
        outcome = Outcome("error", why, "crashed", ended_at=self.services.clock.now_ms())
        row = state.writing_to
        ended = {run: updated_record(run.record, outcome, row) for run in state.unended}
        if state.is_owner and await self._commit(state, list(ended.values())):
            for run, record in ended.items():
                run.record = record
                announce(state, run, outcome)
        await trio.sleep(RESTART_SECONDS)
        state.mailbox = Mailbox(self.services.alarms)

    async def _commit(self, state: SessionState, records: list[RunRecord]) -> bool:
        try:
            await state.storage.commit(state.key, records)
        except TurnkeeperError as error:
            about = {"session_key": state.key}
            logger.error("Could not record the runs of %s: %s", state.key, error, extra=about)
            return False
        return True

    def _rows_edited(self, keys: Collection[str]) -> None:
        for key in keys:
            self.services.events.publish(RowChanged(key, "edit"))
            if state := self.sessions.get(key):
                state.mailbox.nudge(partial(keep_in_step, state))


def _key_of(run: RunRecord) -> str:
    return run.session_key


async def _looked(look: Answer[object]) -> None:
    """An actor that fails to look up has its own trouble, which is not the waiter's."""
    with suppress(TurnkeeperError):
        await look.wait()
