"""What all the connections of one gateway share."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from turnkeeper.gateway.audience import Audience, broadcast
from turnkeeper.gateway.auth import Doorman
from turnkeeper.gateway.feeds import Feeds
from turnkeeper.gateway.relay import Relay
from turnkeeper.gateway.wire import Code
from turnkeeper.protocol.discovery import Credential
from turnkeeper.protocol.frames import TICK_SECONDS
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.tasks import open_services

EVENTS = (
    "connect.challenge",
    "tick",
    "shutdown",
    "chat",
    "agent",
    "sessions.changed",
    "session.message",
    "session.operation",
    "session.tool",
    "cron",
)

_TICKS_AT_ONCE = 50


class Hub:
    def __init__(self, runtime: Runtime, credential: Credential) -> None:
        self.runtime = runtime
        self.doorman = Doorman(credential, runtime.config.gateway)
        self.audience = Audience()
        self.relay = Relay(self.audience, runtime.clock)
        self.stopping = False
        self.requests_in_flight = 0

    def announce_shutdown(self, reason: str = "the gateway is stopping") -> None:
        """Tell clients, and take no new ones. Those that are here are still served."""
        if not self.stopping:
            self.stopping = True
            broadcast(self.audience.clients, "shutdown", {"reason": reason})

    def hang_up(self) -> None:
        for client in self.audience.clients:
            client.wire.close(Code.RESTART, "the gateway has stopped")

    async def tick(self) -> None:
        next_at = trio.current_time()
        while True:
            await trio.sleep_until(next_at := next_at + TICK_SECONDS)
            clients = list(self.audience.clients)
            for start in range(0, len(clients), _TICKS_AT_ONCE):  # So that no turn waits for all.
                some = clients[start : start + _TICKS_AT_ONCE]
                broadcast(some, "tick", {"ts": self.runtime.clock.now_ms()})
                await trio.lowlevel.checkpoint()


@asynccontextmanager
async def open_hub(runtime: Runtime, credential: Credential) -> AsyncIterator[Hub]:
    hub = Hub(runtime, credential)
    with (
        runtime.listen(hub.relay),
        runtime.listen(Feeds(hub.audience, runtime)),
        runtime.cron.listen(lambda event: broadcast(hub.audience.of_gateway(), "cron", event)),
    ):
        async with open_services() as nursery:
            nursery.start_soon(hub.tick)
            nursery.start_soon(hub.relay.flush_deltas)
            yield hub
