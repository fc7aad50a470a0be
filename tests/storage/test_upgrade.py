"""Stores that version 1 wrote, as `version_1/write.py` left them when it was killed."""

import sqlite3
import subprocess
from contextlib import asynccontextmanager, closing
from pathlib import Path

import pytest
import trio

from tests.storage.postgres.databases import ask, connected, make_tables, new_database, poll_seldom
from tests.stores import snapshot
from tests.world import World, in_a_thread, say, texts
from turnkeeper import Query
from turnkeeper.admin.doctor import examine
from turnkeeper.admin.migration.command import migrate_state
from turnkeeper.config.load import load_config
from turnkeeper.errors import StateDirInUseError
from turnkeeper.storage.files import journal
from turnkeeper.storage.opening import read_storage
from turnkeeper.storage.postgres.connection import Connection
from turnkeeper.storage.sql import migrations
from turnkeeper.testing import InlineDisk

STORES = Path(__file__).with_name("version_1")
CONFIG = {
    "agents": {"defaults": {"compaction": {"keepRecentTokens": 100}}},
    "session": {"dmScope": "per-channel-peer"},
}
BOTH = pytest.mark.parametrize(
    "backend", ["files", pytest.param("postgres", marks=pytest.mark.postgres)]
)
SCHEMA = """SELECT * FROM (
    SELECT table_name::text AS owner, concat(column_name, data_type, is_nullable, column_default)
    FROM information_schema.columns WHERE table_schema = 'public'
    UNION ALL SELECT tablename, indexdef FROM pg_indexes WHERE schemaname = 'public'
) AS parts WHERE owner <> 'turnkeeper_versions' ORDER BY 1, 2"""


@pytest.fixture
def old_files(tmp_path):
    subprocess.run(["tar", "-xzf", STORES / "files.tar.gz", "-C", tmp_path], check=True)
    return tmp_path / "state"


@pytest.fixture
def old_database(database_server, monkeypatch):
    poll_seldom(monkeypatch)
    with new_database(database_server) as url:
        ask(url, (STORES / "postgres.sql").read_text())
        ask(url, "UPDATE nodes SET expires_at = now()")
        yield url


@pytest.fixture
def url(request, world, backend):
    """The database, or `None` with the files in the world's folder."""
    found = request.getfixturevalue("old_files" if backend == "files" else "old_database")
    return None if backend == "files" else found


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "state")


@asynccontextmanager
async def upgraded(world, url, charged=None):
    async def charge() -> str:
        """Charge the card."""
        charged.append(True)

    world.clock.set("2027-01-02T12:05:00Z")
    async with world.open(CONFIG, database=url, tools=[charge]) as runtime:
        with trio.fail_after(600):
            while await runtime.storage.unfinished_runs():  # noqa: ASYNC110
                await trio.sleep(1)
        yield runtime


async def assert_runs_resumed(runtime):
    async def status(run_id):
        return (await (await runtime.find_run(run_id)).outcome()).status

    statuses = [await status(each) for each in ("running", "aborted", "queued", "in-a-tool")]
    assert statuses == ["reply", "aborted", "reply", "reply"]
    said = [text for text in await texts(runtime.session("busy")) if text]
    assert said == ["running", "re: running", "aborted", "queued", "re: queued"]
    assert (await runtime.session("long").info()).row.compaction_count == 1


@BOTH
async def test_its_unfinished_runs_resume_and_no_tool_runs_again(world, url):
    async with upgraded(world, url, charged := []) as runtime:
        await assert_runs_resumed(runtime)
        assert (await texts(runtime.session("tool"))).count("pay") == 1
    assert not charged
    assert any("the facts" in repr(request) for request in world.model.requests)


