"""`turnkeeper migrate`, with both sides locked. It blocks, and runs a trio loop of its own."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import psycopg
import trio

from turnkeeper.admin.migration.database import DatabaseSide
from turnkeeper.admin.migration.files import FileSide
from turnkeeper.admin.migration.parts import Migrated, OnProgress, copy_all
from turnkeeper.admin.offline import sole_use
from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import InvalidRequestError, StateDirInUseError
from turnkeeper.storage.files.lifecycle import open_files
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.lease import LEASE_SECONDS
from turnkeeper.storage.postgres.schema import migrate, schemas_with_tables
from turnkeeper.storage.sql.connection import Sql

_UNSETTLED = "SELECT 1 FROM patches UNION ALL SELECT 1 FROM retirements"
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0"


def migrate_state(
    config: Config, url: str, *, to_database: bool, on_progress: OnProgress = lambda *told: None
) -> Migrated:
    """The source stays as it is. Raises `StateDirInUseError` if either side has a live runtime."""
    disk = Disk()
    if to_database and not config.state_dir.is_dir():
        raise InvalidRequestError(f"There is no state directory {config.state_dir}.")
    pool = Database(url, disk, config.storage.schema)
    # A new directory has no config yet, which would say where its gateways keep their tables.
    is_unsure = not (to_database or config.storage.url or config.storage.schema)
    with _held_database(pool, is_unsure) as database, _held_files(config, disk) as files:
        if not to_database:
            return disk.attempt(partial(copy_all, database, files, on_progress))
        done = disk.attempt(partial(copy_all, files, database, on_progress))
        done.left_behind = files.left_behind
        return done


@contextmanager
def _held_files(config: Config, disk: Disk) -> Iterator[FileSide]:
    async def settle() -> None:
        """Opening applies the journal's patches, and finishes the moves that a crash cut short."""
        async with open_files(config, Clock(), Disk()):
            pass

    trio.run(settle)
    with sole_use(disk, config), closing(disk.connect(Layout(config.state_dir).journal)) as journal:
        if journal.execute(_UNSETTLED).fetchone():
            raise StateDirInUseError(f"Another process is at work in {config.state_dir}. Stop it.")
        yield FileSide(config, disk, journal)


@contextmanager
def _held_database(database: Database, is_unsure: bool) -> Iterator[DatabaseSide]:
    """All that is written in the block is committed at its end, or none of it."""
    sql = database.connect()
    try:
        database.prepare(sql)
        sql.raw.prepare_threshold = None  # Or a plan made for empty tables would be reused.
        sql.execute(f"{_BEGIN}; {database.settings(local=True, idle_seconds=0)}")
        if is_unsure and not sql.has_own_search_path:
            _refuse_other_schemas(database, sql)
        migrate(database.schema, sql)  # A node that starts now waits for its lock.
        sql.execute("LOCK TABLE nodes, sessions IN EXCLUSIVE MODE")
        (count,) = sql.execute("SELECT count(*) FROM nodes WHERE expires_at > now()").fetchone()
        if count:
            raise StateDirInUseError(
                f"{count} Turnkeeper runtime(s) are using {database.name}. Stop them. "
                f"One that was killed counts for {LEASE_SECONDS} s more."
            )
        yield DatabaseSide(f"{database.name} (schema {database.schema})", sql)
        sql.execute("ANALYZE sessions, session_rows, row_links, transcripts, pieces, runs")
        sql.execute("COMMIT")
    except psycopg.Error as error:
        raise database.translated(error) from None
    finally:
        sql.raw.close()


def _refuse_other_schemas(database: Database, sql: Sql) -> None:
    if (places := schemas_with_tables(sql).keys()) - {database.schema}:
        raise InvalidRequestError(
            f"Turnkeeper's tables in {database.name} are in: {', '.join(sorted(places))}. "
            "Name the schema to copy with --schema."
        )
