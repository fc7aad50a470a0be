"""A transcript in the database, as its writer sees it. To own the session is to hold its lock."""

import os
from collections.abc import Sequence
from contextlib import suppress

from turnkeeper.clock import Clock
from turnkeeper.errors import SessionBusyError
from turnkeeper.storage.files.reading import read_tail, report_damage
from turnkeeper.storage.lines import Lines, Opening, appended, may_change_branch, start_of_append
from turnkeeper.storage.postgres.node import Node
from turnkeeper.storage.postgres.reader import PieceReader
from turnkeeper.storage.postgres.steps import Piece, Step
from turnkeeper.transcript.context import Context, covers_context
from turnkeeper.transcript.entries import Entry


class DatabaseTranscript:
    """See `Transcript`."""

    locked_at = None  # A lease is renewed, so it needs no watchdog.

    def __init__(
        self, key: str, path: str, node: Node, reader: PieceReader, clock: Clock, opening: Opening
    ) -> None:
        self._key, self._path, self.name = key, path, os.path.basename(path)
        self._node, self._reader, self._clock, self._opening = node, reader, clock, opening
        self.context = Context()
        self.size_bytes = 0
        self._ends_mid_line = False
        self._tenure: object = None

    async def lock(self) -> None:
        if not self._node.owns(self._key):
            raise SessionBusyError("The session is busy: another gateway is at work on it.", None)
        if (tenure := self._node.tenure(self._key)) is not self._tenure:
            await self._reader.run(self._reload)
            self._tenure = tenure

    async def append(
        self, entries: Sequence[Entry], *, sync: bool = True, release: bool = False
    ) -> Sequence[Entry]:
        await self.lock()
        if not entries:
            return ()
        lines = self._lines(entries)
        await self._node.take(Step(key=self._key, pieces=[self._piece(lines)]))
        self.context = self.context.extended(lines.entries)
        self.size_bytes += len(lines.data)
        self._ends_mid_line = False
        if may_change_branch(entries):
            self._tenure = None
        return lines.entries[-len(entries) :]

    async def release(self) -> None:
        pass

    def last_piece(self, entry: Entry) -> Piece:
        """For the transaction that moves the session to another transcript."""
        return self._piece(self._lines([entry]))

    def _lines(self, entries: Sequence[Entry]) -> Lines:
        start = start_of_append(self.size_bytes, self._ends_mid_line, self._opening)
        return appended(start, entries, self.context.leaf_id, self._clock.now_ms())

    def _piece(self, lines: Lines) -> Piece:
        return Piece(self.name, self.size_bytes, self._clock.now_ms(), lines.data)

    def _reload(self) -> None:
        reader, context, size, last = self._reader, Context(), 0, b"\n"
        with suppress(FileNotFoundError), reader.opened(self._path, "read") as fd:
            if (stamp := reader.stamp(fd)) and (size := stamp.size):
                branch, damaged = read_tail(reader, fd, size, covers_context)
                report_damage(self._path, branch, damaged)
                context, last = Context.of(branch.entries), reader.read_at(fd, size - 1, 1)
        self.context, self.size_bytes, self._ends_mid_line = context, size, last != b"\n"
