"""The notes on chunks that an unfinished summary has paid for, kept for its next attempt."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from turnkeeper.compaction.chunks import Passage

MAX_SESSIONS = 256


class _Chunk(NamedTuple):
    """Notes, and which passages they cover. The passages themselves may be large."""

    notes: str
    passages: int
    digest: int
    left_chars: int
    """How much of the last of those passages is not covered."""


class FinishedChunks:
    """One session's. A chunk is found by its passages, so the next attempt may cut differently."""

    def __init__(self) -> None:
        self._chunks: dict[Hashable, _Chunk] = {}

    def add(
        self, instructions: str, passages: Sequence[Passage], rest: Sequence[Passage], notes: str
    ) -> None:
        """Keep `notes` on the start of `passages`. `rest` is what `take_chunk` left of them."""
        count = len(passages) - len(rest)
        left_chars = len(rest[0].text) if rest and rest[0] is not passages[count] else 0
        count += bool(left_chars)
        chunk = _Chunk(notes, count, hash(tuple(passages[:count])), left_chars)
        self._chunks[instructions, hash(passages[0])] = chunk

    def find(
        self, instructions: str, passages: Sequence[Passage]
    ) -> tuple[str, Sequence[Passage]] | None:
        """Any notes on the start of `passages`, with the passages that remain."""
        chunk = self._chunks.get((instructions, hash(passages[0])))
        if not chunk or chunk.digest != hash(tuple(passages[: chunk.passages])):
            return None
        last, rest = passages[chunk.passages - 1], passages[chunk.passages :]
        if chunk.left_chars:
            rest = [Passage(last.label, last.text[-chunk.left_chars :], True, True), *rest]
        return chunk.notes, rest

    def clear(self) -> None:
        self._chunks.clear()


class UnfinishedSummaries:
    """Those of a runtime. They outlive an idle actor, and the oldest make room for new ones."""

    def __init__(self) -> None:
        self._sessions: dict[str, FinishedChunks] = {}

    def of(self, key: str) -> FinishedChunks:
        chunks = self._sessions[key] = self._sessions.pop(key, FinishedChunks())
        if len(self._sessions) > MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return chunks

    def forget(self, key: str) -> None:
        self._sessions.pop(key, None)
