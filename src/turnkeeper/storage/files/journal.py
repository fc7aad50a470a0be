"""The journal actor: runs, row patches and unfinished moves, in one SQLite commit per batch."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import TypeVar, cast

import msgspec

from turnkeeper import jsontext
from turnkeeper.disk import Disk
from turnkeeper.errors import StorageError, TurnkeeperError, UnavailableError
from turnkeeper.runs.record import RunRecord
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.batches import Batcher
from turnkeeper.storage.format.patches import RowPatch
from turnkeeper.storage.sql import inbox, migrations
from turnkeeper.storage.sql.connection import for_each_row

T = TypeVar("T")

_FORGET_EVERY_MS = 1000

_PATCH = msgspec.json.Decoder(RowPatch)

Unretired = tuple[str, str, str]
"""Agent, file name and reason of a transcript that its row no longer names."""


class Commit(msgspec.Struct, frozen=True):
    """All of it is saved, or none."""

    new_run: RunRecord | None = None
    """If the session has a run of this id, nothing is saved, and that run is the result."""
    runs: Sequence[RunRecord] = ()
    patch: RowPatch | None = None
    retire: Unretired | None = None
    also: Callable[[sqlite3.Connection], object] | None = None
    """Any other statements; what it returns is the result."""
    before: Callable[[sqlite3.Connection], None] | None = None
    """What cannot run in a transaction. It must not raise."""


def connect(disk: Disk, path: str, *, read_only: bool = False) -> sqlite3.Connection:
    """Open the journal at `path`, with the current version's tables. Blocks.

    A writer must hold the state directory's lock, and migrates the file. A reader never changes
    the file: it gets a migrated copy in memory if the journal is older, or absent.
    """
    is_absent = read_only and not disk.stamp(path)
    database = _in_memory() if is_absent else disk.connect(path, read_only=read_only)
    try:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > migrations.VERSION:
            raise StorageError(f"{path} was written by a newer Turnkeeper. Upgrade this one.")
        if version < migrations.VERSION:
            if read_only:
                with closing(database) as original:
                    original.backup(database := _in_memory())
            script = migrations.script("sqlite", version)
            stamp = f"PRAGMA user_version = {migrations.VERSION};"
            database.executescript(f"BEGIN; {script} {stamp} COMMIT;")
    except BaseException:
        database.close()
        raise
    return database


def _in_memory() -> sqlite3.Connection:
    return sqlite3.connect(":memory:", check_same_thread=False)


class Journal:
    def __init__(self, path: str, disk: Disk, on_patch: Callable[[int, RowPatch], None]) -> None:
        """`on_patch` gets each patch once it is durable, in order, before anyone else knows."""
        self._path, self._disk, self._on_patch = path, disk, on_patch
        self._database: sqlite3.Connection | None = None
        self._last_patch = 0
        self._forgot_at = 0
        self.batcher = Batcher(self._commit_batch)

    def open(self, *, read_only: bool = False) -> list[tuple[int, RowPatch]]:
        """Blocks. Returns the patches that may not have reached their store's file."""
        self._database = database = connect(self._disk, self._path, read_only=read_only)
        found = database.execute("SELECT number, patch FROM patches ORDER BY number").fetchall()
        self._last_patch = found[-1][0] if found else 0
        return [(number, _PATCH.decode(patch)) for number, patch in found]

    def close(self) -> None:
        if self._database:
            self._database.close()

    async def commit(self, commit: Commit) -> RunRecord | None:
        return cast(RunRecord | None, await self.batcher.submit(commit))

    async def execute(self, statements: Callable[[sqlite3.Connection], T]) -> T:
        """Run `statements` in the next batch's transaction."""
        return cast(T, await self.batcher.submit(Commit(also=statements)))

    async def unretired(self) -> list[Unretired]:
        return await self.execute(lambda db: db.execute("SELECT * FROM retirements").fetchall())

    async def retired(self, agent_id: str, file_name: str) -> None:
        statement = "DELETE FROM retirements WHERE agent_id = ? AND file_name = ?"
        await self.execute(lambda db: db.execute(statement, (agent_id, file_name)).close())

    async def written(self, agent_id: str, last_patch: int) -> None:
        statement = "DELETE FROM patches WHERE number <= ? AND agent_id = ?"
        await self.execute(lambda db: db.execute(statement, (last_patch, agent_id)).close())

    async def erase(self, key: str) -> None:
        """Leave no byte of a session in any table, free page or log. Other commits wait."""
        failures: list[Exception] = []

        def scrub(database: sqlite3.Connection) -> None:
            query = """SELECT t.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c
            WHERE t.type = 'table' AND c.name = 'session_key'"""
            with database:
                for (table,) in database.execute(query).fetchall():
                    database.execute(f'DELETE FROM "{table}" WHERE session_key = ?', (key,))
            database.execute("VACUUM")
            if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise UnavailableError(f"Another program is reading {self._path}. Erase again.")

        def sparing_the_batch(database: sqlite3.Connection) -> None:
            try:
                self._disk.attempt(partial(scrub, database))
            except TurnkeeperError as error:
                failures.append(error)

        await self.batcher.submit(Commit(before=sparing_the_batch))
        if failures:
            raise failures[0]

    async def _commit_batch(self, commits: list[Commit]) -> list[object]:
        results, patches = await self._disk.run(partial(self._transact, commits))
        for number, patch in patches:
            self._on_patch(number, patch)
        return results

    def _transact(self, commits: list[Commit]) -> tuple[list[object], list[tuple[int, RowPatch]]]:
        if self._disk.failure:
            raise self._disk.failure
        database = self._database
        assert database is not None
        for before in filter(None, (commit.before for commit in commits)):
            before(database)
        new_runs = [commit.new_run for commit in commits if commit.new_run]
        results: list[object] = []
        patches: list[tuple[int, RowPatch]] = []
        runs: list[RunRecord] = []
        with database:
            if new_runs and abs(new_runs[0].accepted_at - self._forgot_at) > _FORGET_EVERY_MS:
                self._forgot_at = new_runs[0].accepted_at
                inbox.forget_expired(database, self._forgot_at)
            earlier = inbox.add(database, new_runs)
            for commit in commits:
                known = earlier.get(commit.new_run.session_key) if commit.new_run else None
                results.append(known or (commit.also(database) if commit.also else None))
                if known:
                    continue
                runs += commit.runs
                if commit.patch:
                    self._last_patch += 1
                    patches.append((self._last_patch, commit.patch))
                if commit.retire:
                    database.execute("REPLACE INTO retirements VALUES (?, ?, ?)", commit.retire)
            inbox.save(database, runs)
            rows = [(n, agent_of(patch.key), jsontext.encode(patch)) for n, patch in patches]
            for_each_row(database, "INSERT INTO patches VALUES {}", rows)
        return results, patches
