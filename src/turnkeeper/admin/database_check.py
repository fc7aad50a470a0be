"""The doctor's checks of a PostgreSQL database. They only read, and are safe beside live nodes."""

from collections.abc import Iterator
from functools import partial

from turnkeeper.admin.findings import Finding, Status
from turnkeeper.clock import Clock
from turnkeeper.config.schema import StorageConfig
from turnkeeper.disk import Disk
from turnkeeper.errors import TurnkeeperError
from turnkeeper.storage.postgres import schema
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.direct import DirectConnection
from turnkeeper.storage.postgres.lease import LEASE_SECONDS
from turnkeeper.storage.postgres.lifecycle import reach_database
from turnkeeper.storage.sql.connection import Sql
from turnkeeper.storage.sql.migrations import VERSION

CONNECTIONS_OF_A_NODE = 12

_CLOCKS_APART_SECONDS = 5
_TRANSCRIPTS_A_STATEMENT = 500
_NAMES_SHOWN = 20
_SERVER = """SELECT pg_is_in_recovery() OR current_setting('transaction_read_only')::boolean,
current_setting('fsync')::boolean, current_setting('autovacuum')::boolean,
current_setting('synchronous_standby_names') = ''
AND EXISTS (SELECT FROM pg_stat_replication WHERE pid NOT IN (
    SELECT active_pid FROM pg_replication_slots WHERE slot_type = 'logical' AND active
)),
current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
- (SELECT sum(numbackends)::int FROM pg_stat_database),
date_part('epoch', clock_timestamp())"""
_MAY_CREATE = """SELECT coalesce(
    (SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = ?),
    has_database_privilege(current_database(), 'CREATE')
)"""
_OURS = """pg_class AS ours JOIN pg_namespace AS place ON place.oid = relnamespace
WHERE nspname = current_schema() AND relname = ANY(?)"""
_TABLES = f"""SELECT relname::text, (SELECT bool_and(has_table_privilege(ours.oid, needed))
    FROM unnest('{{SELECT, INSERT, UPDATE, DELETE}}'::text[]) AS needed)
FROM {_OURS} ORDER BY 1"""
_PUBLISHED = """SELECT pubname::text, tablename::text,
(pubupdate OR pubdelete) AND relreplident <> 'f' AND NOT EXISTS (
    SELECT FROM pg_index WHERE indrelid = ours.oid
    AND (indisreplident OR indisprimary AND relreplident = 'd')
)
FROM pg_publication JOIN pg_publication_tables USING (pubname)
JOIN pg_class AS ours ON ours.oid = format('%I.%I', schemaname, tablename)::regclass
WHERE schemaname = current_schema() AND tablename = ANY(?) ORDER BY 1, 2"""
_READERS = f"""SELECT DISTINCT
CASE grantee WHEN 0 THEN 'PUBLIC' ELSE pg_get_userbyid(grantee)::text END
FROM (SELECT relowner, relacl FROM {_OURS}) AS found, aclexplode(relacl)
WHERE privilege_type = 'SELECT' AND grantee <> relowner AND pg_get_userbyid(grantee) <> current_user
ORDER BY 1"""
_WORK = """SELECT (SELECT count(*) FROM nodes WHERE expires_at > now()),
(SELECT count(*) FROM runs WHERE expires_at IS NULL)"""
_GAPS = f"""SELECT id, folder || '/' || name, (
    SELECT coalesce(sum(length(data)) <> max(start + length(data)), true)
    FROM pieces WHERE transcript = id
) FROM transcripts WHERE id > ? ORDER BY id LIMIT {_TRANSCRIPTS_A_STATEMENT}"""


async def check_database(storage: StorageConfig, clock: Clock, disk: Disk) -> list[Finding]:
    """What is wrong with the database of `storage`, and what is worth knowing about it."""
    assert storage.url
    findings: list[Finding] = []
    try:
        database = Database(storage.url, disk, storage.schema, storage.direct_url)
        async with reach_database(database):
            findings += await database.run(lambda sql: list(_server(database, clock, sql)))
            findings += await _direct_connection(database)
            findings += await database.run(lambda sql: list(_tables(database, sql)))
            if await database.run(partial(schema.stored_version, database.schema)):
                findings += await _gaps(database)
    except TurnkeeperError as error:
        findings.append(_finding("problem", str(error)))
    return findings


def _finding(status: Status, message: str, *details: str) -> Finding:
    return Finding("database", status, message, details)


