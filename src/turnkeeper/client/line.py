"""The task that keeps a client connected, and hands each frame to whoever waits for it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import trio
from trio_websocket import ConnectionClosed

from turnkeeper.client.backoff import Backoff
from turnkeeper.client.errors import NoAnswerError
from turnkeeper.client.exchange import Exchange
from turnkeeper.client.feed import Feed
from turnkeeper.client.link import GOODBYE_SECONDS, Dialling, Link, open_link
from turnkeeper.client.payloads import Hello
from turnkeeper.client.runs import Mirrors
from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.protocol.frames import EventFrame
from turnkeeper.tasks import open_services


class Line:
    def __init__(self, dialling: Dialling, nursery: trio.Nursery) -> None:
        self.dialling = dialling
        self.hello = Hello()
        self.exchange = Exchange()
        self.mirrors = Mirrors(self.exchange, nursery)
        self._feeds: list[Feed] = []
        self._talking: trio.CancelScope | None = None
        self._ended = trio.Event()

    async def serve(self, task_status: trio.TaskStatus[None]) -> None:
        """Stay connected. Only a failed first attempt raises: later errors go to the waiters."""
        backoff, started = Backoff(self.dialling), False
        why: TurnkeeperError = NoAnswerError("The client has been closed.")
        try:
            while True:
                try:
                    async with open_link(self.dialling) as link:
                        self.hello = link.hello
                        self.exchange.max_frame_bytes = link.hello.policy.max_payload
                        backoff.connected()
                        if not started:
                            started = True
                            task_status.started()
                        return await self._talk(link)
                except UnavailableError as error:
                    if not started:
                        raise
                    self.exchange.lost(error)
                    self.mirrors.lost(error)
                    await backoff.wait(error)
        except TurnkeeperError as error:
            if not started:
                raise
            why = error
        finally:
            self.exchange.close(why)
            self.mirrors.lost(why)
            for feed in self._feeds:
                feed.fail(why)
            self._ended.set()

    async def hang_up(self) -> None:
        """Close the connection properly, if there is one."""
        if self._talking:
            self._talking.cancel()
            with trio.move_on_after(GOODBYE_SECONDS):
                await self._ended.wait()

    @contextmanager
    def feed(self, names: Collection[str]) -> Iterator[Feed]:
        self.exchange.check_open()
        self._feeds.append(feed := Feed(names))
        try:
            yield feed
        finally:
            self._feeds.remove(feed)

    async def _talk(self, link: Link) -> None:
        """Send requests and pass on frames until `hang_up` is called or the link fails."""

        async def write() -> None:
            with suppress(ConnectionClosed):  # The reading loop raises it, after the last frame.
                while True:
                    await link.send(await self.exchange.next_frame())

        try:
            async with open_services() as nursery:
                self._talking = nursery.cancel_scope
                nursery.start_soon(write)
                while True:
                    frame = await link.receive()
                    if isinstance(frame, EventFrame):
                        self._on_event(frame)
                    else:
                        self.exchange.answered(frame)
        finally:
            self._talking = None

    def _on_event(self, frame: EventFrame) -> None:
        self.mirrors.on_event(frame)
        for feed in self._feeds:
            feed.put(frame)
