"""Items that are handed to readers until one confirms them: deliveries, and notices of waits."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from turnkeeper.storage.sql.connection import Transact, query

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Backlog(NamedTuple, Generic[T]):
    """The unconfirmed rows of one table that a reader wants. The oldest has the lowest `number`."""

    table: str
    condition: str
    """SQL that holds for those rows. It names columns without their table."""
    values: Callable[[], Sequence[object]]
    """The parameters of `condition`, as of now."""
    columns: str
    item_of: Callable[..., T]
    """Makes an item of the `columns` of a row."""
    ordered_by: str
    """A column. Rows that have the same value in it are never with two runtimes at once."""
    read_ahead: int
    """How many rows a sole runtime reads at once. They may be out of date when handed out."""


class BacklogReader(Protocol[T_co]):
    is_shared: bool
    """Whether other runtimes may add, take and free items. No event is sure to tell of that."""

    async def take(self) -> T_co | None:
        """The oldest item that this reader may have and has not had. `None` if there is none."""

    def close(self) -> None:
        """Let other runtimes' readers have what this one took and nobody confirmed."""


class SoleReader(Generic[T]):
    """A `BacklogReader` for a store with one runtime, whose rows commit in the order of number.

    Several tasks may take from it at once, and each item goes to one of them.
    """

    is_shared = False

    def __init__(self, transact: Transact, backlog: Backlog[T]) -> None:
        self._transact, self._backlog = transact, backlog
        self._after = 0
        """The number of the last row that was read."""
        self._rows = deque[Any]()

    async def take(self) -> T | None:
        backlog = self._backlog
        while not self._rows:
            statement = f"""SELECT number, {backlog.columns} FROM {backlog.table}
            WHERE number > ? AND {backlog.condition} ORDER BY number LIMIT {backlog.read_ahead}"""
            found = await query(self._transact, statement, self._after, *backlog.values())
            if not (found or self._rows):
                return None
            for number, *row in found:
                if number > self._after:  # Or another task has read it meanwhile.
                    self._after = number
                    self._rows.append(row)
        return backlog.item_of(*self._rows.popleft())

    def close(self) -> None:
        pass
