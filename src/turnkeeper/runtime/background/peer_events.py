"""Events between the runtimes that share a storage, so that a client may watch from any."""

import logging
from collections.abc import Callable, Iterator

import msgspec

from turnkeeper import jsontext
from turnkeeper.runtime.background.cron.reports import CronEvent
from turnkeeper.runtime.background.cron.service import Cron
from turnkeeper.runtime.services.events import (
    Event,
    RowChanged,
    RunEnded,
    RunParked,
    RunResumed,
    TextStreamed,
)
from turnkeeper.runtime.supervision.supervisor import Supervisor

logger = logging.getLogger(__name__)


class _CronNews(msgspec.Struct, frozen=True, tag="CronNews"):
    event: CronEvent


_News = Event | _CronNews

_LIST = msgspec.json.Decoder(list[msgspec.Raw])
_EVENT: msgspec.json.Decoder[_News] = msgspec.json.Decoder(_News)


class PeerEvents:
    def __init__(self, supervisor: Supervisor, cron: Cron) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._ownership = self._services.storage.ownership
        self._unsent: dict[object, _News] = {}
        self._tell_cron = cron._share(lambda event: self._send(_CronNews(event)))

    async def serve(self, on_news: Callable[[str], None]) -> None:
        self._services.events.on_own_event = self._send
        await self._ownership.serve(on_news, self._receive)

    def _send(self, event: _News) -> None:
        if self._ownership.has_peers:
            slot = object()
            if isinstance(event, TextStreamed | RunEnded):
                # Each holds all of the text so far, so only a run's latest is worth sending.
                slot = (event.session_key, event.run_id)
                self._unsent.pop(slot, None)
            self._unsent[slot] = event
            self._ownership.broadcast(self._take_unsent)

    def _take_unsent(self) -> bytes:
        events, self._unsent = list(self._unsent.values()), {}
        return jsontext.encode(events)

    async def _receive(self, message: bytes) -> None:
        events = list(_known_events(message))
        if any(isinstance(event, RowChanged | RunEnded) for event in events):
            await self._services.storage.refresh()  # Listeners look at the row.
        for event in events:
            if isinstance(event, TextStreamed | RunParked | RunResumed | RunEnded):
                self._tell_watcher(event)
            if isinstance(event, _CronNews):
                self._tell_cron(event.event)
            else:
                self._services.events.repeat(event)

    def _tell_watcher(self, event: TextStreamed | RunParked | RunResumed | RunEnded) -> None:
        """An actor that only watches writes nothing, so this need not wait for its mailbox."""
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


def _known_events(message: bytes) -> Iterator[_News]:
    """During an upgrade, a peer may send kinds that this version does not have."""
    for each in _LIST.decode(message):
        try:
            yield _EVENT.decode(each)
        except msgspec.ValidationError as error:
            logger.debug("An event from another runtime was passed over: %s", error)
