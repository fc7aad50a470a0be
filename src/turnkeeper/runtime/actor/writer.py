"""An actor's hold on its session's transcript."""

from collections.abc import Sequence

import trio

from turnkeeper.errors import InvalidRequestError
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.services.events import EntryStored
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.interface import Transcript
from turnkeeper.transcript.entries import Entry

_SMALL_BYTES = 512 * 1024


class TranscriptWriter:
    """Opens the transcript at its first use, and keeps its context in memory until `close`."""

    def __init__(self, session: SessionView) -> None:
        self._session = session
        self._transcript: Transcript | None = None
        self.opened_for: Row | None = None
        """The row that named the open transcript. The session's row may have changed since."""
        self._without_media: tuple[int, Entry | None] = (0, None)
        """How many entries the context had when it last held no media, and the last of them."""

    @property
    def transcript(self) -> Transcript:
        return self._transcript or self.open(self._session.row)

    @property
    def locked_at(self) -> float | None:
        """When the write lock was taken, by trio's clock; `None` if it is not held."""
        return self._transcript.locked_at if self._transcript else None

    @property
    def holds_attachments(self) -> bool:
        """Whether the context in memory may have megabytes of pictures or PDFs."""
        transcript = self._transcript
        if transcript is None or transcript.size_bytes < _SMALL_BYTES:
            return False
        entries, (count, last) = transcript.context.entries, self._without_media
        has_only_grown = 0 < count <= len(entries) and entries[count - 1] is last
        if any(
            e.message and e.message.has_media for e in entries[count if has_only_grown else 0 :]
        ):
            return True
        self._without_media = len(entries), entries[-1] if entries else None
        return False

    def open(self, row: Row | None) -> Transcript:
        """Open the transcript that `row` names, unless one is open already."""
        if self._transcript is None:
            session = self._session
            if row is None:
                raise InvalidRequestError(f"There is no session {session.key!r}.")
            self._transcript, self.opened_for = session.storage.transcript(session.key, row), row
        return self._transcript

    async def append(
        self, entries: Sequence[Entry], *, sync: bool = True, release: bool = False
    ) -> Sequence[Entry]:
        """As `Transcript.append`, and then tell the listeners of each entry."""
        session, started = self._session, trio.current_time()
        stored = await self.transcript.append(entries, sync=sync, release=release)
        if sync:
            session.services.statistics.transcript_syncs.add_since(started)
        for entry in stored:
            session.publish(EntryStored(session.key, entry))
        return stored

    async def release(self) -> None:
        """Give up the write lock and the open files. The next write takes them again."""
        if self._transcript:
            await self._transcript.release()

    async def close(self) -> None:
        await self.release()
        self.forget()

    def forget(self) -> None:
        """Free the context of a transcript that has been released."""
        self._transcript, self.opened_for, self._without_media = None, None, (0, None)
