"""Events between the runtimes that share a storage, so that a client may watch from any.

A runtime is sent only the events that it has subscribed to. `outbox` decides which those are.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import msgspec
import trio

from turnkeeper import jsontext
from turnkeeper.errors import TurnkeeperError
from turnkeeper.runtime.background.cron.service import Cron
from turnkeeper.runtime.background.outbox import CronNews, News, Outbox
from turnkeeper.runtime.services.events import Event, RunEnded, RunParked, RunResumed, TextStreamed
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.storage.ownership import Letter
from turnkeeper.tasks import open_services

logger = logging.getLogger(__name__)

PAUSE_SECONDS = 0.025
UNHEARD_PAUSE_SECONDS = 0.1
"""Between two look-ups of subscribers: if the last found any, and if it did not."""
BYTES_A_SECOND = 2_000_000
"""Past this a runtime's events go less often, so that they cannot swamp the database."""
_LONGEST_PAUSE_SECONDS = 1
_MEETING_SECONDS = 2
"""Runtimes that start together may not know of each other for this long."""

_LIST = msgspec.json.Decoder(list[msgspec.Raw])
_EVENT: msgspec.json.Decoder[News] = msgspec.json.Decoder(News)


class PeerEvents:
    """See `Correspondent`."""

    def __init__(self, supervisor: Supervisor, cron: Cron) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._ownership = self._services.storage.ownership
        self._outbox, self._knows_its_peers = Outbox(), False
        self._idle: trio.CancelScope | None = None
        """Around the sender's wait for an event."""
        if self._services.config.storage.url:
            self._tell_cron = cron._share(lambda event: self._keep(CronNews(event)))
            self._services.events.on_own_event = self._keep

    async def serve(self, on_news: Callable[[str], None]) -> None:
        async with open_services() as nursery:
            nursery.start_soon(self._ownership.serve, on_news, self)
            await trio.sleep(_MEETING_SECONDS)
            self._knows_its_peers = True
            await trio.sleep_forever()

    # Sending

    async def send_and_wait(self) -> None:
        await trio.sleep(await self._send())
        with trio.move_on_at(self._outbox.next_look_at) as self._idle:
            await trio.sleep_forever()
        self._idle = None

    async def send_last(self) -> None:
        await self._send()

    def _keep(self, event: News) -> None:
        if self._ownership.has_peers or not self._knows_its_peers:
            self._outbox.add(event)
            if self._idle:
                self._idle.cancel()

    async def _send(self) -> float:
        """Send what is due. Returns how many seconds to pause after that."""
        now = trio.current_time()
        if not (topics := self._outbox.topics_to_look_up(now, self._ownership.owns)):
            return 0
        stored_time, subscriptions = await self._ownership.subscriptions.of_others(topics)
        letters = [
            Letter(nodes, jsontext.encode(events))
            for nodes, events in self._outbox.letters(now, stored_time, subscriptions)
        ]
        if letters:
            await self._ownership.send(letters)
        earned = sum(len(letter.message) for letter in letters) / BYTES_A_SECOND
        least = PAUSE_SECONDS if subscriptions else UNHEARD_PAUSE_SECONDS
        return min(max(earned, least), _LONGEST_PAUSE_SECONDS)

    # Receiving

    async def receive(self, messages: Sequence[bytes]) -> None:
        events = [event for message in messages for event in _known_events(message)]
        keys = {e.session_key for e in events if not isinstance(e, TextStreamed | CronNews)}
        if keys:
            with suppress(TurnkeeperError):  # An event with an old row is better than none.
                await self._services.storage.read_rows(sorted(keys))  # Listeners look at the row.
        for event in events:
            if isinstance(event, CronNews):
                self._tell_cron(event.event)
            else:
                self._tell_watcher(event)
                self._services.events.repeat(event)

    def _tell_watcher(self, event: Event) -> None:
        """An actor that only watches writes nothing, so this need not wait for its mailbox."""
        if not isinstance(event, TextStreamed | RunParked | RunResumed | RunEnded):
            return
        state = self._supervisor.sessions.get(event.session_key)
        run = state.queue.find(event.run_id) if state and not state.is_owner else None
        if not (state and run) or run.outcome or state.queue.turn:
            return
        if isinstance(event, RunEnded):
            state.queue.hear_of_end(run, event.outcome)
        elif isinstance(event, TextStreamed):
            run.show(event.text)
        else:
            run.show_parked(event if isinstance(event, RunParked) else None)


def _known_events(message: bytes) -> Iterator[News]:
    """During an upgrade, a peer may send kinds that this version does not have."""
    for each in _LIST.decode(message):
        try:
            yield _EVENT.decode(each)
        except msgspec.ValidationError as error:
            logger.debug("An event from another runtime was passed over: %s", error)
