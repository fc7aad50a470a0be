"""The events that a gateway sends, as values. Each is encoded once, whatever its audience."""

from turnkeeper.protocol import frames
from turnkeeper.transcript.entries import Entry

EVENTS = (
    "connect.challenge",
    "tick",
    "shutdown",
    "chat",
    "agent",
    "run.parked",
    "sessions.changed",
    "session.message",
    "session.operation",
    "session.tool",
    "cron",
    "delivery",
    "wait",
)
"""Every event's name, for `hello-ok`. docs/protocol.md has a row for each."""


class Event:
    """One event, for any number of callers.

    `entry` is the transcript entry that the payload shows, if any: it decides who may see the
    event. A `numbered` event counts towards its connection's `seq`.
    """

    __slots__ = ("_frame", "entry", "name", "numbered", "payload")

    def __init__(
        self, name: str, payload: object, entry: Entry | None = None, numbered: bool = True
    ) -> None:
        self.name, self.payload, self.entry, self.numbered = name, payload, entry, numbered
        self._frame = b""

    @property
    def frame(self) -> bytes:
        """The encoded frame, with no `seq`."""
        if not self._frame:
            self._frame = frames.event(self.name, self.payload)
        return self._frame
