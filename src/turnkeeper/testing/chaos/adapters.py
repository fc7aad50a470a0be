"""The channel adapters of a trial of two nodes. Each node reads deliveries, and notices of waits.

An adapter is slow to confirm, at times takes several items before it does, and at times leaves
without confirming. So faults find items that a node has taken.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.waits import Wait
from turnkeeper.runtime.handles.deliveries import Deliveries
from turnkeeper.runtime.handles.waits import Notices
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.storage.sql.deliveries import Delivery
from turnkeeper.testing.chaos.checker.handouts import Handout
from turnkeeper.testing.chaos.checker.ledger import Call
from turnkeeper.testing.chaos.clients import Clients, UnheardError
from turnkeeper.testing.chaos.stage import Node, Stage

_FILTERS = ((None, None), ("slack", None), ("Slack", ""))
"""Each lets every chat of a trial through."""


class Adapter:
    def __init__(self, stage: Stage, node: Node, runtime: Runtime, clients: Clients) -> None:
        self._stage, self._node, self._runtime, self._clients = stage, node, runtime, clients
        self._ledger, self._random = stage.ledger, stage.random

    def start(self) -> None:
        runtime, (channel, account) = self._runtime, self._random.choice(_FILTERS)
        self._clients.start(lambda _: self._keep(lambda: runtime.deliveries(channel, account)))
        if self._stage.settings.wait_seconds:
            self._clients.start(lambda _: self._keep(runtime.waits.notices))

    async def _keep(self, new_reader: Callable[[], Deliveries | Notices]) -> None:
        while self._node.is_up:
            reader, taken = new_reader(), list[Call]()
            with suppress(TurnkeeperError, UnheardError):
                await self._read(reader, taken)
            for call in taken:
                self._ledger.tell(call, call.result)
            reader._reader.close()
            await trio.sleep(self._random.uniform(0, 3))

    async def _read(self, reader: Deliveries | Notices, taken: list[Call]) -> None:
        """Returns when the adapter leaves. Then `taken` has what it has not confirmed."""
        confirmations: list[Callable[[], Awaitable[object]]] = []
        while True:
            with trio.move_on_after(0.5 if taken else float("inf")):
                item: Delivery | Wait = await anext(reader)
                if not self._node.is_up:
                    return
                taken.append(self._note(item))
                confirmations.append(self._confirmation(item))
                if self._happens(0.3):
                    continue
            if self._happens(0.3):
                await trio.sleep(self._random.uniform(0, 7))
            if self._happens(0.1):
                return
            while taken:
                self._ledger.tell(taken[0], taken[0].result)
                del taken[0]
                await confirmations.pop(0)()

    def _happens(self, chance: float) -> bool:
        return not self._stage.is_calm and self._random.random() < chance

    def _note(self, item: Delivery | Wait) -> Call:
        chat = item.route.peer if isinstance(item, Delivery) else item.id
        if isinstance(item, Delivery):
            self._clients.note_delivery(item)
        steady = [node.process.pid for node in self._stage.nodes if node.is_steady]
        call = self._ledger.ask("handout", item.session_key, item.id)
        call.result = Handout(self._node.process.pid, chat, steady)
        return call

    def _confirmation(self, item: Delivery | Wait) -> Callable[[], Awaitable[object]]:
        if isinstance(item, Delivery):
            return lambda: self._clients.confirm(item)
        return lambda: self._runtime.waits.confirm(item)
