"""What the runtime needs of a backend, split by role. `Storage` joins the roles.

- A write is durable when its method returns, unless the method says otherwise.
- All writes for one session key come from that session's actor, one at a time.
- An error in one caller's request fails only that request, even where requests share a commit.
- A backend raises `UnavailableError` where a retry may succeed, and `StorageError` otherwise.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.runs.record import RunRecord
from turnkeeper.sessions.inventory import Inventory, StoredFile, StoredRow
from turnkeeper.sessions.limits import Limits
from turnkeeper.sessions.listing import Listed, Listing, Query
from turnkeeper.sessions.maintenance import Occasion
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.reader import Enough
from turnkeeper.storage.ownership import Ownership
from turnkeeper.storage.sql.backlogs import Backlog, BacklogReader
from turnkeeper.storage.sql.children import Children
from turnkeeper.storage.sql.cron import CronTables
from turnkeeper.storage.sql.deliveries import Outbox
from turnkeeper.storage.sql.links import Links
from turnkeeper.storage.sql.tokens import Tokens
from turnkeeper.storage.sql.usage import Ledger
from turnkeeper.storage.sql.waits import WaitTable
from turnkeeper.storage.steady_clock import SteadyClock
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry, Header
from turnkeeper.transcript.history import History, Location, Past
from turnkeeper.transcript.recall import Hit
from turnkeeper.transcript.tree import Branch

if TYPE_CHECKING:
    from turnkeeper.storage.search import SearchIndex

T = TypeVar("T")

Retirement = Literal["reset", "rotated", "deleted"]

RowsByKey = dict[str, bytes | None]
"""Rows as stored. `None` is a session that is gone."""


class Transcript(Protocol):
    """One writer's hold on one transcript. Only one task at a time may use it.

    Whatever needs the write lock takes it, or raises `SessionBusyError` without waiting.
    """

    @property
    def context(self) -> Context:
        """As of the last `lock` or `append`."""

    @property
    def size_bytes(self) -> int: ...

    @property
    def locked_at(self) -> float | None:
        """When the lock was taken, by trio's clock; `None` if it is not held."""

    async def lock(self) -> None:
        """Take the lock, and read what others have appended."""

    async def append(
        self, entries: Sequence[Entry], *, sync: bool = True, release: bool = False
    ) -> Sequence[Entry]:
        """Add entries after the leaf, and return them as stored. A failed append can be repeated.

        With `sync`, they and all earlier ones are durable on return.
        """

    async def release(self) -> None: ...


class Notes(Protocol):
    """The memory notes that one session may use. A name is a date, such as `2027-01-02`."""

    async def append(self, name: str, text: str) -> None:
        """Add `text`, on a line of its own. Nothing is ever overwritten."""

    async def read(self) -> Mapping[str, str]:
        """Every note by name, oldest first."""


class Survey(Protocol):
    """What maintenance needs to know of one agent's storage. None of it holds up the loop."""

    @property
    def location(self) -> str: ...

    async def off_loop(self, job: Callable[[], T]) -> T: ...

    async def due(self, limits: Limits, occasion: Occasion, with_files: bool) -> Inventory:
        """At least the rows, and if asked the files, that the limits may remove.

        If it `has_more`, apply the plan and ask this survey again.
        """

    async def count_capped(self, limits: Limits) -> int | None:
        """About how many rows use up the cap. `None` if the runtime is to count its writes."""

    async def rows_naming(self, names: Collection[str]) -> Sequence[StoredRow]:
        """At least the rows that name any of these transcripts, as they are now."""

    async def around(self, key: str, row: Row | None) -> Inventory:
        """At least the files that may be this session's, and all that leads to them."""

    async def keys_starting(self, prefixes: Collection[str]) -> set[str]:
        """At least the keys with one of these prefixes that a row has, or that a file names."""

    async def files(self) -> Sequence[StoredFile]:
        """Every file."""

    async def has_transcript(self, row: StoredRow) -> bool: ...

    async def used_bytes(self) -> int:
        """The size of `files`, without reading them."""

    async def oldest_archive(self) -> int | None:
        """When the oldest archive was archived; `None` if there is none."""

    async def remove(self, files: Sequence[StoredFile], retired: Collection[str]) -> None:
        """Delete `files`. Those named in `retired` were archived after the survey found them."""


class Erasure(Protocol):
    """Call `find`, remove the row, then call `finish`. If that is cut short, do it all again."""

    @property
    def forks(self) -> Collection[str]: ...

    @property
    def unattributed(self) -> Sequence[str]: ...

    async def find(self) -> None: ...

    async def finish(self) -> int:
        """Returns how many files were removed."""


