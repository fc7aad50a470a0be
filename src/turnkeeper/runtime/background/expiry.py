"""The timer that expires waits. It keeps one time in memory, however many waits are open."""

import logging
import math

import trio

from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.runs.work import Decision
from turnkeeper.runtime.actor import waits
from turnkeeper.runtime.actor.decisions import settle
from turnkeeper.runtime.services.events import Event, RowChanged, WaitChanged
from turnkeeper.runtime.supervision.supervisor import Supervisor

logger = logging.getLogger(__name__)

LOOK_SECONDS = 30
"""How soon a jump of the wall clock is noticed, or a wait that another runtime opened and left."""
JUMP_SECONDS = 10
"""A jump of the wall clock expires nothing until it has lasted this long."""
RETRY_SECONDS = 5
_AFTER_A_RACE_SECONDS = 0.1
_AT_ONCE = 64


class Expiry:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._due_ms = -math.inf
        """When the first open wait expires. It may be too early, and is never too late."""
        self._sleep = trio.CancelScope()
        self._deleted: set[str] = set()

    async def serve(self) -> None:
        services, clock = self._services, self._services.clock
        with services.events.listen(self._notice, WaitChanged, RowChanged):
            lead_ms = self._lead_ms()
            while True:
                if abs(lead_ms - (lead_ms := self._lead_ms())) > JUMP_SECONDS * 1000:
                    await trio.sleep(JUMP_SECONDS)
                    continue
                try:
                    await self._cancel_for_deleted()
                    if self._due_ms <= clock.now_ms() or services.storage.ownership.has_peers:
                        await self._expire_due()
                except Exception as error:  # An error that left this task would stop the runtime.
                    is_bug = not isinstance(error, TurnkeeperError)
                    logger.warning("Waits cannot be expired for now: %s", error, exc_info=is_bug)
                    self._due_ms = clock.now_ms() + RETRY_SECONDS * 1000
                seconds = min(max(self._due_ms - clock.now_ms(), 0) / 1000, LOOK_SECONDS)
                with trio.move_on_after(0 if self._deleted else seconds) as self._sleep:
                    await trio.sleep_forever()

    def _lead_ms(self) -> float:
        return self._services.clock.now_ms() - trio.current_time() * 1000

    def _notice(self, event: Event) -> None:
        if isinstance(event, WaitChanged) and event.wait.expires_at < self._due_ms:
            self._due_ms = event.wait.expires_at
            self._sleep.cancel()
        is_edit = isinstance(event, RowChanged) and event.reason == "edit"
        if is_edit and self._services.storage.row(event.session_key) is None:
            self._deleted.add(event.session_key)
            self._sleep.cancel()

    async def _cancel_for_deleted(self) -> None:
        """A row that is removed from `sessions.json` by hand is a deletion too."""
        deleted, self._deleted = self._deleted, set()
        for key in sorted(
            deleted & await self._services.storage.waits.sessions() if deleted else ()
        ):
            await self._supervisor.ask(key, waits.cancel_all)

    async def _expire_due(self) -> None:
        self._due_ms = math.inf  # Waits that open meanwhile lower it again.
        soonest = await self._services.storage.waits.soonest(_AT_ONCE)
        now_ms = self._services.clock.now_ms()
        if self._services.stopping:
            return
        async with trio.open_nursery() as nursery:
            for wait_id, expires_at in soonest:
                if expires_at <= now_ms:
                    nursery.start_soon(self._expire, wait_id, now_ms)
        if soonest:
            self._due_ms = min(self._due_ms, soonest[0][1])

    async def _expire(self, wait_id: str, now_ms: int) -> None:
        try:
            if stored := await self._services.storage.waits.find(wait_id):
                decision, key = Decision("expired", now_ms), stored.wait.session_key
                await self._supervisor.ask(key, lambda state: settle(state, wait_id, decision))
        except InvalidRequestError:  # It was settled or cancelled at the last moment.
            await trio.sleep(_AFTER_A_RACE_SECONDS)
        except TurnkeeperError as error:
            logger.warning("%s cannot be expired for now: %s", wait_id, error)
            await trio.sleep(RETRY_SECONDS)
