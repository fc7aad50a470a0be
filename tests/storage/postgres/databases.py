"""Databases on the test server, and a `World` whose runtimes use one."""

import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tests.stores import snapshot
from tests.world import World
from turnkeeper.admin.migration.database import DatabaseSide
from turnkeeper.admin.migration.files import FileSide
from turnkeeper.config.load import load_config
from turnkeeper.errors import WritesRefusedError
from turnkeeper.storage.postgres import lease, lifecycle, peers, vacuum
from turnkeeper.storage.postgres.connection import Connection
from turnkeeper.storage.postgres.schema import find_schema, migrate
from turnkeeper.storage.sql.migrations import MIGRATIONS
from turnkeeper.testing import InlineDisk

SCRIPT = Path(__file__).parents[3] / "tools/postgres.sh"

_kept = {}


@contextmanager
def connected(url):
    """A new connection takes longer than most tests, so a `new_database` keeps one."""
    if url in _kept:
        yield _kept[url]
        return
    options = {"autocommit": True, "client_encoding": "UTF8", "prepare_threshold": None}
    with psycopg.connect(url, **options) as connection:
        yield connection


def ask(url, statement, *parameters):
    with connected(url) as connection:
        done = connection.execute(statement, parameters or None)
        return done.fetchall() if done.description else None


@contextmanager
def new_database(server, options=""):
    name = f"test_{os.urandom(6).hex()}"
    ask(server, f"CREATE DATABASE {name} {options}")
    url = f"{server.rpartition('/')[0]}/{name}"
    try:
        with connected(url) as _kept[url]:
            yield url
    finally:
        _kept.pop(url, None)
        ask(server, f"DROP DATABASE {name} WITH (FORCE)")


def as_shop(url):
    """`url` for a role that has no special right, and no schema of its own name."""
    with suppress(psycopg.errors.DuplicateObject, psycopg.errors.UniqueViolation):
        ask(url, "CREATE ROLE shop LOGIN")
    return url.replace("//turnkeeper@", "//shop@")


@contextmanager
def new_pooler(server):
    """PgBouncer in transaction mode. Gives a function from a URL of `server` to one through it."""
    # Not in pytest's own folder, which the pooler's user cannot enter.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        url = subprocess.check_output([SCRIPT, "pool", folder, server], text=True)
        ports = [f":{urlsplit(each).port}/" for each in (server, url)]
        try:
            yield lambda direct: direct.replace(*ports)
        finally:
            subprocess.run([SCRIPT, "unpool", folder], check=True)


def tables(url):
    statement = """SELECT tablename FROM pg_tables
    WHERE schemaname = current_schema() AND tablename <> 'turnkeeper_versions'"""
    return [table for (table,) in ask(url, statement)]


def empty(url):
    ask(url, ";".join(f"DELETE FROM {table}" for table in tables(url)))


def tables_holding(url, text):
    with connected(url) as connection:
        dumps = {t: connection.execute(f"SELECT * FROM {t}").fetchall() for t in tables(url)}
    return sorted(table for table, found in dumps.items() if text in repr(found))


@contextmanager
def cut_off(runtime):
    """Within the block, the runtime's connections are refused."""

    def refuse(options=None):
        raise WritesRefusedError("The test has cut this node off.")

    database = runtime.storage.database
    database.connect = refuse
    database.close()
    try:
        yield
    finally:
        del database.connect


def expire(url, runtime):
    """Leases go by the database's clock, which mock time does not move."""
    ask(url, "UPDATE nodes SET expires_at = now() WHERE id = %s", runtime.storage.database.node_id)


def poll_seldom(monkeypatch):
    """A lone node has nothing to find, and a month of mock time would be millions of polls."""
    day = 86_400
    for module, name in [
        (lease, "RENEW_SECONDS"),
        (peers, "POLL_SECONDS"),
        (vacuum, "PAUSE_SECONDS"),
        (lifecycle, "STATEMENT_SECONDS"),
    ]:
        monkeypatch.setattr(module, name, day)
    monkeypatch.setattr(lease, "_STALE_SECONDS", 2 * day)
    monkeypatch.setattr(peers.Peers, "_seconds_to_mail_poll", lambda self: day)


class DatabaseWorld(World):
    """What a test has put in the folder is copied to the database as a runtime opens, and what
    the database holds is copied back as it closes. In between, the folder is out of date.
    """

    def __init__(self, state, url):
        super().__init__(state)
        self.url = url
        self._exported = None
        self._journal = []
        self._has_opened = False

    @asynccontextmanager
    async def open(self, config=None, **options):
        settings = load_config(self.state, config)
        if snapshot(self.state / "agents") != self._exported:
            empty(self.url)
            self._copy(settings, to_database=True)
        self._has_opened = True
        try:
            async with super().open(config, database=self.url, **options) as runtime:
                yield runtime
        finally:
            if ask(self.url, "SELECT 1 FROM nodes"):
                shutil.rmtree(self.state / "agents", ignore_errors=True)
                self._copy(settings, to_database=False)
                self._exported = snapshot(self.state / "agents")

    @asynccontextmanager
    async def open_and_kill(self, config=None, **options):
        with ExitStack() as dead:
            async with self.open(config, drain_seconds=0, **options) as runtime:
                yield runtime
                dead.enter_context(cut_off(runtime))
                expire(self.url, runtime)

    def rows(self):
        if not self._has_opened:
            return super().rows()
        statement = "SELECT session_key, data FROM session_rows WHERE agent_id = 'main'"
        return {key: json.loads(data) for key, data in ask(self.url, statement) if data}

    def _copy(self, config, *, to_database):
        with connected(self.url) as raw, closing(sqlite3.connect(":memory:")) as journal:
            journal.executescript(
                "\n".join(self._journal if to_database else ())
                or "".join(m.shared for m in MIGRATIONS)
            )
            with raw.transaction():
                source = DatabaseSide("the database", Connection(raw))
                target = FileSide(config, InlineDisk(), journal)
                if to_database:
                    source, target = target, source
                for part in sorted(source.parts()):
                    target.write(part, source.read(part))
                target.finish()
            self._journal = list(journal.iterdump())


async def copy_out(storage, path):
    def copy():
        if stamp := storage.reader.stamp(path):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_bytes(storage.reader.read_at(stamp.inode, 0, stamp.size))

    await storage.reader.run(copy)
    return Path(path)


def make_tables(url):
    """The test server's role is called turnkeeper, so that schema is on its search path."""
    with connected(url) as raw:
        schema = find_schema(sql := Connection(raw))
        with raw.transaction():
            migrate(schema, sql)
