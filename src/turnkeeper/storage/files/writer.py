"""The write lock for other programs: append to a transcript beside a live runtime."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

import trio
from msgspec.structs import replace

from turnkeeper.clock import Clock
from turnkeeper.config.load import write_lock_config
from turnkeeper.config.schema import WriteLockConfig
from turnkeeper.disk import Disk
from turnkeeper.errors import TranscriptRetiredError
from turnkeeper.storage.batches import Lanes, serving
from turnkeeper.storage.files.lock import LockFactory
from turnkeeper.storage.files.transcript import FileTranscript
from turnkeeper.storage.lock_wait import when_unlocked
from turnkeeper.tasks import open_services
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import Message, UserMessage


class TranscriptWriter:
    """A held write lock. If it is lost or runs out, the next append waits to take it again."""

    def __init__(self, transcript: FileTranscript, clock: Clock, config: WriteLockConfig) -> None:
        self._transcript, self._clock, self._config = transcript, clock, config
        self._in_use = trio.Lock()
        self._closed = False

    async def append(self, item: str | Message | Entry) -> Entry:
        """Add to the end of the conversation, and return the entry once it is durable.

        Args:
            item: A user's text, a message or any entry.

        Raises:
            SessionBusyError: The lock was lost, and another writer has kept it.
            TranscriptRetiredError: The session has moved to another file, or the block has ended.
        """
        message = UserMessage(item) if isinstance(item, str) else item
        if isinstance(message, Entry):
            entry = replace(message, id=message.id or self._clock.new_id())
        else:
            message = replace(message, timestamp=message.timestamp or self._clock.now_ms())
            entry = Entry("message", self._clock.new_id(), message=message)
        async with self._in_use:
            if self._closed:
                raise TranscriptRetiredError("This writer's `async with` block has ended.")
            append = partial(self._transcript.append, [entry])
            return (await when_unlocked(append, self._config.acquire_timeout_ms))[0]

    async def _watch(self) -> None:
        longest = self._config.max_hold_ms / 1000
        while True:
            await trio.sleep_until((self._transcript.locked_at or trio.current_time()) + longest)
            async with self._in_use:
                locked_at = self._transcript.locked_at
                if locked_at is not None and trio.current_time() >= locked_at + longest:
                    await self._transcript.release()

    async def _close(self) -> None:
        with trio.CancelScope(shield=True):
            async with self._in_use:
                self._closed = True
                await self._transcript.release()


@asynccontextmanager
async def lock_transcript(
    path: str | os.PathLike[str],
    *,
    acquire_timeout_ms: int | None = None,
    stale_ms: int | None = None,
    max_hold_ms: int | None = None,
    clock: Clock | None = None,
    disk: Disk | None = None,
) -> AsyncIterator[TranscriptWriter]:
    """Hold a transcript's write lock, so that this process can append beside a live runtime.

    The three limits default to the `OPENCLAW_SESSION_WRITE_LOCK_*` variables.

    Args:
        path: The transcript, which is a row's `session_file`.
        acquire_timeout_ms: How long to wait for another holder.
        stale_ms: The age at which another holder's lock is taken from it.
        max_hold_ms: The age at which this lock is released. The next append takes it again.
        clock: The source of wall time and of ids, for tests.
        disk: What does the file operations, for tests.

    Yields:
        The `TranscriptWriter`.

    Raises:
        SessionBusyError: Another writer kept the lock.
        TranscriptRetiredError: The session has moved to another file.
    """
    defaults = write_lock_config(os.environ)
    config = WriteLockConfig(
        defaults.acquire_timeout_ms if acquire_timeout_ms is None else acquire_timeout_ms,
        stale_ms or defaults.stale_ms,
        max_hold_ms or defaults.max_hold_ms,
    )
    clock, lanes = clock or Clock(), Lanes(disk or Disk())
    locks = LockFactory(lanes.disk, clock, config)
    transcript = FileTranscript(os.path.abspath(path), lanes, locks, None, _reaches_the_leaf)  # noqa: ASYNC240
    writer = TranscriptWriter(transcript, clock, config)
    async with serving(*lanes.batchers), open_services() as nursery:
        try:
            await when_unlocked(transcript.lock, config.acquire_timeout_ms)
            nursery.start_soon(writer._watch)
            yield writer
        finally:
            await writer._close()


def _reaches_the_leaf(tail: Sequence[Entry]) -> bool:
    return bool(tail)
