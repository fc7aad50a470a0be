"""A WebSocket client that has been let in, as the method table sees it."""

from collections.abc import Collection

from turnkeeper.access.grant import Grant
from turnkeeper.gateway.wire import Code, Wire
from turnkeeper.methods.caller import Caller
from turnkeeper.protocol import frames
from turnkeeper.protocol.events import Event


class Connection(Caller):
    def __init__(self, wire: Wire, grant: Grant, caps: Collection[str]) -> None:
        super().__init__(grant, caps)
        self.wire = wire
        self._seq = 0

    def deliver(self, event: Event) -> None:
        if event.numbered:
            self._seq += 1
            self.wire.send(frames.numbered(event.frame, self._seq))
        else:
            self.wire.send(event.frame)

    def disconnect(self, reason: str, *, may_return: bool) -> None:
        self.wire.close(Code.RESTART if may_return else Code.POLICY, reason)

    @property
    def backlog_bytes(self) -> int:
        return self.wire.backlog_bytes