def _server(database: Database, clock: Clock, sql: Sql) -> Iterator[Finding]:
    schema.require_utf8(sql)
    is_read_only, syncs, vacuums, has_lagging_standby, room, now = sql.execute(_SERVER).fetchone()
    if is_read_only:
        yield _finding("problem", f"{database.name} is read-only. Point storage.url at a primary.")
    if not vacuums:
        yield _finding("problem", "autovacuum is off, so every turn leaves dead rows. Turn it on.")
    if not syncs:
        yield _finding(
            "note",
            "fsync is off. Unless the host makes commits durable in another way, a power cut "
            "loses acknowledged messages.",
        )
    if has_lagging_standby:
        yield _finding(
            "note",
            "A commit waits for no standby, so a fail-over can lose acknowledged messages. "
            "synchronous_standby_names prevents that.",
        )
    if room < CONNECTIONS_OF_A_NODE and not database.is_pooled:
        yield _finding(
            "note",
            f"The server has room for {max(room, 0)} more connection(s), and a gateway uses up to "
            f"{CONNECTIONS_OF_A_NODE}. Before you add one, raise max_connections or use a pooler.",
        )
    if (apart := abs(clock.now_ms() / 1000 - now)) > _CLOCKS_APART_SECONDS:
        yield _finding(
            "note",
            f"This machine's clock is {apart:.0f} s from the database's. Cron jobs and time stamps "
            "go by each gateway's own clock, so synchronise them.",
        )


async def _direct_connection(database: Database) -> list[Finding]:
    if database.direct_options:
        try:
            async with DirectConnection(database).opened():
                pass
        except TurnkeeperError as error:
            return [_finding("problem", f"storage.directUrl cannot be used. {error}")]
    elif database.is_pooled:
        message = (
            "storage.url leads to a pooler, so gateways poll for news, and take over from a killed "
            f"one after {LEASE_SECONDS} s. storage.directUrl makes both quicker."
        )
        return [_finding("note", message)]
    return []


def _tables(database: Database, sql: Sql) -> Iterator[Finding]:
    place = database.schema
    version = schema.stored_version(place, sql) or 0
    names = (schema.own_tables(version),)
    if others := sorted(schema.schemas_with_tables(sql).keys() - {place}):
        message = f"Other schemas have tables of Turnkeeper's too. This config uses {place}."
        yield _finding("note", message, *others)
    schema.require_free_names(place, version, sql)
    if not version:
        if sql.execute(_MAY_CREATE, (place,)).fetchone()[0]:
            yield _finding("note", f"The first start makes the tables, in the schema {place}.")
        else:
            message = f"This role may not create the schema {place} or its tables. Grant CREATE."
            yield _finding("problem", message)
        return
    usable = dict(sql.execute(_TABLES, names).fetchall())
    if version == VERSION and (missing := sorted({*names[0]} - usable.keys())):
        yield _finding("problem", "Tables are missing. Restore the whole schema.", *missing)
    if closed := [table for table, is_usable in usable.items() if not is_usable]:
        message = "This role needs SELECT, INSERT, UPDATE and DELETE on these tables."
        yield _finding("problem", message, *closed)
    if readers := [role for (role,) in sql.execute(_READERS, names).fetchall()]:
        message = "These roles may read Turnkeeper's tables too. Revoke what is not meant."
        yield _finding("note", message, *readers)
    yield from _publications(version, sql)
    nodes, runs = sql.execute(_WORK).fetchone()
    if version < VERSION:
        yield _finding(
            "note",
            f"The tables are at version {version}. Stop all gateways, and the next start brings "
            f"them to version {VERSION}.",
        )
    if runs and not nodes:
        yield _finding("note", f"{runs} unfinished run(s) wait for a gateway to start.")
    (server,) = sql.execute("SHOW server_version").fetchone()
    yield _finding(
        "note",
        f"{database.name} is PostgreSQL {server.split()[0]}. The tables are in the schema {place}, "
        f"and {nodes} gateway(s) or program(s) are using them.",
    )


def _publications(version: int, sql: Sql) -> Iterator[Finding]:
    published = sql.execute(_PUBLISHED, (schema.own_tables(version),)).fetchall()
    if publications := sorted({name for name, _, _ in published}):
        message = "These publications copy Turnkeeper's tables, and so conversations, elsewhere."
        yield _finding("note", message, *publications)
    stuck = sorted({table for _, table, lacks_identity in published if lacks_identity})
    if stuck and version == VERSION:  # Migrating gives every table a key.
        message = (
            "These published tables have no replica identity, so their updates and deletions "
            "fail. Set REPLICA IDENTITY DEFAULT on each."
        )
        yield _finding("problem", message, *stuck)


async def _gaps(database: Database) -> list[Finding]:
    """A partial restore, or a subscriber that had not caught up, leaves these."""

    def next_transcripts(after: int, sql: Sql) -> list[tuple[int, str, bool]]:
        return sql.execute(_GAPS, (after,)).fetchall()

    damaged, last = list[str](), 0
    while some := await database.run(partial(next_transcripts, last)):
        damaged += [name for _, name, has_gap in some if has_gap]
        last = some[-1][0]
    message = f"{len(damaged)} transcript(s) lack some of their bytes. Restore them from a backup."
    shown = tuple(sorted(damaged)[:_NAMES_SHOWN])
    return [Finding("damaged-transcript", "problem", message, shown)] if damaged else []
