import json
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import pytest
import trio
import trio.testing
from click.testing import CliRunner

from tests.storage.postgres.databases import ask, poll_seldom, tables_holding
from tests.stores import put_rows, snapshot
from tests.world import MAIN, World, hang, say, texts, until
from turnkeeper import Inbound, open_runtime
from turnkeeper.admin.migration import database as migration_database
from turnkeeper.admin.migration.command import migrate_state
from turnkeeper.cli import main
from turnkeeper.config.load import load_config
from turnkeeper.runtime.background.cron.jobs import AgentTurn, NewJob
from turnkeeper.runtime.background.cron.schedule import Every
from turnkeeper.storage.sql import tokens
from turnkeeper.storage.sql.migrations import columns_by_table
from turnkeeper.transcript.messages import Sender

pytestmark = pytest.mark.postgres


def on_mock_time(function):
    return trio.run(function, clock=trio.testing.MockClock(autojump_threshold=0))


def command(state, *words, code=0):
    result = CliRunner().invoke(main, ["--state-dir", str(state), *words], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def contents(state):
    """All that a migration has to carry, read without the product's help."""
    files = {name: data for name, data in snapshot(state).items() if not name.endswith(".lock")}
    kept = {name: data for name, data in files.items() if ".jsonl" in name or name.endswith(".md")}
    stores = {name: json.loads(files[name]) for name in files if name.endswith("/sessions.json")}
    with closing(sqlite3.connect(state / "turnkeeper/journal.sqlite")) as journal:
        tables = {t: sorted(journal.execute(f"SELECT * FROM {t}")) for t in columns_by_table()}
    return kept, stores, tables


@pytest.fixture
def used(tmp_path):
    """A state directory whose runtime was killed, with something of every kind in it."""
    world = World(tmp_path / "used")

    async def live():
        put_rows(world.folder, {"global": {"sessionId": "legacy", "odd": 1.0}})
        async with world.open_and_kill() as runtime:
            storage, routed = runtime.storage, runtime.route(Inbound("sms", "1"))
            await say(
                runtime.session(routed.key), "x" * 1_500_000, idempotency_key="big", respond=False
            )
            await routed.reset()
            await say(routed, "routed")
            await say(runtime.session(), "one", idempotency_key="one")
            await storage.notes(routed.key, None).append("2027-01-02", "private")
            await storage.notes(MAIN, world.state / "workspace").append("2027-01-02", "shared")
            job = await runtime.cron.add(
                NewJob(name="job", schedule=Every(10**10), payload=AgentTurn("report"))
            )
            await runtime.cron.run(job.id)
            await trio.sleep(1)
            token = tokens.Token("t", "*", Sender("ann"), 0, None)
            await storage.tokens.add(token)
            world.model.otherwise = hang
            for text in ("two", "three"):
                await runtime.session().send(text, idempotency_key=text)
            await runtime.session().patch(label="only in the journal")
            await until(lambda: world.sent()[-1] == "two")
        (world.folder / "damaged.jsonl").write_bytes(b'\xff\0{"torn')
        (world.folder / "empty.jsonl").write_bytes(b"")

    on_mock_time(live)
    return world.state


def fill_empty_tables(state):
    """So that a table which a later migration adds is put to the test too."""
    samples = {"TEXT": "字 ' ?", "BIGINT": 2**40, "BYTEA": b"\0\xff", "SERIAL_KEY": 7}
    with closing(sqlite3.connect(state / "turnkeeper/journal.sqlite")) as journal, journal:
        for table, columns in columns_by_table().items():
            if not journal.execute(f"SELECT 1 FROM {table}").fetchone():
                row = [samples[declared] for declared in columns.values()]
                journal.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)


def test_there_and_back_gives_the_same_bytes_rows_and_records(used, database, tmp_path):
    fill_empty_tables(used)
    assert "Copied and verified 4 sessions, 6 transcripts, 2 notes" in command(
        used, "migrate", "--to", database
    )
    command(back := tmp_path / "back", "migrate", "--from", database)
    _, stores, tables = contents(used)
    assert contents(back) == contents(used)
    assert all(tables.values()), "a table was not put to the test"
    assert "only in the journal" in str(stores)
    for path in used.glob("agents/main/sessions/*.jsonl.reset.*"):
        copy = back / path.relative_to(used)
        assert copy.stat().st_mtime_ns // 10**6 == path.stat().st_mtime_ns // 10**6


