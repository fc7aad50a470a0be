"""The journal actor: runs, row patches and unfinished moves, in one SQLite commit per batch.

- A job's result is given only after its batch is synced, and after a check that the journal's files
  are still in place. If one was removed or replaced, that batch and every later one fails.
- Each job is saved whole or not at all, and a job that raises fails alone: the batch is rolled
  back, and repeated with a savepoint around each job. A fault of the disk fails the whole batch,
  but a full disk still answers the jobs that only read.
- A batch holds at most one `Commit` for a session, because each session's actor waits for its own.
- A batch that has a `Commit` also writes the ledger's unsaved charges, as its first job.
- Patches are numbered in commit order. A patch stays here until `sessions.json` holds it.
"""

import sqlite3
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple, TypeVar, cast

import msgspec

from turnkeeper import jsontext
from turnkeeper.disk import Disk
from turnkeeper.errors import CorruptStoreError, DiskFullError, StorageError
from turnkeeper.runs.record import RunRecord
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.batches import Batcher
from turnkeeper.storage.files.scrubber import Scrubber
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.format.patches import RowPatch
from turnkeeper.storage.sql import inbox, migrations, usage
from turnkeeper.storage.sql.connection import for_each_row, query, write
from turnkeeper.storage.steady_clock import SteadyClock, Times

T = TypeVar("T")

_FORGET_EVERY_MS = 1000
_PATCH = msgspec.json.Decoder(RowPatch)
_CORRUPT = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_UNREADABLE = (*_CORRUPT, sqlite3.SQLITE_ERROR, 0)
"""For statements that are known to be right, a missing table or text not in UTF-8 is damage too."""
_HIGHEST_LIKELY_VERSION = 200

Unretired = tuple[str, str, str]
"""Agent, file name and reason of a transcript that its row no longer names."""


class Commit(msgspec.Struct, frozen=True):
    """One session's changes. All of them are saved, or none."""

    new_run: RunRecord | None = None
    """If the session has a run of this id, nothing is saved, and that run is the result."""
    runs: Sequence[RunRecord] = ()
    patch: RowPatch | None = None
    retire: Unretired | None = None


class _Erase(NamedTuple):
    """One step of an erasure. Its result is the next step's offset, or 0 after the last."""

    key: str
    offset: int
    """How much of the file has been scrubbed."""


class _Patched(NamedTuple):
    """The result of a commit that had a patch, until the store has been given that patch."""

    number: int
    patch: RowPatch


_Job = Commit | _Erase | Callable[[sqlite3.Connection], object]


