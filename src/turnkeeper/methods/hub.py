"""What the callers of one gateway share: the gate, the audience, and the tasks behind events."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio

from turnkeeper.access.gate import Gate
from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.methods.caller import Caller, Feed
from turnkeeper.methods.events.audience import Audience, broadcast
from turnkeeper.methods.events.parking import tell_of_parking
from turnkeeper.methods.events.rows import RowEvents
from turnkeeper.methods.events.runs import RunEvents
from turnkeeper.methods.events.waits import tell_of_waits
from turnkeeper.methods.titles import Titles
from turnkeeper.protocol.frames import TICK_SECONDS
from turnkeeper.runtime.handles.export import Export
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.runtime.services import topics
from turnkeeper.runtime.services.events import RunParked, RunResumed, WaitChanged
from turnkeeper.tasks import open_services

logger = logging.getLogger(__name__)

MAX_FEEDS_PER_CALLER = 1000
TOKEN_CHECK_SECONDS = 5
_TICKS_AT_ONCE = 50


class Hub:
    """Made by `open_hub`."""

    def __init__(self, runtime: Runtime, nursery: trio.Nursery) -> None:
        self.runtime, self._nursery = runtime, nursery
        self.gate = Gate(runtime)
        self.events = runtime._events
        self.audience = Audience(self.events.subscriptions)
        self.titles = Titles()
        self.exports: dict[str, Export] = {}
        """Those that have more pages, by cursor."""
        self.run_events = RunEvents(self.audience, runtime.clock)
        self.stopping = False
        self.requests_in_flight = 0
        """Transports count theirs here, so that a stopping server can wait for the last answers."""

    def announce_shutdown(self, reason: str = "the gateway is stopping") -> None:
        """Tell callers of the shutdown. They are still served, but no new connection is."""
        if not self.stopping:
            self.stopping = True
            broadcast(self.audience.callers, "shutdown", {"reason": reason})

    def disconnect_all(self) -> None:
        for caller in self.audience.callers:
            caller.disconnect("the gateway has stopped", may_return=True)

    def start_feed(self, caller: Caller, name: object, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` as the caller's feed `name`, in place of any earlier one of that name."""
        caller.stop_feed(name)
        if len(caller.feeds) >= MAX_FEEDS_PER_CALLER:
            raise InvalidRequestError(
                f"A connection follows at most {MAX_FEEDS_PER_CALLER:,} feeds."
            )
        if caller not in self.audience.callers:  # It left while its request was being answered.
            return
        feed = caller.feeds[name] = Feed()

        async def run() -> None:
            with feed.scope:
                try:
                    await work()
                except Exception as error:  # The client subscribes again, and is told the cause.
                    logger.warning("A subscription failed: %r", error)
                    caller.disconnect("a subscription failed", may_return=True)

        self._nursery.start_soon(run)

    async def disconnect_lapsed_tokens(self) -> None:
        """Disconnect the callers whose token has expired, or was revoked through any gateway."""
        callers = (caller for caller in self.audience.callers if caller.grant.is_stored_token)
        holders = [(caller, caller.grant.token) for caller in callers if caller.grant.token]
        if not holders:
            return
        ids = sorted({token.id for _, token in holders})
        existing = set(ids)
        with suppress(TurnkeeperError):
            existing = await self.runtime.storage.tokens.existing(ids)
        for caller, token in holders:
            if token.id not in existing or not token.is_valid(self.runtime.clock.now_ms()):
                why = "unauthorized: the token has expired or was revoked"
                caller.disconnect(why, may_return=False)

    async def _watch_tokens(self) -> None:
        while True:
            await trio.sleep(TOKEN_CHECK_SECONDS)
            await self.disconnect_lapsed_tokens()

    async def _send_ticks(self) -> None:
        next_at = trio.current_time()
        while True:
            await trio.sleep_until(next_at := next_at + TICK_SECONDS)
            callers = list(self.audience.callers)
            for start in range(0, len(callers), _TICKS_AT_ONCE):  # Turns run between batches.
                some = callers[start : start + _TICKS_AT_ONCE]
                broadcast(some, "tick", {"ts": self.runtime.clock.now_ms()})
                await trio.lowlevel.checkpoint()


@asynccontextmanager
async def open_hub(runtime: Runtime) -> AsyncIterator[Hub]:
    """Serve `runtime`'s events to the hub's callers until the block ends.

    The audience subscribes to what its callers want of other gateways' events.
    """
    async with open_services() as nursery:
        hub = Hub(runtime, nursery)
        audience, listen = hub.audience, hub.events.listen_here
        with (
            listen(hub.run_events),
            listen(partial(tell_of_parking, audience), RunParked, RunResumed),
            listen(RowEvents(audience, runtime), *RowEvents.KINDS),
            listen(partial(tell_of_waits, audience), WaitChanged),
            runtime.cron._listen_here(lambda event: broadcast(audience.unscoped, "cron", event)),
            hub.events.subscribed(topics.HEARTBEATS),  # For `last-heartbeat`.
        ):
            nursery.start_soon(hub._send_ticks)
            nursery.start_soon(hub._watch_tokens)
            nursery.start_soon(hub.run_events.alarms.serve)
            yield hub
