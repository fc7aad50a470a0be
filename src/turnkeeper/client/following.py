"""A session's stored messages, each once, whatever happens to the connection.

A follower has a connection of its own. So nothing on it is older than its subscription, and a
slow reader holds back only itself: if the gateway drops it, it resumes from where it was.
"""

from collections.abc import AsyncIterator

import trio
from msgspec.structs import replace

from turnkeeper.client.backoff import Backoff
from turnkeeper.client.errors import error_of
from turnkeeper.client.link import Dialling, Link, open_link
from turnkeeper.client.payloads import Message, MessageEvent, read
from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.protocol import frames


class Follower(AsyncIterator[Message]):
    def __init__(self, dialling: Dialling, key: str, after: str) -> None:
        self._dialling = replace(dialling, caps=[frames.SESSION_SCOPED_EVENTS])
        self._key, self._after = key, after
        self._backoff = Backoff(dialling)
        self._give, self._take = trio.open_memory_channel[Message | TurnkeeperError](0)

    async def __anext__(self) -> Message:
        if isinstance(taken := await anext(self._take), TurnkeeperError):
            raise taken
        return taken

    async def serve(self) -> None:
        with self._give:
            try:
                while True:
                    try:
                        async with open_link(self._dialling) as link:
                            await self._follow(link)
                    except UnavailableError as error:
                        await self._backoff.wait(error)
            except TurnkeeperError as error:
                await self._give.send(error)

    async def _follow(self, link: Link) -> None:
        params = {"key": self._key, "after": self._after}
        await link.send(frames.request("1", "sessions.messages.subscribe", params))
        while True:
            frame = await link.receive()
            if isinstance(frame, frames.ResponseFrame):
                if not frame.ok:
                    raise error_of(frame.error)
                self._backoff.connected()
            elif frame.event == "session.message":
                event = read(frame.payload, MessageEvent)
                stored = replace(event.message.stored, id=event.message_id)
                await self._give.send(replace(event.message, stored=stored))
                self._after = event.message_id