class Journal:
    def __init__(
        self,
        layout: Layout,
        disk: Disk,
        clock: SteadyClock,
        ledger: usage.Ledger,
        on_patch: Callable[[int, RowPatch], None],
    ) -> None:
        """`on_patch` gets each patch once it is durable, in order, before anyone else knows."""
        self._layout, self._path = layout, layout.journal
        self._disk, self._clock, self._on_patch = disk, clock, on_patch
        self._ledger = ledger
        self._database: sqlite3.Connection | None = None
        self._inodes: dict[str, int] = {}
        """Of the files that must stay in place, by path."""
        self._scrubber = Scrubber(disk, self._path)
        self._last_patch = 0
        self._forgot_at = 0
        self.failure: StorageError | None = None
        """Set for good once one of those files is gone."""
        self.batcher = Batcher(self._commit_batch, ignores_cancellation=True)

    def open(self, *, read_only: bool = False) -> list[tuple[int, RowPatch]]:
        """Blocks. Returns the patches that may not have reached their store's file."""
        with _naming_damage(self._path, _UNREADABLE):
            self._database = database = connect(self._disk, self._path, read_only=read_only)
            found = database.execute("SELECT number, patch FROM patches ORDER BY number").fetchall()
            patches = [(number, _PATCH.decode(patch)) for number, patch in found]
        self._last_patch = found[-1][0] if found else 0
        for path in (self._path, f"{self._path}-wal", self._layout.runtime_lock):
            if not read_only and (stamp := self._disk.stamp(path)):
                self._inodes[path] = stamp.inode
        return patches

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._scrubber.close()

    def check_in_place(self) -> None:
        """Raise `StorageError` if the next start would not find what is committed here."""
        for path, inode in self._inodes.items():
            try:
                stamp = self._disk.stamp(path)
            except OSError:  # A `stat` that fails does not show that the file is gone.
                continue
            if not (self.failure or (stamp and stamp.inode == inode)):
                self.failure = StorageError(
                    f"{path} was removed or replaced while in use. Stopping, because messages "
                    "could no longer be kept."
                )
        if self.failure:
            raise self.failure

    async def commit(self, commit: Commit) -> RunRecord | None:
        return cast(RunRecord | None, await self.batcher.submit(commit))

    async def execute(self, statements: Callable[[sqlite3.Connection], T]) -> T:
        """See `Transact`. The transaction is that of the next batch."""
        return cast(T, await self.batcher.submit(statements))

    async def unretired(self) -> list[Unretired]:
        return await query(self.execute, "SELECT * FROM retirements")

    async def retired(self, agent_id: str, file_name: str) -> None:
        statement = "DELETE FROM retirements WHERE agent_id = ? AND file_name = ?"
        await write(self.execute, statement, agent_id, file_name)

    async def written(self, agent_id: str, last_patch: int) -> None:
        """Forget the patches up to `last_patch`, which the agent's `sessions.json` now holds."""
        if not self.failure:
            statement = "DELETE FROM patches WHERE number <= ? AND agent_id = ?"
            await write(self.execute, statement, last_patch, agent_id)

    async def erase(self, key: str) -> None:
        """Leave no byte of a session in any table, free page or log. Commits go on meanwhile."""
        offset = await self.batcher.submit(_Erase(key, 0))
        while offset:
            offset = await self.batcher.submit(_Erase(key, offset))

    async def _commit_batch(self, jobs: list[_Job]) -> list[object]:
        charges = any(isinstance(job, Commit) for job in jobs) and self._ledger.unsaved()
        if not charges:
            return await self._commit_jobs(jobs)
        error, *results = await self._commit_jobs([partial(usage.write, charges), *jobs])
        if not error:
            self._ledger.saved(charges)
        return results

    async def _commit_jobs(self, jobs: list[_Job]) -> list[object]:
        if failure := self._disk.failure or self.failure:
            raise failure
        times = self._clock.times()
        results = await self._disk.run(partial(self._run_batch, jobs, times))
        for at, result in enumerate(results):
            if isinstance(result, _Patched):
                results[at] = self._disk.result_of(partial(self._on_patch, *result))
        return results

    # The rest runs off the loop.

    def _run_batch(self, jobs: list[_Job], times: Times) -> list[object]:
        erased = {  # First, because VACUUM cannot run in a transaction.
            at: self._disk.result_of(partial(self._erase, *job))
            for at, job in enumerate(jobs)
            if isinstance(job, _Erase)
        }
        with _naming_damage(self._path):
            try:
                results = self._transact(jobs, times)
            except sqlite3.Error as error:
                if not isinstance(full := self._disk.translated(error), DiskFullError):
                    raise
                results = [self._disk.result_of(partial(self._only_read, j, full)) for j in jobs]
        self.check_in_place()
        return [erased.get(at, result) for at, result in enumerate(results)]

    def _transact(self, jobs: list[_Job], times: Times) -> list[object]:
        assert self._database is not None
        try:
            with self._database as database:
                return self._apply(database, jobs, times)
        except Exception as error:
            if len(jobs) == 1 or _is_the_disks_fault(error):
                raise
        with self._database as database:
            database.execute("BEGIN")
            return [self._apply_alone(database, job, times) for job in jobs]

    def _only_read(self, job: _Job, refusal: DiskFullError) -> object:
        """The job's result if it changes nothing, or else `refusal`. Nothing is committed."""
        database = self._database
        assert database is not None
        if not callable(job):
            return refusal
        changes = database.total_changes
        database.execute("BEGIN")
        try:
            result = job(database)
        finally:
            database.rollback()
        return result if database.total_changes == changes else refusal

    def _apply_alone(self, database: sqlite3.Connection, job: _Job, times: Times) -> object:
        database.execute("SAVEPOINT job")
        try:
            with _naming_damage(self._path):
                [result] = self._apply(database, [job], times)
        except Exception as error:
            if _is_the_disks_fault(error) or not database.in_transaction:
                raise
            database.execute("ROLLBACK TO job")
            result = self._disk.translated(error)
        database.execute("RELEASE job")
        return result

    def _apply(self, database: sqlite3.Connection, jobs: list[_Job], times: Times) -> list[object]:
        new_runs = [job.new_run for job in jobs if isinstance(job, Commit) and job.new_run]
        if new_runs and abs(times.earliest_ms - self._forgot_at) > _FORGET_EVERY_MS:
            self._forgot_at = times.earliest_ms
            inbox.forget_expired(database, times.earliest_ms)
        earlier = inbox.add(database, new_runs, times.now_ms)
        results: list[object] = []
        costs: dict[str, float] | None = None
        patches: list[tuple[int, str, bytes]] = []
        runs: list[RunRecord] = []
        for job in jobs:
            result: object = None
            if not isinstance(job, Commit):
                result = job(database) if callable(job) else None
            elif not (job.new_run and (result := earlier.get(job.new_run.session_key))):
                runs += job.runs
                if patch := job.patch:
                    if not job.new_run:
                        costs = usage.costs(database, _patched(jobs)) if costs is None else costs
                        patch = patch.with_cost(costs.get(patch.key))
                    self._last_patch += 1
                    patches.append((self._last_patch, agent_of(patch.key), jsontext.encode(patch)))
                    result = _Patched(self._last_patch, patch)
                if job.retire:
                    database.execute("REPLACE INTO retirements VALUES (?, ?, ?)", job.retire)
            results.append(result)
        inbox.save(database, runs, times.floor_ms)
        for_each_row(database, "INSERT INTO patches VALUES {}", patches)
        return results

    def _erase(self, key: str, offset: int) -> int:
        assert self._database is not None
        with _naming_damage(self._path):
            if not offset:
                with self._database as database:
                    usage.anonymise(database, key)
                    for table in migrations.tables_with("session_key"):
                        database.execute(f"DELETE FROM {table} WHERE session_key = ?", (key,))
            return self._scrubber.step(self._database, offset)


