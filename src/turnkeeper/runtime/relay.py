"""Events between the runtimes that share a storage, so that a client may watch from any."""

from collections.abc import Callable

import msgspec

from turnkeeper import jsontext
from turnkeeper.runtime.events import EntryStored, Event, RowChanged, RunEnded, TextStreamed
from turnkeeper.runtime.standing import hear_of_end
from turnkeeper.runtime.supervisor import Supervisor

_EVENTS = msgspec.json.Decoder(list[Event])


class Relay:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._ownership = self._services.storage.ownership
        self._unsent: dict[object, Event] = {}

    async def serve(self, on_news: Callable[[str], None]) -> None:
        self._services.events.on_own_event = self._send
        await self._ownership.serve(on_news, self._receive)

    def _send(self, event: Event) -> None:
        if self._ownership.has_peers:
            # Each holds all of the text so far, so only a run's latest is worth sending.
            slot = (event.session_key, event.run_id) if type(event) is TextStreamed else object()
            self._unsent.pop(slot, None)
            self._unsent[slot] = event
            self._ownership.broadcast(self._take_unsent)

    def _take_unsent(self) -> bytes:
        events, self._unsent = list(self._unsent.values()), {}
        return jsontext.encode(events)

    async def _receive(self, message: bytes) -> None:
        events = _EVENTS.decode(message)
        if any(isinstance(event, RowChanged | RunEnded | EntryStored) for event in events):
            await self._services.storage.refresh()  # Listeners look at the row.
        for event in events:
            state = self._supervisor.sessions.get(event.session_key)
            if state and not state.is_owner and isinstance(event, TextStreamed | RunEnded):
                for run in (run for run in state.unended if run.id == event.run_id):
                    if isinstance(event, RunEnded):
                        hear_of_end(state, run, event.outcome)
                    else:
                        run.show(event.text)
            self._services.events.repeat(event)
