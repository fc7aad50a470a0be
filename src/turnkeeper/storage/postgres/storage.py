"""`Storage` on a database."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import UnavailableError
from turnkeeper.runs.record import RunRecord
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.listing import Listed, Listing, Query
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.backups import notes_in_trash
from turnkeeper.storage.format.layout import Layout, archive_path, transcript_name
from turnkeeper.storage.format.lines import RETIRED, new_transcript
from turnkeeper.storage.format.patches import RowPatch
from turnkeeper.storage.interface import Retirement, Transcript, Unindexed
from turnkeeper.storage.ownership import Ownership
from turnkeeper.storage.postgres import row_queries
from turnkeeper.storage.postgres.chunks import Append, new_transcript_id
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.erasure import DatabaseErasure
from turnkeeper.storage.postgres.handouts import Handouts, NodeReader
from turnkeeper.storage.postgres.node import ClusterNode
from turnkeeper.storage.postgres.notes import WORKSPACE, DatabaseNotes
from turnkeeper.storage.postgres.reader import ChunkReader
from turnkeeper.storage.postgres.recall import DatabaseRecall
from turnkeeper.storage.postgres.row_cache import RowCache
from turnkeeper.storage.postgres.survey import DatabaseSurvey
from turnkeeper.storage.postgres.transcript import DatabaseTranscript
from turnkeeper.storage.postgres.writes import SessionWrite
from turnkeeper.storage.readers import TranscriptReaders
from turnkeeper.storage.sql.backlogs import Backlog, BacklogReader
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.sql.tables import SharedTables
from turnkeeper.storage.sql.usage import Ledger
from turnkeeper.storage.steady_clock import SteadyClock
from turnkeeper.storage.workspace import read_workspace
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.recall import Hit

if TYPE_CHECKING:
    from turnkeeper.storage.search import SearchIndex

T = TypeVar("T")


class DatabaseStorage(TranscriptReaders, SharedTables):
    """See `Storage`. Only the config and the workspace's prompts come from this node's disk."""

    def __init__(self, config: Config, clock: Clock, disk: Disk, database: Database) -> None:
        self.config, self.clock, self.disk, self.database = config, clock, disk, database
        self.reader = ChunkReader(database, layout := Layout(config.state_dir))
        TranscriptReaders.__init__(self, layout, self.reader)
        SharedTables.__init__(self, database.transact, SteadyClock(clock))
        self.rows = RowCache(database, lambda key: self.node.has_claim(key))
        self.usage = Ledger(clock, database.transact, database.run, lambda: self.node.save_usage())
        self.node: ClusterNode = ClusterNode(database, self.rows, self.steady_clock, self.usage)
        self.ownership: Ownership = self.node
        self.handouts = Handouts(database, self.node.lease)
        self.recall = DatabaseRecall(self.layout, self.reader, database)
        self.on_edited: Callable[[Collection[str]], None] = lambda keys: None

    # Rows

    async def refresh(self, agent_id: str | None = None) -> None:
        """Every query asks the database."""

    async def refresh_row(self, key: str) -> None:
        await self.rows.read([key])

    async def read_row(self, key: str) -> Row | None:
        return self.rows.decoded(key, (await self.rows.read([key])).get(key))

    async def read_rows(self, keys: Collection[str]) -> dict[str, bytes]:
        return await self.rows.read(keys)

    def row(self, key: str) -> Row | None:
        return self.rows.row(key)

    def own_row(self, key: str) -> Row | None:
        return self.rows.decoded(key, self.node.own_row(key))

    def row_json(self, key: str) -> bytes | None:
        return self.rows.data(key)

    async def select(self, query: Query) -> Listing:
        return await self.database.run(partial(row_queries.select, query))

    async def row_counts(self) -> dict[str, int]:
        totals = Counter[str]()
        for (agent_id, _), count in (await self.database.run(row_queries.counts)).items():
            totals[agent_id] += count
        return totals

    async def keys_matching(self, agent_id: str, pattern: str) -> list[str]:
        return await self.database.run(partial(row_queries.keys_matching, agent_id, pattern))

    async def rows_below(self, keys: Collection[str]) -> Sequence[Listed]:
        return await self.database.run(partial(row_queries.rows_below, keys))

    async def label_holder(self, agent_id: str, label: str) -> str | None:
        return await self.database.run(partial(row_queries.label_holder, agent_id, label))

    def label_owner(self, agent_id: str, label: str) -> str | None:
        return None  # Only the transaction that takes a label can tell.

    def located(self, key: str, row: Row) -> Row:
        return row if row.session_file else replace(row, session_file=transcript_name(key, row))

    async def foreign_locks(self, keys: Sequence[str]) -> dict[str, int]:
        return {}  # A session has one owner, and so needs no write lock.

    def location(self, agent_id: str) -> str:
        return self.database.name

    def tables_at(self) -> tuple[str, str]:
        return "postgresql", self.database.name

    # Runs

    async def accept(
        self, run: RunRecord, row: Row | None = None, cap: int | None = None
    ) -> RunRecord | None:
        key = run.session_key
        write = SessionWrite(key=key, new_run=run, cap=cap, patch=self._patch(key, row))
        return (await self.node.commit(write)).earlier

    async def commit(
        self, key: str, runs: Sequence[RunRecord] = (), row: Row | None = None
    ) -> None:
        await self.node.commit(SessionWrite(key=key, runs=runs, patch=self._patch(key, row)))

    async def abandoned_runs(self) -> Sequence[RunRecord]:
        return ()  # They come with their sessions: see `Ownership.unowned`.

    def reader_of(self, backlog: Backlog[T]) -> BacklogReader[T]:
        return NodeReader(self.handouts, backlog)

    # Transcripts

    def transcript(self, key: str, row: Row) -> Transcript:
        path = self.layout.transcript(key, row)
        opening = partial(new_transcript, self.config, self.clock, key, row)
        return DatabaseTranscript(key, path, self.node, self.reader, self.clock, opening)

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
        assert old is None or isinstance(old, DatabaseTranscript)
        now, appends, rename = self.steady_clock.stamp_ms(), list[Append](), None
        if row:
            row = self.located(key, row)
            previous = old.name if old and retirement != "deleted" else None
            data = new_transcript(self.config, self.clock, key, row, entries, parent, previous).data
            folder, _, name = self.reader.stored_as(self.layout.transcript(key, row)).rpartition(
                "/"
            )
            appends.append(Append(new_transcript_id(), folder, name, 0, now, data, is_new=True))
        if old and retirement == "rotated":
            retired = Entry("custom", self.clock.new_id(), custom_type=RETIRED)
            appends.append(old.last_append(retired))
        elif old:
            rename = (old.folder, old.name, archive_path(old.name, retirement, now))
        patch = self._patch(key, row) if row else RowPatch.between(key, self.own_row(key), None)
        await self.node.commit(
            SessionWrite(
                key=key, moves=True, runs=runs, patch=patch, appends=appends, rename=rename
            )
        )
        if row is None:
            with suppress(UnavailableError):  # It is deleted. An erasure removes the index too.
                await self.recall.forget(key)
                await self.use_search_index(lambda index: index.forget(key), writes=True)

    async def search(
        self, key: str, row: Row, query: str, around: str | None = None
    ) -> Sequence[Hit]:
        return await self.recall.search(key, query, around)

    async def prepare_search(self, key: str, row: Row) -> None:
        await self.recall.update(key)

    def unindexed(self) -> Unindexed:
        from turnkeeper.storage.postgres.unindexed import DatabaseUnindexed

        return DatabaseUnindexed(self)

    async def use_search_index(self, job: "Callable[[SearchIndex], T]", *, writes: bool) -> T:
        return await self.reader.transact(
            lambda: job(self.search_index(self.reader.sql, writes=writes))
        )

    def search_index(self, sql: Sql, *, writes: bool) -> "SearchIndex":
        """The index of all sessions, for the transaction `sql`. Blocks."""
        from turnkeeper.storage.postgres.search import DatabaseSearchIndex

        return DatabaseSearchIndex(sql, self.reader, self.layout, writes=writes)

    # Removing

    def survey(self, agent_id: str) -> DatabaseSurvey:
        return DatabaseSurvey(self, agent_id)

    def erasure(self, key: str) -> DatabaseErasure:
        return DatabaseErasure(self, key)

    async def close_agent(self, agent_id: str, keys: Collection[str], trash: str | None) -> None:
        if not trash:
            return
        stored_as = self.reader.stored_as
        notes = {stored_as(path): to for path, to in notes_in_trash(self.layout, keys).items()}
        moves = {
            "transcripts": {stored_as(self.layout.sessions(agent_id)): "agent/sessions"},
            "notes": {WORKSPACE + agent_id: "workspace/memory", **notes},
        }

        def move(sql: Sql) -> None:
            for table, places in moves.items():
                sql.execute(
                    f"""UPDATE {table} SET folder = ? || place
                    FROM unnest(?::text[], ?::text[]) AS places (was, place) WHERE folder = was""",
                    (f"{stored_as(trash)}/", [*places], [*places.values()]),
                )

        await self.database.transact(move)

    # The workspace

    def notes(self, key: str, workspace: Path | None) -> DatabaseNotes:
        private = self.reader.stored_as(self.layout.private_notes(key))
        return DatabaseNotes(WORKSPACE + agent_of(key) if workspace else private, self.database)

    async def workspace_files(self, workspace: Path, names: Sequence[str]) -> Mapping[str, str]:
        return await self.disk.run(partial(read_workspace, self.disk, workspace, names))

    def _patch(self, key: str, row: Row | None) -> RowPatch | None:
        if not row:
            return None
        before = self.own_row(key)
        return RowPatch.between(
            key, before, self.steady_clock.stamped(self.located(key, row), before)
        )
