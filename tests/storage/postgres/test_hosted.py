"""PostgreSQL as a host hands it out: a pooler, a plain role, other tables, and a publication."""

import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import psycopg
import pytest
import trio

from tests.storage.postgres.databases import SCRIPT, as_shop, ask, new_database, poll_seldom
from tests.world import World, in_a_thread, say, texts, until
from turnkeeper import ConfigError, StorageError
from turnkeeper.admin.migration.command import migrate_state
from turnkeeper.config.load import load_config
from turnkeeper.disk import Disk
from turnkeeper.storage.postgres import lifecycle
from turnkeeper.storage.postgres.database import Database
from turnkeeper.storage.postgres.direct import CHANNEL, DirectConnection
from turnkeeper.storage.postgres.lifecycle import open_database
from turnkeeper.storage.postgres.schema import own_tables

pytestmark = pytest.mark.postgres

VERSION_1 = Path(__file__).parents[1] / "version_1/postgres.sql"
SETTINGS = """SELECT current_setting('synchronous_commit'), current_setting('search_path'),
current_setting('transaction_isolation'), current_setting('idle_in_transaction_session_timeout'),
split_part(current_setting('application_name'), ' ', 2)"""
PLACES = "SELECT schemaname FROM pg_tables WHERE tablename = 'turnkeeper_versions' ORDER BY 1"


@pytest.fixture
def url(database_server):
    """An empty database, as its administrator."""
    with new_database(database_server) as url:
        yield url


@pytest.fixture
def shop(url):
    """The same, as a role that owns it and has no other right."""
    shop = as_shop(url)
    ask(url, f"ALTER DATABASE {url.rpartition('/')[2]} OWNER TO shop")
    return shop


@pytest.fixture
def world(tmp_path, monkeypatch):
    poll_seldom(monkeypatch)
    return World(tmp_path / "state")


async def talk(world, url, text="hi", **storage):
    """One turn in a new runtime. Returns all that has been said in the session."""
    async with world.open({"storage": {"url": url, **storage}}) as runtime:
        await say(runtime.session(), text)
        return (await texts(runtime.session()))[::2]


def on_every_session(pooled, statement):
    """Open transactions make the pooler hand out each of its sessions of the server."""
    clients = [psycopg.connect(pooled, prepare_threshold=None) for _ in range(8)]
    try:
        results = [client.execute(statement) for client in clients]
        found = {each.fetchone() for each in results if each.description}
        for client in clients:
            client.commit()
        return found
    finally:
        for client in clients:
            client.close()


# A pooler


async def test_many_turns_pass_through_a_pooler_and_leave_nothing_in_its_sessions(
    tmp_path, shop, pooler
):
    async def converse(session):
        for number in range(8):
            assert await say(session, f"m{number}") == f"re: m{number}"

    before = on_every_session(pooler(shop), SETTINGS)
    async with World(tmp_path).open(database=pooler(shop), disk=Disk()) as runtime:
        async with trio.open_nursery() as nursery:
            for number in range(8):
                nursery.start_soon(converse, runtime.session(f"s{number}"))
        left = """SELECT (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_listening_channels()),
        (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())"""
        assert on_every_session(pooler(shop), left) == {(0, 0, 0)}
        assert on_every_session(pooler(shop), SETTINGS) == before


async def test_what_other_clients_leave_in_a_poolers_sessions_does_not_reach_us(shop, pooler):
    on_every_session(
        pooler(shop),
        """SET synchronous_commit = off; SET search_path = elsewhere;
        SET default_transaction_isolation = serializable; CREATE TEMP TABLE nodes (x int)""",
    )

    def look(sql):
        sql.execute("SELECT expires_at FROM nodes")
        return sql.execute(SETTINGS).fetchone()

    async with open_database(pooler(shop), Disk()) as pool:
        ours = ("on", '"turnkeeper", pg_temp', "read committed")
        name = pool.node_id
        assert {await pool.transact(look) for _ in range(10)} == {(*ours, "3s", name)}
        assert {await pool.run(look) for _ in range(10)} == {(*ours, "30s", name)}
        assert (await pool.transact(look, sync=False))[0] == "off"


async def test_only_a_connection_that_keeps_its_session_prepares_statements(shop, pooler):
    def prepared(sql):
        for number in range(10):
            sql.execute("SELECT ?::int", (number,))
        return sql.execute("SELECT count(*) FROM pg_prepared_statements").fetchone()[0]

    for url, count in [(shop, 1), (pooler(shop), 0)]:
        async with open_database(url, Disk()) as pool:
            assert await pool.run(prepared) == count