def _patched(jobs: Sequence[_Job]) -> list[str]:
    """The sessions whose rows these jobs change, other than by accepting a run."""
    commits = (job for job in jobs if isinstance(job, Commit) and not job.new_run)
    return [commit.patch.key for commit in commits if commit.patch]


def connect(disk: Disk, path: str, *, read_only: bool = False) -> sqlite3.Connection:
    """Open the journal at `path`, with the current version's tables. Blocks.

    A writer must hold the state directory's lock, and migrates the file. A reader never changes
    the file: it gets a migrated copy in memory if the journal is older, or absent.
    """
    is_absent = read_only and not disk.stamp(path)
    database = _in_memory() if is_absent else disk.connect(path, read_only=read_only)
    try:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not 0 <= version <= _HIGHEST_LIKELY_VERSION:
            raise sqlite3.DatabaseError(f"its version is {version}")
        if version > migrations.VERSION:
            raise StorageError(f"{path} was written by a newer Turnkeeper. Upgrade this one.")
        if version < migrations.VERSION:
            if read_only:
                with closing(database) as original:
                    original.backup(database := _in_memory())
            elif version == 1:  # It left what it deleted in free pages, where no erasure looks.
                database.execute("VACUUM")
            migrate(database, version)
    except BaseException:
        database.close()
        raise
    return database


def migrate(database: sqlite3.Connection, version: int, target: int = migrations.VERSION) -> None:
    """Take a journal from `version` to `target`, in one transaction. Blocks."""
    with database:
        database.execute("BEGIN")
        migrations.apply(database, "sqlite", version, target)
        database.execute(f"PRAGMA user_version = {target}")


def read(disk: Disk, layout: Layout, statements: Callable[[sqlite3.Connection], T]) -> T:
    """Run `statements` on the journal without changing it. Safe beside a live runtime. Blocks."""
    path = layout.journal
    with (
        _naming_damage(path, _UNREADABLE),
        closing(connect(disk, path, read_only=True)) as database,
    ):
        return statements(database)


@contextmanager
def _naming_damage(path: str, codes: Container[int] = _CORRUPT) -> Iterator[None]:
    """Turn the errors that mean a damaged journal into a `CorruptStoreError` that names it."""
    try:
        yield
    except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError) as error:
        if isinstance(error, sqlite3.DatabaseError) and _code(error) not in codes:
            raise
        raise CorruptStoreError(
            f"The journal {path} is damaged: {error}. To salvage it, run: turnkeeper doctor --fix"
        ) from error


def _is_the_disks_fault(error: Exception) -> bool:
    return isinstance(error, OSError) or _code(error) in (
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR,
        sqlite3.SQLITE_BUSY,
    )


def _code(error: Exception) -> int:
    """SQLite's primary result code, or 0 for an error that is not SQLite's."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _in_memory() -> sqlite3.Connection:
    return sqlite3.connect(":memory:", check_same_thread=False)