class Unindexed(Protocol):
    """Which sessions the index of all sessions has yet to read. A `backlog` is what is in hand."""

    @property
    def has_more(self) -> bool:
        """Whether there were too many for the last `due` or `more` to give at once."""

    async def due(self, backlog: RowsByKey, is_building: bool) -> RowsByKey:
        """Those whose rows are neither indexed nor in `backlog` as they are now, oldest first."""

    async def more(self) -> RowsByKey:
        """The next ones. Ask once those that were given are indexed."""

    async def left(self, backlog: RowsByKey) -> int:
        """How many are in `backlog`, or are still to come from `more`."""

    async def recent(self, count: int) -> RowsByKey:
        """Each agent's first `count` sessions of a listing, in reverse."""

    async def rows_now(self, keys: Collection[str]) -> RowsByKey:
        """These sessions' rows. Indexing reads every row, so they are not cached."""

    def has_indexed(self, key: str, data: bytes | None) -> bool:
        """Whether the session is known to have been indexed with this row."""

    async def note_indexed(self, rows: Mapping[str, bytes | None]) -> None: ...

    def to_audit(self) -> Collection[str]:
        """The sessions whose files another program may have changed."""


class Rows(Protocol):
    """Sessions' rows. They are written by `Runs` and `Transcripts.move`.

    A backend need not hold every row. The methods that do not wait answer from memory, and only
    for a session that has an actor here or has just been refreshed.
    """

    on_edited: Callable[[Collection[str]], None]
    """Called with the keys of rows that were changed or deleted from outside."""

    async def refresh(self, agent_id: str | None = None) -> None:
        """Have the queries below notice changes that were made from outside."""

    async def refresh_row(self, key: str) -> None:
        """Bring one session's `row` and `row_json` up to date."""

    async def read_row(self, key: str) -> Row | None:
        """Refresh the session, and return its `row`."""

    async def read_rows(self, keys: Collection[str]) -> dict[str, bytes]:
        """Refresh these sessions, and return the `row_json` of each that has a row."""

    def row(self, key: str) -> Row | None:
        """The session's row as of its last refresh or commit; `None` if it has none."""

    def own_row(self, key: str) -> Row | None:
        """The row as this runtime's actor last read or wrote it.

        Only the fields that differ from this one are saved, so another node's changes survive.
        """

    def row_json(self, key: str) -> bytes | None:
        """The row as it is stored, including the fields that Turnkeeper does not know."""

    async def select(self, query: Query) -> Listing:
        """One page of the rows that match `query`."""

    async def row_counts(self) -> dict[str, int]:
        """How many rows each agent has, archived ones included. One with none may be left out."""

    async def keys_matching(self, agent_id: str, pattern: str) -> list[str]:
        """The keys of an agent's rows that match `pattern`, where `*` is any text, in order."""

    async def rows_below(self, keys: Collection[str]) -> Sequence[Listed]:
        """The rows, archived or not, that were spawned by or forked from any of these sessions."""

    async def label_holder(self, agent_id: str, label: str) -> str | None:
        """The key that has this label, if any has."""

    def label_owner(self, agent_id: str, label: str) -> str | None:
        """The key that has this label, or is committing it. `None` if only a commit can tell."""

    def located(self, key: str, row: Row) -> Row:
        """`row` with `session_file` saying where its transcript is here."""

    async def foreign_locks(self, keys: Sequence[str]) -> dict[str, int]:
        """By key, the other process that holds each of these sessions' write locks, if one does."""

    def location(self, agent_id: str) -> str:
        """Where an agent's rows are kept, for people to read."""


class Runs(Protocol):
    """Runs, from acceptance until their idempotency keys expire."""

    async def accept(
        self, run: RunRecord, row: Row | None = None, cap: int | None = None
    ) -> RunRecord | None:
        """Commit a new run with its row; or change nothing, and return the run that has its id.

        It raises if another runtime has just filled the session's queue to `cap`.
        """

    async def commit(
        self, key: str, runs: Sequence[RunRecord] = (), row: Row | None = None
    ) -> None:
        """Save runs and a row, all or none."""

    async def find_run(self, key: str | None, run_id: str) -> RunRecord | None:
        """The session's run of that id, unless it has expired. With no key, any session's."""

    async def unfinished_runs(self) -> Sequence[RunRecord]:
        """Every run that has work left. Each session's runs are in order of arrival."""

    async def abandoned_runs(self) -> Sequence[RunRecord]:
        """The unfinished runs that a runtime resumes as it starts. See also `Ownership.unowned`."""