async def test_migrate_passes_through_a_pooler(world, shop, pooler, tmp_path):
    async with world.open() as runtime:
        await say(runtime.session(), "in files")
    before = on_every_session(pooler(shop), SETTINGS)
    copy = partial(migrate_state, load_config(world.state), pooler(shop), to_database=True)
    await in_a_thread(copy)
    assert await talk(World(tmp_path / "other"), pooler(shop)) == ["in files", "hi"]
    assert on_every_session(pooler(shop), SETTINGS) == before


@pytest.mark.parametrize("leads_to", ["the server", "the pooler", "another database", "nothing"])
async def test_a_direct_url_is_used_only_if_it_is_direct(
    database_server, url, pooler, leads_to, caplog, monkeypatch
):
    direct_url = {
        "the server": url,
        "the pooler": pooler(url),
        "another database": database_server,
        "nothing": f"{url}_gone",
    }[leads_to]
    if leads_to != "the server":
        monkeypatch.setattr("turnkeeper.storage.postgres.direct._ECHO_SECONDS", 0.2)
    heard = []
    async with (
        open_database(pooler(url), Disk(), direct_url=direct_url) as pool,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon((direct := DirectConnection(pool)).listen, heard.append)
        with trio.fail_after(30):
            while direct.can_listen and not heard:
                await pool.run(lambda sql: sql.execute(f"SELECT pg_notify({CHANNEL}, 'news')"))
                await trio.sleep(0.05)
        nursery.cancel_scope.cancel()
    is_used = leads_to == "the server"
    assert (bool(heard), "Working without storage.directUrl" in caplog.text) == (
        is_used,
        not is_used,
    )


# A schema of its own


async def test_the_tables_leave_an_applications_alone(world, url, shop, pooler):
    ask(shop, "CREATE TABLE sessions (cart text); CREATE TABLE tokens (secret text)")
    ask(shop, "INSERT INTO sessions VALUES ('socks')")
    await talk(world, shop, "direct")
    assert await talk(world, pooler(shop), "pooled") == ["direct", "pooled"]
    statement = "SELECT tablename FROM pg_tables WHERE schemaname = %s"
    assert sorted(ask(url, statement, "public")) == [("sessions",), ("tokens",)]
    assert sorted(name for (name,) in ask(url, statement, "turnkeeper")) == own_tables()
    assert ask(shop, "TABLE sessions") == [("socks",)]
    with pytest.raises(ConfigError, match="have their names: sessions, tokens"):
        await talk(world, shop, schema="public")


async def test_two_schemas_of_one_database_share_no_session_and_no_news(world, shop):
    odd = 'it\'s "staging"? 100% 字'
    await talk(world, shop, "live")
    assert await talk(world, shop, "test", schema=odd) == ["test"]
    assert await talk(world, shop, "again") == ["live", "again"]
    channels = set()
    for schema in (None, odd, "x" * 63):
        async with open_database(shop, Disk(), schema) as pool:
            notify = f"SELECT {CHANNEL}, pg_notify({CHANNEL}, '')"
            channels.add(await pool.run(lambda sql, notify=notify: sql.execute(notify).fetchone()))
    assert len(channels) == 3


@pytest.mark.parametrize("schema", ["pg_mine", "x" * 64, "a\0b", "$user"])
async def test_a_schema_that_cannot_be_is_refused(world, shop, schema):
    with pytest.raises(ConfigError, match=r"storage\.schema"):
        await talk(world, shop, schema=schema)


async def test_a_search_path_in_the_url_chooses_the_schema(world, url, shop):
    ask(shop, "CREATE SCHEMA tenant")
    await talk(world, shop, "ours")
    assert await talk(world, f"{shop}?options=-csearch_path%3Dtenant") == ["hi"]
    assert ask(url, PLACES) == [("tenant",), ("turnkeeper",)]


async def test_a_role_that_may_make_no_schema_uses_the_one_that_it_has(world, url):
    shop = as_shop(url)
    ask(url, "GRANT CREATE ON SCHEMA public TO shop")
    await talk(world, shop, "first")
    ask(url, f"GRANT CREATE ON DATABASE {url.rpartition('/')[2]} TO shop")
    assert await talk(world, shop) == ["first", "hi"]
    assert ask(url, PLACES) == [("public",)]


async def test_a_role_that_may_only_use_the_tables_is_enough_once_they_are_made(world, url):
    shop = as_shop(url)
    await talk(world, url, "first")
    with pytest.raises(StorageError, match="closed to this role"):
        await talk(world, shop)
    ask(url, "GRANT USAGE ON SCHEMA turnkeeper TO shop")
    ask(url, "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA turnkeeper TO shop")
    assert await talk(world, shop) == ["first", "hi"]


async def test_the_tables_of_version_1_are_found_where_they_are(world, url, shop, pooler):
    ask(shop, VERSION_1.read_text())
    ask(shop, "UPDATE nodes SET expires_at = now(); CREATE SCHEMA turnkeeper")
    ask(url, "CREATE PUBLICATION everything FOR ALL TABLES")
    on_every_session(pooler(shop), "SET search_path = elsewhere")
    async with world.open(database=pooler(shop)) as runtime:
        assert await texts(runtime.session("done")) == ["answered 字", "re: answered 字"]
    assert ask(url, PLACES) == [("public",)]

    await talk(world, shop, schema="turnkeeper")
    with pytest.raises(ConfigError, match="public and turnkeeper each have tables"):
        await talk(world, shop)


async def test_version_1_beside_tables_with_the_new_names_says_how_to_move_out(world, url, shop):
    ask(shop, VERSION_1.read_text())
    ask(shop, "UPDATE nodes SET expires_at = now()")
    ask(shop, "CREATE TABLE links AS SELECT 'ours' AS url; CREATE VIEW usage AS SELECT 1")
    with pytest.raises(ConfigError, match="have their names: links, usage") as refusal:
        await talk(world, shop)
    assert ask(shop, "TABLE turnkeeper_versions") == [(1,)]

    ask(shop, str(refusal.value).partition("\n")[2])
    async with world.open(database=shop) as runtime:
        assert await texts(runtime.session("done")) == ["answered 字", "re: answered 字"]
    assert ask(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == [("links",)]
    assert ask(shop, "TABLE links") == [("ours",)]


async def test_a_migration_may_take_longer_than_any_other_statement(url, monkeypatch):
    ask(url, VERSION_1.read_text())
    ask(url, "UPDATE nodes SET expires_at = now()")
    ask(url, f"ALTER DATABASE {url.rpartition('/')[2]} SET statement_timeout = '1min'")
    has_no_limit = "current_setting('statement_timeout') = '0'"
    ask(url, f"ALTER TABLE turnkeeper_versions ADD CHECK ({has_no_limit}) NOT VALID")
    watched = []
    monkeypatch.setattr(lifecycle, "STATEMENT_SECONDS", 0.1)
    monkeypatch.setattr(Database, "cut_silent_connections", lambda pool: watched.append(pool))

    async def start():
        async with open_database(url, Disk()):
            pass

    with trio.fail_after(30), psycopg.connect(url) as holder:
        holder.execute("LOCK TABLE recall_passages")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(start)
            await until(lambda: watched and ask(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
            is_cut = any(pool._busy for pool in watched)
            holder.commit()
    assert not is_cut
    assert ask(url, "SELECT count(*) FROM turnkeeper_versions") == [(2,)]


# Logical replication


def test_every_table_that_can_be_published_has_a_primary_key(database):
    statement = """SELECT relname FROM pg_class
    WHERE relnamespace = 'turnkeeper'::regnamespace AND relkind = 'r' AND relpersistence = 'p'
    AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)"""
    assert ask(database, statement) == []


@pytest.fixture
def other_server():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        url = subprocess.check_output([SCRIPT, "start", folder], text=True).strip()
        yield url
        subprocess.run([SCRIPT, "stop", folder, "immediate"], check=True)


@pytest.fixture
def subscriber(url, other_server):
    """Call it once both sides have the tables. It returns a function that awaits the copy."""

    def contents(side):
        statement = "SELECT relname FROM pg_class WHERE relpersistence = 'p' AND relname = ANY(%s)"
        names = ask(side, statement, own_tables())
        return {n: ask(side, f"SELECT t::text FROM {n} AS t ORDER BY 1") for (n,) in names}

    def catch_up():
        deadline = time.monotonic() + 60
        while contents(other_server) != contents(url) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert contents(other_server) == contents(url)
        ask(other_server, "DROP SUBSCRIPTION copy")

    def subscribe():
        ask(other_server, "DELETE FROM nodes")
        ask(url, "DELETE FROM nodes; CREATE PUBLICATION everything FOR ALL TABLES")
        ask(
            other_server,
            f"""CREATE SUBSCRIPTION copy CONNECTION '{url}' PUBLICATION everything
            WITH (copy_data = false)""",
        )
        return catch_up

    return subscribe


async def test_a_subscriber_gets_every_change_and_can_take_the_primarys_place(
    world, url, other_server, subscriber
):
    for side in (url, other_server):
        async with open_database(side, Disk()):
            pass
    catch_up = subscriber()
    async with world.open(database=url) as runtime:
        kept, erased = runtime.session(), runtime.session("erased")
        for session in (kept, erased):
            await say(session, "my locker is 4711")
            assert await session.search("locker")
            await session.patch(category="lockers")
        assert await runtime.search("locker")
        await erased.erase()
        await kept.compact()
    assert ask(url, "SELECT count(*) FROM recall_words") != [(0,)]
    catch_up()

    async with world.open(database=other_server) as runtime:
        assert await say(runtime.session(), "still there?") == "re: still there?"
        assert await runtime.session().search("locker")
        assert await runtime.search("still")
