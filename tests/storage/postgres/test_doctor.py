"""What the doctor finds in a database."""

import pytest

from tests.storage.postgres.databases import as_shop, ask, make_tables, new_database
from tests.storage.postgres.test_hosted import PLACES, VERSION_1
from tests.world import World, say
from turnkeeper.admin.database_check import check_database
from turnkeeper.clock import Clock
from turnkeeper.config.schema import StorageConfig
from turnkeeper.disk import Disk
from turnkeeper.testing import FakeClock

pytestmark = pytest.mark.postgres


@pytest.fixture
def url(database_server):
    with new_database(database_server) as url:
        yield url


async def found(status, url, clock=None, **storage):
    findings = await check_database(StorageConfig(url, **storage), clock or Clock(), Disk())
    return " ".join(" ".join([f.message, *f.details]) for f in findings if f.status == status)


async def test_a_new_database_is_left_empty(url):
    assert "The first start makes the tables, in the schema turnkeeper" in await found("note", url)
    assert await found("problem", url) == ""
    assert "may not create" in await found("problem", as_shop(url), schema="ours")
    assert ask(url, PLACES) == []


async def test_tables_of_version_1_are_not_migrated(url):
    ask(url, VERSION_1.read_text())
    ask(url, "UPDATE nodes SET expires_at = now(); CREATE PUBLICATION everything FOR ALL TABLES")
    notes = await found("note", url)
    for words in ("at version 1", "schema public", "wait for a gateway", "elsewhere. everything"):
        assert words in notes
    assert await found("problem", url) == ""
    assert "Other schemas have tables" in await found("note", url, schema="turnkeeper")
    assert ask(url, "SELECT count(*) FROM turnkeeper_versions") == [(1,)]
    ask(url, "CREATE TABLE links (url text)")
    assert "have their names: links" in await found("problem", url)


@pytest.mark.parametrize(
    ("damage", "status", "words"),
    [
        ("INSERT INTO turnkeeper_versions VALUES (3)", "problem", "newer Turnkeeper"),
        ("DROP TABLE waits", "problem", "Restore the whole schema. waits"),
        (
            "ALTER DATABASE {name} SET default_transaction_read_only = on",
            "problem",
            "is read-only",
        ),
        (
            "CREATE PUBLICATION p FOR ALL TABLES; ALTER TABLE runs REPLICA IDENTITY NOTHING",
            "problem",
            "DEFAULT on each. runs",
        ),
        ("GRANT SELECT ON pieces TO PUBLIC", "note", "not meant. PUBLIC"),
    ],
)
async def test_it_notices(url, damage, status, words):
    make_tables(url)
    assert words not in await found(status, url)
    ask(url, damage.format(name=url.rpartition("/")[2]))
    assert words in await found(status, url)


async def test_it_names_the_tables_that_the_role_may_not_change(url):
    make_tables(url)
    shop = as_shop(url)
    assert "closed to this role" in await found("problem", shop)
    ask(url, "GRANT USAGE ON SCHEMA turnkeeper TO shop")
    ask(url, "GRANT ALL ON ALL TABLES IN SCHEMA turnkeeper TO shop")
    assert await found("problem", shop) == ""
    ask(url, "REVOKE DELETE ON tokens FROM shop")
    assert (await found("problem", shop)).endswith("on these tables. tokens")


async def test_it_finds_a_transcript_with_a_gap(database, tmp_path):
    async with World(tmp_path).open(database=database) as runtime:
        for key in ("whole", "torn"):
            await say(runtime.session(key), key)
        assert "1 gateway(s)" in await found("note", database)
    assert await found("problem", database) == ""
    ask(database, "DELETE FROM pieces WHERE start = 0 AND position('torn' IN data) > 0")
    assert "1 transcript(s) lack some of their bytes" in await found("problem", database)


async def test_it_tells_a_pooler_from_a_direct_connection(database, pooler, monkeypatch):
    pooled = pooler(database)
    assert "leads to a pooler" in await found("note", pooled)
    assert "pooler" not in await found("note", pooled, direct_url=database)
    assert await found("problem", pooled, direct_url=database) == ""
    monkeypatch.setattr("turnkeeper.storage.postgres.direct._ECHO_SECONDS", 0.2)
    assert "does not hear notifications" in await found("problem", pooled, direct_url=pooled)


async def test_it_compares_the_clocks(database):
    (clock := FakeClock()).set("2001-01-01T00:00:00Z")
    assert "clock is" in await found("note", database, clock)
    assert "clock is" not in await found("note", database)