class Transcripts(Protocol):
    """Writing, replacing, reading and searching sessions' transcripts."""

    def transcript(self, key: str, row: Row) -> Transcript:
        """A writer for the transcript that `row` names. Nothing is read or locked yet."""

    async def move(
        self,
        key: str,
        row: Row | None,
        entries: Sequence[Entry] = (),
        *,
        old: Transcript | None = None,
        retirement: Retirement = "rotated",
        parent: str | None = None,
        runs: Sequence[RunRecord] = (),
    ) -> None:
        """Give the session a new transcript that holds `entries`, and retire the `old` one.

        With no `row`, the session is deleted. A crash leaves exactly one current transcript.
        `parent` is the `session_file` that the entries came from.
        """

    async def tail(
        self,
        key: str,
        row: Row,
        enough: Enough,
        leaf_id: str | None = None,
        *,
        attachments: bool = True,
    ) -> Branch:
        """Read the active branch, or that of `leaf_id`, backwards until it is `enough`.

        Without `attachments`, here and below, large pictures and documents have empty `data`.
        Those of the entry `leaf_id` are whole.
        """

    async def history(
        self, key: str, row: Row, limit: int, offset: int | None = None, *, attachments: bool = True
    ) -> History:
        """The newest page; or, with an offset, a page that far back and the total."""

    async def entries_after(
        self, key: str, row: Row, entry_id: str, *, attachments: bool = True
    ) -> Sequence[Entry]:
        """The shown entries since that one, or since the first, across rotations and resets."""

    async def header(self, key: str, row: Row) -> Header | None: ...

    async def search(
        self, key: str, row: Row, query: str, around: str | None = None
    ) -> Sequence[Hit]:
        """The session's own past that best matches `query`, or that lies `around` a hit."""

    async def prepare_search(self, key: str, row: Row) -> None:
        """Do now the indexing that the next search would have to wait for."""

    def unindexed(self) -> Unindexed:
        """A new record of what the index of all sessions lacks."""

    async def use_search_index(self, job: "Callable[[SearchIndex], T]", *, writes: bool) -> T:
        """Run `job` off the loop, in a transaction on the index of all sessions.

        Raises `OutdatedError` if the index was damaged, and has been removed.
        """


class Pasts(Protocol):
    """Reading the conversations that a session has left. An unknown `past_id` is refused."""

    async def pasts(self, key: str, row: Row) -> Sequence[Past]:
        """Newest first."""

    async def past_history(
        self, key: str, row: Row, past_id: str, limit: int, offset: int, *, attachments: bool = True
    ) -> History:
        """As `Transcripts.history`."""

    async def past_tail(
        self, key: str, row: Row, past_id: str, enough: Enough, entry_id: str | None = None
    ) -> tuple[Branch, str]:
        """As `Transcripts.tail`, from the past's end or `entry_id`; and its transcript's name."""

    async def locate(self, key: str, row: Row, message_id: str) -> Location | None:
        """Where a shown message is: in the current conversation, or else in the newest past."""


class Workspaces(Protocol):
    """What a turn reads besides its transcript: memory notes and prompt files."""

    def notes(self, key: str, workspace: Path | None) -> Notes:
        """The workspace's notes, or without one the session's private notes."""

    async def workspace_files(self, workspace: Path, names: Sequence[str]) -> Mapping[str, str]:
        """The text of each named file that exists in `workspace`."""


class Upkeep(Protocol):
    """Removing things: maintenance, erasure, and the deletion of an agent."""

    def survey(self, agent_id: str) -> Survey: ...

    def erasure(self, key: str) -> Erasure: ...

    async def close_agent(self, agent_id: str, keys: Collection[str], trash: str | None) -> None:
        """Finish deleting an agent, whose sessions were `keys`.

        If a `trash` folder is given, the sessions' archives and notes are moved there.
        """


class Holdings(Protocol):
    """Finding and reading all that is stored of a session, whether or not it still has a row."""

    async def recorded_keys(self, prefixes: Collection[str]) -> set[str]:
        """The keys that start with one of `prefixes`, among those that any shared table names."""

    async def records_of(self, key: str) -> dict[str, list[dict[str, Any]]]:
        """The session's rows in every shared table, by table and then by column."""

    async def files_of(self, key: str, row: Row | None, inventory: Inventory) -> list[StoredFile]:
        """The session's transcripts and archives in its agent's `inventory`, oldest first."""

    async def lines_of(self, agent_id: str, name: str, offset: int) -> tuple[list[bytes], int]:
        """A file's lines from `offset`, and the next offset. At its end there are none."""


class Addresses(Protocol):
    """Which model addresses have ever answered. That tells an outage from a wrong address."""

    async def has_answered(self, address: str) -> bool:
        """Whether a model at `address` has ever answered. Assumed for data from version 1."""

    async def note_answered(self, address: str) -> None:
        """Remember that a model at `address` has answered. A repeat costs no write."""


class Storage(Rows, Runs, Transcripts, Pasts, Workspaces, Upkeep, Holdings, Addresses, Protocol):
    """Every role, on the one object that a runtime holds."""

    config: Config
    clock: Clock
    disk: Disk
    """This machine's, where the config and the workspaces are."""
    ownership: Ownership
    steady_clock: SteadyClock
    children: Children
    cron: CronTables
    deliveries: Outbox
    waits: WaitTable
    links: Links
    tokens: Tokens
    usage: Ledger

    def reader_of(self, backlog: Backlog[T]) -> BacklogReader[T]:
        """A new reader. Each item goes to the readers of one runtime. Any thread may call this."""

    def tables_at(self) -> tuple[str, str]:
        """The kind of database that holds runs and jobs, and where it is, for people to read."""
