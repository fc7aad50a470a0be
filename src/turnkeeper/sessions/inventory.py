"""What a store holds, as maintenance sees it: rows, files, and which files are in use."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec

FileKind = Literal["transcript", "reset", "deleted", "backup", "checkpoint", "sidecar", "other"]
"""`other` files use space, and never go."""

ARCHIVES = ("reset", "deleted", "backup")
_UNREACHABLE = ("reset", "backup")


class StoredRow(msgspec.Struct, frozen=True, gc=False):
    key: str
    data: bytes
    """As stored. The row has changed if this has."""
    session_id: str
    updated_at: int | None
    protected: bool
    transcript: str
    checkpoints: tuple[str, ...] = ()
    """The files that its checkpoints name."""
    earlier_ids: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return len(self.key) + len(self.data)


class StoredFile(msgspec.Struct, frozen=True, gc=False):
    name: str
    kind: FileKind
    size: int
    since: int
    """When it was archived, or else last written."""
    transcript: str
    """The file's own name, its name before it was archived, or a sidecar's transcript."""
    session_id: str | None = None
    owner: str | None = None
    """The session key that it names."""
    parent: str | None = None
    previous: str | None = None
    """The transcript of the same session that it replaced."""
    blank: bool = False
    """Every line is understood, and none holds any conversation."""
    torn: bool = False
    """The line that would name its session is damaged, so it may be anyone's."""


class References:
    """Counts what leads to each file: rows, checkpoints, and the `parentSession` of other files.

    A transcript's sidecars go with it, and so does its archive if it has been deleted.
    """

    def __init__(self, files: Iterable[StoredFile]) -> None:
        self._counts = Counter[str]()
        self._files: dict[str, tuple[StoredFile, ...]] = {}
        for file in files:
            if file.kind not in _UNREACHABLE:
                self._files[file.transcript] = (*self._files.get(file.transcript, ()), file)

    def __contains__(self, file: StoredFile) -> bool:
        return file.kind not in _UNREACHABLE and self._counts[file.transcript] > 0

    def add(self, names: Iterable[str | None]) -> None:
        for name in names:
            while name:
                self._counts[name] += 1
                name = self._parent(name) if self._counts[name] == 1 else None

    def drop(self, names: Iterable[str | None]) -> Iterator[StoredFile]:
        """Undo an `add`, and yield the files that are no longer referenced."""
        for name in names:
            while name:
                self._counts[name] -= 1
                if self._counts[name]:
                    break
                yield from self._files.get(name, ())
                name = self._parent(name)

    def _parent(self, name: str) -> str | None:
        return next((file.parent for file in self._files.get(name, ()) if file.parent), None)


class BudgetStep(msgspec.Struct, frozen=True):
    """How far the disk budget may go in a part of a store: all that goes sooner has gone."""

    rounds: tuple[bool, ...] = (False, True)
    """For each round of removals, whether it takes people's history and sessions."""
    files_until: float = math.inf
    """Files from after this time wait for a later part."""


NOT_YET = BudgetStep(rounds=())
"""The other limits come first."""


class Inventory(msgspec.Struct, frozen=True):
    """A store, or a part of it. A part has every row and file that leads to one of its files."""

    rows: Sequence[StoredRow]
    files: Sequence[StoredFile] = ()
    lent: Sequence[str] = ()
    """Transcripts that other agents' sessions were forked from."""
    other_rows: int = 0
    """How many of the store's rows are left out."""
    other_capped: int = 0
    """How many rows use up the cap, besides those here that may be removed."""
    is_capping: bool = False
    """Whether an earlier part set the cap off, so that it applies down to the cap itself."""
    budget_step: BudgetStep | None = None
    """Set if the store went past its disk budget, and is being freed one part at a time."""
    has_more: bool = False
    """Whether more may be due than this part holds."""

    def references(self) -> References:
        references = References(self.files)
        references.add(self.lent)
        for row in self.rows:
            references.add(names_of(row))
        return references


def names_of(row: StoredRow) -> tuple[str, ...]:
    # The file named after the session id is kept too, in case `sessionFile` is wrong.
    return (row.transcript, f"{row.session_id}.jsonl", *row.checkpoints)