@BOTH
async def test_its_rows_keys_deliveries_jobs_tokens_and_notes_are_all_there(world, url):
    async with upgraded(world, url) as runtime:
        done, storage = runtime.session("done"), runtime.storage
        assert (await runtime.sessions()).total == 7
        assert (await done.info()).row.label == "patched last"
        by_id = Query(session_id=(await done.info()).row.session_id, search="PATCHED")
        assert [each.key for each in (await runtime.sessions(by_id)).sessions] == [done.key]
        for key, text in [("early", "before the reset"), ("command", "/new")]:
            assert (await done.send(text, idempotency_key=key)).repeated
        assert await say(done, "answered 字", idempotency_key="answered") == "re: answered 字"
        assert await texts(done) == ["answered 字", "re: answered 字"]

        deliveries = runtime.deliveries()
        old, resumed = await anext(deliveries), await anext(deliveries)
        assert (old.route.peer, old.text) == ("5550100", "re: undelivered")
        assert (old.metadata, resumed.route.account) == ({"ticket": 7}, "b")

        assert (await storage.tokens.find("tk_not-a-real-secret")).id == "ann"
        assert await storage.notes(done.key, None).read() == {"2027-01-02": "a note\n"}
        assert await storage.has_answered("http://127.0.0.1:9/v1")
        assert (await runtime.cron.runs()).total == 1
        await trio.sleep(3600)
        assert [run.status for run in (await runtime.cron.runs()).entries] == ["ok", "ok"]


async def test_reading_an_old_journal_leaves_it_at_its_version(world, old_files):
    def stored():
        return {name: data for name, data in snapshot(old_files).items() if "-shm" not in name}

    before = stored()
    async with read_storage(load_config(old_files), world.clock, InlineDisk()) as storage:
        assert len(await storage.unfinished_runs()) == 6
        assert (await storage.read_row("agent:main:done")).label == "patched last"
    findings = await examine(old_files, clock=world.clock, disk=InlineDisk())
    assert "damaged-journal" not in {finding.kind for finding in findings}
    assert stored() == before


async def test_a_migration_that_fails_changes_nothing(world, old_files, monkeypatch):
    def fail(sql):
        raise KeyError

    with monkeypatch.context() as patch:
        *earlier, last = migrations.MIGRATIONS
        patch.setattr(migrations, "MIGRATIONS", (*earlier, last._replace(rewrite=fail)))
        with pytest.raises(KeyError):
            async with world.open():
                pass
    async with upgraded(world, None) as runtime:
        await assert_runs_resumed(runtime)


def test_the_frozen_text_is_the_journal_that_version_1_made(old_files):
    statement = "SELECT name, sql FROM sqlite_master ORDER BY name"
    with (
        closing(sqlite3.connect(old_files / "turnkeeper/journal.sqlite")) as old,
        closing(sqlite3.connect(":memory:")) as new,
    ):
        journal.migrate(new, 0, 1)
        assert new.execute(statement).fetchall() == old.execute(statement).fetchall()


@pytest.mark.postgres
def test_the_frozen_text_is_the_database_that_version_1_made(database_server, old_database):
    with new_database(database_server) as new, connected(new) as raw:
        migrations.apply(Connection(raw), "postgres", 0, 1)
        assert ask(new, SCHEMA) == ask(old_database, SCHEMA)


@pytest.mark.postgres
async def test_a_database_is_not_migrated_under_an_older_node(world, old_database):
    ask(old_database, "UPDATE nodes SET expires_at = now() + interval '1 hour'")
    before = ask(old_database, SCHEMA)
    with pytest.raises(StateDirInUseError, match="Stop all nodes first"):
        async with world.open(database=old_database):
            pass
    assert ask(old_database, SCHEMA) == before


@pytest.mark.postgres
def test_an_older_node_that_wakes_after_the_migration_gets_no_lease(old_database):
    make_tables(old_database)
    renewal = """INSERT INTO nodes VALUES ((SELECT id FROM nodes), now() + interval '8 seconds')
    ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at"""
    with pytest.raises(Exception, match="not-null"):
        ask(old_database, renewal)


@pytest.mark.postgres
async def test_old_files_move_to_an_empty_old_database(world, old_files, old_database):
    tables = "nodes, sessions, session_rows, transcripts, pieces, notes, runs, deliveries, tokens"
    ask(old_database, f"TRUNCATE {tables}, cron_jobs, cron_runs")
    make_tables(old_database)
    ask(old_database, "INSERT INTO answered_addresses VALUES ('another')")
    await in_a_thread(lambda: migrate_state(load_config(old_files), old_database, to_database=True))
    async with upgraded(world, old_database) as runtime:
        await assert_runs_resumed(runtime)
