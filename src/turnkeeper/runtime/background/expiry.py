"""The timer that expires waits, and sees that every outcome reaches its conversation.

It keeps one time in memory, however many waits are open. Expiring is quick, as it only changes
rows. The follow-ups that it owes then go a few at a time, so that any number of waits can expire
together without holding up people's messages or filling memory.
"""

import logging
import math
from contextlib import suppress
from functools import partial

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.waits import wait_of_follow_up
from turnkeeper.runtime.actor import decisions, waits
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.services.events import Event, RowChanged, RunEnded, WaitChanged
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.sql.waits import StoredWait

logger = logging.getLogger(__name__)

LOOK_SECONDS = 30
"""How soon a jump of the wall clock is noticed, or a wait that another runtime opened and left."""
JUMP_SECONDS = 10
"""A jump of the wall clock expires nothing until it has lasted this long."""
RETRY_SECONDS = 5
FOLLOW_UPS_AT_ONCE = 32
"""One that takes longer than `LOOK_SECONDS`, as in a busy session, makes room for the next."""
_PAGE = 1000


class Expiry:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._table = supervisor.services.storage.waits
        self._is_shared = bool(self._services.config.storage.url)
        """Other runtimes may come and go unseen, so storage is asked every `LOOK_SECONDS`."""
        self._due_ms = -math.inf
        """When the first open wait that this runtime knows of expires. It may be too early."""
        self._sleep = trio.CancelScope()
        self._deleted: set[str] = set()
        self._owing = trio.Event()
        """Set when storage may have a wait whose outcome no run is going to tell."""
        self._retry_at = math.inf

    async def serve(self) -> None:
        with self._services.events.listen_here(self._notice, WaitChanged, RowChanged, RunEnded):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._expire_on_time)
                nursery.start_soon(self._tell_what_is_owed)

    def _notice(self, event: Event) -> None:
        match event:
            case WaitChanged() if event.wait.expires_at < self._due_ms:
                self._due_ms = event.wait.expires_at
                self._sleep.cancel()
            case RunEnded() if event.outcome.status in ("error", "aborted"):
                if wait_of_follow_up(event.run_id):
                    self._owing.set()
            case RowChanged(reason="edit") if self._services.storage.row(event.session_key) is None:
                self._deleted.add(event.session_key)
                self._sleep.cancel()

    # Expiring

    async def _expire_on_time(self) -> None:
        clock, lead_ms = self._services.clock, self._lead_ms()
        while True:
            if abs(lead_ms - (lead_ms := self._lead_ms())) > JUMP_SECONDS * 1000:
                await trio.sleep(JUMP_SECONDS)
                continue
            now_ms = clock.now_ms()
            try:
                await self._cancel_for_deleted()
                if self._due_ms <= now_ms or self._is_shared:
                    await self._expire_due(now_ms)
            except Exception as error:  # An error that left this task would stop the runtime.
                _warn("Waits cannot be expired", error)
                self._due_ms = -math.inf
                await trio.sleep(RETRY_SECONDS)
            seconds = min(max(self._due_ms - clock.now_ms(), 0) / 1000, LOOK_SECONDS)
            with trio.move_on_after(0 if self._deleted else seconds) as self._sleep:
                await trio.sleep_forever()

    def _lead_ms(self) -> float:
        return self._services.clock.now_ms() - trio.current_time() * 1000

    async def _cancel_for_deleted(self) -> None:
        """A row that is removed from `sessions.json` by hand is a deletion too."""
        for key in sorted(self._deleted):
            if await self._table.cancellable(key):
                await self._supervisor.ask(key, waits.cancel_all)
            self._deleted.remove(key)

    async def _expire_due(self, now_ms: int) -> None:
        self._due_ms = math.inf  # Waits that open meanwhile lower it again.
        if self._services.stopping or (due_ms := await self._table.first_expiry()) is None:
            return
        self._due_ms = min(self._due_ms, due_ms)
        if due_ms <= now_ms:
            try:
                for wait in await self._table.expire(now_ms, _PAGE):
                    self._services.events.publish(WaitChanged(wait.session_key, wait))
            finally:  # A write that raised may have been committed.
                self._owing.set()

    # Telling

    async def _tell_what_is_owed(self) -> None:
        while True:
            self._owing, self._retry_at = trio.Event(), math.inf
            async with trio.open_nursery() as nursery:
                await self._go_through_owed(nursery)
            look_at = trio.current_time() + (LOOK_SECONDS if self._is_shared else math.inf)
            with trio.move_on_at(min(look_at, self._retry_at)):
                await self._owing.wait()

    async def _go_through_owed(self, nursery: trio.Nursery) -> None:
        services, room, after = self._services, trio.Semaphore(FOLLOW_UPS_AT_ONCE), 0
        try:
            while not services.stopping and (page := await self._table.owed(after, _PAGE)):
                after = max(page)
                for stored in filter(self._is_ours, page.values()):
                    await room.acquire()
                    nursery.start_soon(self._tell, stored, room)
        except Exception as error:
            self._try_again("Waits cannot be followed up", error)

    def _is_ours(self, stored: StoredWait) -> bool:
        """A runtime that lacks the program's code, or the agent, leaves the wait to another."""
        services = self._services
        has_agent = agent_of(stored.wait.session_key) in services.config.agents
        return has_agent and (services.has_code or not stored.opening.needs_code)

    async def _tell(self, stored: StoredWait, room: trio.Semaphore) -> None:
        wait, ask = stored.wait, partial(self._supervisor.ask, stored.wait.session_key)
        was_idle = wait.session_key not in self._supervisor.sessions
        try:
            if self._services.stopping:
                return
            if stored.stage == "untold":
                if not await ask(partial(decisions.store_untold, wait_id=wait.id)):
                    self._try_again()
            elif run := await ask(partial(decisions.follow_up_expired, wait_id=wait.id)):
                with trio.move_on_after(LOOK_SECONDS), suppress(TurnkeeperError):
                    await run.ended.wait()
            if was_idle and wait.session_key in self._supervisor.sessions:
                await ask(_leave_when_idle)
        except Exception as error:
            self._try_again(f"{wait.id} cannot be followed up", error)
        finally:
            room.release()

    def _try_again(self, problem: str = "", error: Exception | None = None) -> None:
        if error and self._retry_at == math.inf:  # One line for all that the same fault hinders.
            _warn(problem, error)
        self._retry_at = trio.current_time() + RETRY_SECONDS


async def _leave_when_idle(state: SessionState) -> None:
    state.expects_more = False


def _warn(problem: str, error: Exception) -> None:
    is_bug = not isinstance(error, TurnkeeperError)
    logger.warning("%s for now: %s", problem, error, exc_info=error if is_bug else None)
