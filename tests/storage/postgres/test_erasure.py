import pytest

from tests.storage.postgres.databases import tables_holding
from tests.stores import add_row, archived, write_file
from tests.world import say, texts
from turnkeeper import Inbound, UnavailableError
from turnkeeper.storage.postgres import erasure, vacuum
from turnkeeper.storage.sql import cron

pytestmark = [pytest.mark.postgres, pytest.mark.parametrize("world", ["postgres"], indirect=True)]

SECRET = "zebrafinch"
KEY = "agent:main:sms:direct:5550100"


async def test_a_planted_string_is_in_no_table_afterwards_and_then_nor_is_the_key(
    world, monkeypatch
):
    async with world.open() as runtime:
        session = runtime.route(Inbound("sms", "5550100"))
        await say(session, f"{SECRET} before the reset")
        await session.reset()
        await session.patch(label=SECRET)
        await runtime.storage.notes(KEY, None).append("2027-01-02", SECRET)
        assert await session.search(SECRET)
        run = cron.RunColumns("job", "run", KEY, 0, "ok", "", SECRET, SECRET.encode())
        await runtime.storage.cron.add("job", cron.JobColumns(None, None, 0, b""))
        await runtime.storage.cron.swap("job", 0, None, run, 10)
        await say(runtime.session("neighbour"), "hello")
        (log := world.state / "turnkeeper/gateway.log").parent.mkdir(parents=True, exist_ok=True)
        log.write_text(f"1 failed in {KEY}\n2 is well\n")
        assert len(tables_holding(world.url, SECRET)) == 8
        await session.erase()
        assert (tables_holding(world.url, SECRET), log.read_text()) == ([], "2 is well\n")

        monkeypatch.setattr(vacuum, "TOMBSTONE_SECONDS", 0)
        await runtime.storage.database.transact(
            lambda sql: vacuum._vacuum(world.clock.now_ms(), sql)
        )
        assert tables_holding(world.url, "5550100") == []
        assert await texts(runtime.session("neighbour")) == ["hello", "re: hello"]
        assert await say(session, "anew") == "re: anew"
        assert (await runtime.sessions()).total == 2


async def test_one_that_is_cut_short_after_the_row_is_finished_by_another(world, monkeypatch):
    def refuse(*given):
        raise UnavailableError("Cut short.")

    # OpenClaw's files do not name their session, so only the row leads to them.
    write_file(world.folder, archived("first.jsonl", "reset", 1), text=SECRET)
    add_row(world.folder, KEY, "second", text=SECRET, usageFamilySessionIds=["first"])
    async with world.open() as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(erasure, "forget_index", refuse)
            with pytest.raises(UnavailableError):
                await runtime.session(KEY).erase()
        assert tables_holding(world.url, SECRET) == ["pieces"]
        assert not (await runtime.session(KEY).erase()).had_row
    assert tables_holding(world.url, SECRET) == []


async def test_a_deleted_agents_archives_and_notes_go_to_the_trash_where_erasure_reaches(world):
    config = {"agents": {"list": [{"id": "main"}, {"id": "ops"}]}}
    async with world.open(config) as runtime:
        await say(session := runtime.session("dm", "ops"), SECRET)
        await runtime.storage.notes(session.key, None).append("2027-01-02", SECRET)
        await runtime.delete_agent("ops", delete_files=True)
        assert await runtime.storage.notes(session.key, None).read() == {}
        assert await runtime.storage.survey("ops").used_bytes() == 0
        assert {"notes", "pieces"} <= set(tables_holding(world.url, SECRET))
        await session.erase()
    assert tables_holding(world.url, SECRET) == []
