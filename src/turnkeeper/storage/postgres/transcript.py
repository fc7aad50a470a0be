"""A transcript in the database, as its writer sees it.

- Owning the session is holding its write lock, and each append is fenced (see `writes`).
- The context in memory is valid for one version of the session's transcripts. That version is
  forgotten before each append, so after a failed one the transcript is read again. An empty write
  then passes the fence, because what was read may be from a node that has taken over meanwhile.
"""

from collections.abc import Sequence

from turnkeeper.clock import Clock
from turnkeeper.errors import SessionBusyError
from turnkeeper.storage.format.lines import (
    Lines,
    Opening,
    appended,
    may_change_branch,
    start_of_append,
)
from turnkeeper.storage.format.reader import read_tail, report_damage
from turnkeeper.storage.postgres.chunks import Append, new_transcript_id
from turnkeeper.storage.postgres.node import ClusterNode
from turnkeeper.storage.postgres.reader import ChunkReader
from turnkeeper.storage.postgres.writes import SessionWrite
from turnkeeper.transcript.context import Context, covers_context
from turnkeeper.transcript.entries import Entry


class DatabaseTranscript:
    """See `Transcript`."""

    locked_at = None  # A lease is renewed, so it needs no watchdog.

    def __init__(
        self,
        key: str,
        path: str,
        node: ClusterNode,
        reader: ChunkReader,
        clock: Clock,
        opening: Opening,
    ) -> None:
        self._key, self._path = key, path
        self.folder, _, self.name = reader.stored_as(path).rpartition("/")
        self._node, self._reader, self._clock, self._opening = node, reader, clock, opening
        self.context = Context()
        self.size_bytes = 0
        self._id = 0
        self._ends_mid_line = self._is_unsynced = False
        self._version: int | None = None
        """That of the session's transcripts when this was last known to be up to date."""

    async def lock(self) -> None:
        if not self._node.owns(self._key):
            raise SessionBusyError("The session is busy: another gateway is at work on it.", None)
        if (version := self._node.transcript_version(self._key)) != self._version:
            was_in_doubt = self._version is None and bool(self._id)
            await self._reader.run(self._reload)
            if was_in_doubt:
                await self._node.commit(SessionWrite(key=self._key, sync=False))
            self._version = version

    async def append(
        self, entries: Sequence[Entry], *, sync: bool = True, release: bool = False
    ) -> Sequence[Entry]:
        await self.lock()
        if not entries:
            if sync and self._is_unsynced:
                await self._node.commit(SessionWrite(key=self._key))
                self._is_unsynced = False
            return ()
        lines, self._version = self._lines(entries), None
        write = SessionWrite(key=self._key, appends=[self._append_of(lines)], sync=sync)
        result = await self._node.commit(write)
        self.context = self.context.extended(lines.entries)
        self.size_bytes += len(lines.data)
        self._ends_mid_line, self._is_unsynced = False, not sync
        self._version = None if may_change_branch(entries) else result.transcript_version
        return lines.entries[-len(entries) :]

    async def release(self) -> None:
        pass

    def last_append(self, entry: Entry) -> Append:
        """For the transaction that moves the session to another transcript."""
        self._version = None
        return self._append_of(self._lines([entry]))

    def _lines(self, entries: Sequence[Entry]) -> Lines:
        start = start_of_append(self.size_bytes, self._ends_mid_line, self._opening)
        return appended(start, entries, self.context.leaf_id, self._clock.now_ms())

    def _append_of(self, lines: Lines) -> Append:
        is_new, self._id = not self._id, self._id or new_transcript_id()
        now_ms = self._clock.now_ms()
        return Append(self._id, self.folder, self.name, self.size_bytes, now_ms, lines.data, is_new)

    def _reload(self) -> None:
        reader, context, last = self._reader, Context(), b"\n"
        fd, size, _ = reader.stamp(self._path) or (0, 0, 0)
        if size:
            branch, damaged = read_tail(reader, fd, size, covers_context)
            report_damage(self._path, branch, damaged)
            context, last = Context.of(branch.entries), reader.read_at(fd, size - 1, 1)
        self._id, self.size_bytes = fd, size
        self.context, self._ends_mid_line = context, last != b"\n"
