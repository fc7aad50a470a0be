"""Copying everything between a state directory and a database. All of this blocks.

The target may hold nothing but exact copies of the source's parts, and each part arrives whole or
not at all. So a migration that was cut short can be run again, and none overwrites anything.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from turnkeeper.errors import InvalidRequestError, StorageError

Record = Sequence[Any]
"""Of a file or a note, `(time, bytes)`; of rows, `(key, bytes)`; of a table, its columns."""

OnProgress = Callable[[str, int, int], None]
"""Called with the stage, how many of its parts are done, and how many it has."""


class Part(NamedTuple):
    kind: Literal["file", "note", "rows", "table"]
    """The kinds sort in the order of copying, so a transcript arrives before its row."""
    place: str
    """A folder, an agent or a table."""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.place}/{self.name}" if self.name else f"the {self.kind} of {self.place}"

    @property
    def is_in_a_workspace(self) -> bool:
        """A workspace may be outside the state directory, and so outlast a move."""
        return self.kind == "note" and self.place.startswith("workspace:")


_ADDRESSES = Part("table", "answered_addresses")
"""Even an empty store gets this part when it is upgraded from version 1, so it is not data."""


class Side(Protocol):
    name: str

    def parts(self) -> Iterable[Part]:
        """Every part that this side holds. Empty stores and tables are left out."""

    def read(self, part: Part) -> Iterator[Record]: ...

    def write(self, part: Part, records: Iterable[Record]) -> None: ...

    def clear(self, table: str) -> None: ...

    def finish(self) -> None: ...


class Migrated(msgspec.Struct, rename="camel"):
    source: str
    target: str
    sessions: int
    transcripts: int
    """With the archives."""
    notes: int
    tables: dict[str, int]
    already_there: bool
    left_behind: Sequence[str] = ()
    """Files in the sessions folders that are no transcript, or are links."""


def copy_all(source: Side, target: Side, on_progress: OnProgress) -> Migrated:
    parts, there = sorted(source.parts()), {p for p in target.parts() if not p.is_in_a_workspace}
    if not set(parts) - {_ADDRESSES}:
        raise InvalidRequestError(f"There is nothing in {source.name} to migrate.")
    if there == {_ADDRESSES}:
        target.clear(there.pop().place)
    if unexpected := there - set(parts):
        raise _not_empty(target, min(unexpected))

    def each(stage: str, some: Sequence[Part]) -> Iterator[Part]:
        for done, part in enumerate(some, 1):
            yield part
            on_progress(stage, done, len(some))

    known = [part for part in parts if part in there or part.is_in_a_workspace]
    present = {part for part in each("Comparing", known) if _is_there(source, target, part)}
    missing = [part for part in parts if part not in present]
    for part in each("Copying", missing):
        # Agents can share a workspace, so one's note may have arrived as another's.
        if not (part.is_in_a_workspace and _is_there(source, target, part)):
            target.write(part, source.read(part))
    if missing:
        target.finish()

    counts = Counter[Part]()
    for part in each("Verifying", parts):
        digest, counts[part] = _digest(part, source)
        if digest != _digest(part, target)[0]:
            raise StorageError(f"The copy of {part} differs. Is something writing to it?")
    kinds = Counter(part.kind for part in parts)
    return Migrated(
        source.name,
        target.name,
        sessions=sum(counts[part] for part in parts if part.kind == "rows"),
        transcripts=kinds["file"],
        notes=kinds["note"],
        tables={part.place: counts[part] for part in parts if part.kind == "table"},
        already_there=not missing,
    )


def _is_there(source: Side, target: Side, part: Part) -> bool:
    """Whether the target has this part already. Raises if it has a different version.

    A workspace note that the source has only added to may be replaced, so it gives `False`.
    """
    if part.is_in_a_workspace:
        new, old = (b"".join(data for _, data in side.read(part)) for side in (source, target))
        if new.startswith(old):
            return new == old
    elif _digest(part, source)[0] == _digest(part, target)[0]:
        return True
    raise _not_empty(target, part)


def _digest(part: Part, side: Side) -> tuple[int, int]:
    """A part's digest and its number of records. Order counts only in a file or a note."""
    whole, summed, count = hashlib.sha256(), 0, 0
    for record in side.read(part):
        if part.kind in ("file", "note"):
            whole.update(record[1])
        else:
            summed += int.from_bytes(hashlib.sha256(msgspec.msgpack.encode(record)).digest())
        count += 1
    return summed + int.from_bytes(whole.digest()), count


def _not_empty(target: Side, part: Part) -> InvalidRequestError:
    return InvalidRequestError(
        f"{target.name} is not empty: it has its own version of {part}. Nothing was overwritten."
    )
