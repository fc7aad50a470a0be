"""What all the connections of one gateway share."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import trio

from turnkeeper.access.auth import Doorman
from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.gateway.feeds import Feeds
from turnkeeper.gateway.run_events import Relay
from turnkeeper.gateway.subscriptions import Audience, Client, Feed, broadcast
from turnkeeper.gateway.wire import Code
from turnkeeper.protocol.discovery import Credential
from turnkeeper.protocol.frames import TICK_SECONDS
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.tasks import open_services

logger = logging.getLogger(__name__)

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
    "delivery",
)

MAX_FEEDS_PER_CLIENT = 1000
TOKEN_CHECK_SECONDS = 5
_TICKS_AT_ONCE = 50


class Hub:
    def __init__(self, runtime: Runtime, credential: Credential) -> None:
        self.runtime = runtime
        self.doorman = Doorman(credential, runtime.config.gateway)
        self.audience = Audience()
        self.relay = Relay(self.audience, runtime.clock)
        self.nursery: trio.Nursery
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

    def start_feed(self, client: Client, name: object, work: Callable[[], Awaitable[None]]) -> None:
        client.stop_feed(name)
        if len(client.feeds) >= MAX_FEEDS_PER_CLIENT:
            raise InvalidRequestError(
                f"A connection follows at most {MAX_FEEDS_PER_CLIENT:,} feeds."
            )
        if client not in self.audience.clients:  # It went while its request was being answered.
            return
        feed = client.feeds[name] = Feed()

        async def run() -> None:
            with feed.scope:
                try:
                    await work()
                except Exception as error:  # The client resumes, or is then told why it cannot.
                    logger.warning("A subscription failed: %r", error)
                    client.wire.close(Code.RESTART, "a subscription failed")

        self.nursery.start_soon(run)

    async def dismiss_lapsed_guests(self) -> None:
        """Close the connections whose token has expired, or was revoked through any gateway."""
        guests = [(c, c.grant.token) for c in self.audience.clients if c.grant.token]
        if not guests:
            return
        ids = sorted({token.id for _, token in guests})
        existing = set(ids)
        with suppress(TurnkeeperError):
            existing = await self.runtime.storage.tokens.existing(ids)
        for client, token in guests:
            if token.id not in existing or not token.is_valid(self.runtime.clock.now_ms()):
                client.wire.close(Code.POLICY, "unauthorized: the token has expired or was revoked")

    async def watch_guests(self) -> None:
        while True:
            await trio.sleep(TOKEN_CHECK_SECONDS)
            await self.dismiss_lapsed_guests()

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
            hub.nursery = nursery
            nursery.start_soon(hub.tick)
            nursery.start_soon(hub.watch_guests)
            nursery.start_soon(hub.relay.flush_deltas)
            yield hub