@pytest.mark.parametrize("name", ["basic", "compact", "rotate"])
def test_what_openclaw_wrote_comes_back_the_same(shared, database, tmp_path, name):
    source = shutil.copytree(shared / f"openclaw/fixtures/{name}/agents", tmp_path / "a/agents")
    before = snapshot(source)
    command(source.parent, "migrate", "--to", database)
    command(tmp_path / "back", "migrate", "--from", database)
    assert contents(tmp_path / "back") == contents(source.parent)
    assert snapshot(source) == before


def test_the_database_carries_on_where_the_files_stopped(used, database, tmp_path, monkeypatch):
    async def carry_on():
        async with World(tmp_path / "node").open(database=database) as runtime:
            session = runtime.session()
            assert (await session.send("one", idempotency_key="one")).repeated
            await say(session, "four")
            assert (await texts(session))[::2] == ["one", "two", "three", "four"]
            assert (await anext(runtime.deliveries())).text == "re: routed"

    poll_seldom(monkeypatch)
    command(used, "migrate", "--to", database)
    on_mock_time(carry_on)


@pytest.mark.parametrize("to_database", [True, False])
def test_one_that_is_cut_short_is_finished_by_another(used, database, tmp_path, to_database):
    state = used if to_database else tmp_path / "back"
    if not to_database:
        command(used, "migrate", "--to", database)

    def crash(last, stage, done, total):
        if stage == "Copying" and done == last:
            raise KeyboardInterrupt

    config = load_config(state)
    for last in (1, 4, 3, 2):
        with pytest.raises(KeyboardInterrupt):
            migrate_state(
                config, database, to_database=to_database, on_progress=partial(crash, last)
            )
        assert not to_database or not ask(database, "SELECT 1 FROM pieces")
    way = "--to" if to_database else "--from"
    assert "Copied and verified" in command(state, "migrate", way, database)
    assert "already has the same" in command(state, "migrate", way, database)


def test_a_copy_that_differs_is_noticed_and_not_kept(used, database, monkeypatch):
    monkeypatch.setattr(migration_database, "add_note", lambda *given: None)
    assert "differs" in command(used, "migrate", "--to", database, code=74)
    assert tables_holding(database, "routed") == []


def test_a_target_that_has_anything_else_is_refused_and_unchanged(used, database, tmp_path):
    command(used, "migrate", "--to", database)
    with (used / "agents/main/sessions/empty.jsonl").open("a") as file:
        file.write("later\n")
    before = contents(used)
    for way in ("--to", "--from"):
        assert "is not empty" in command(used, "migrate", way, database, code=2)
    put_rows(tmp_path / "other/agents/ops/sessions", {"agent:ops:main": {"sessionId": "s"}})
    assert "is not empty" in command(tmp_path / "other", "migrate", "--from", database, code=2)
    assert (contents(used), tables_holding(database, "later")) == (before, [])


def test_a_workspace_that_stayed_behind_gets_the_notes_added_since(used, database, tmp_path):
    command(used, "migrate", "--to", database)
    ask(database, "INSERT INTO notes VALUES (DEFAULT, 'workspace:main', '2027-01-02', 'more')")
    shutil.copytree(used / "workspace", tmp_path / "back/workspace")
    command(tmp_path / "back", "migrate", "--from", database)
    assert (tmp_path / "back/workspace/memory/2027-01-02.md").read_text() == "shared\nmore"


@pytest.mark.parametrize("way", ["--to", "--from"])
@pytest.mark.parametrize("live", ["files", "database"])
async def test_a_side_that_is_in_use_is_refused(tmp_path, database, way, live):
    async with open_runtime(tmp_path, database=database if live == "database" else None):
        said = await trio.to_thread.run_sync(
            lambda: command(tmp_path, "migrate", way, database, code=75)
        )
    assert "Stop " in said


def test_nothing_to_copy_is_an_error_and_so_is_no_direction(tmp_path, database):
    assert "no state directory" in command(tmp_path / "typo", "migrate", "--to", database, code=2)
    assert "nothing in" in command(tmp_path / "new", "migrate", "--from", database, code=2)
    assert "Give one of" in command(tmp_path, "migrate", code=2)


def test_a_new_directory_does_not_guess_which_schema_to_copy(used, database, tmp_path):
    back = tmp_path / "back"
    said = command(used, "migrate", "--to", database, "--schema", "staging")
    assert "(schema staging)" in said
    assert "only if storage.schema is staging" in said
    assert "staging" in command(back, "migrate", "--from", database, code=2)
    command(used, "migrate", "--to", database)
    assert "staging, turnkeeper" in command(back, "migrate", "--from", database, code=2)
    assert not back.exists()
    command(back, "migrate", "--from", database, "--schema", "staging")
    assert contents(back) == contents(used)
