"""One caller's error, or one wrong reading of the clock, costs nobody else anything."""

import pytest
import trio

from tests.stores import limits
from tests.world import say
from turnkeeper import Inbound, Sender, StorageError
from turnkeeper.cron import AgentTurn, Every, NewJob
from turnkeeper.storage import steady_clock
from turnkeeper.storage.sql.tokens import Token

pytestmark = pytest.mark.parametrize(
    "world", ["files", pytest.param("postgres", marks=pytest.mark.postgres)], indirect=True
)

YEAR = 365 * 86_400
PRUNING = {**limits(pruneAfter="1h"), "cron": {"sessionRetention": "24h"}}


async def test_a_job_that_raises_is_undone_and_the_rest_of_its_batch_is_saved(world):
    def half_done(sql):
        sql.execute("INSERT INTO tokens VALUES ('half', 'done', ?)", (b"{}",))
        raise KeyError

    async def fail(job, error):
        for _ in range(20):
            with pytest.raises(error):
                await storage._transact(job)

    async def talk(name):
        await storage.tokens.add(Token(name, "*", Sender(name), 0, None))
        assert await say(runtime.session(name), name) == f"re: {name}"

    async with world.open() as runtime:
        storage = runtime.storage
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail, half_done, KeyError)
            nursery.start_soon(fail, lambda sql: sql.execute("SELECT nothing"), StorageError)
            for name in "abcd":
                nursery.start_soon(talk, name)
        assert sorted(token.id for token in await storage.tokens.every()) == [*"abcd"]
    assert len(world.rows()) == 4


@pytest.mark.parametrize("text", ["\ud800", "nul \0"])
async def test_an_id_that_cannot_be_stored_is_merely_not_found(world, text):
    async with world.open() as runtime:
        storage = runtime.storage
        assert await runtime.find_run(text) is None
        assert await storage.cron.find(text) is await storage.tokens.find(text) is None
        assert not await storage.tokens.revoke(text)
        assert not await storage.deliveries.confirm(text)
        assert await storage.reader_of(storage.deliveries.unconfirmed(text, text)).take() is None


async def test_the_timers_outlive_an_unexpected_error(world, monkeypatch, caplog):
    async def broken(*arguments):
        raise KeyError

    config = {"agents": {"defaults": {"heartbeat": {"every": "5m"}}}}
    async with world.open(config) as runtime:
        with monkeypatch.context() as patch:
            patch.setattr(runtime.storage.cron, "needing_attention", broken)
            patch.setattr(runtime.storage.cron, "forget_removed_jobs", broken)
            patch.setattr(runtime.storage, "workspace_files", broken)
            await trio.sleep(310)
        assert len({record.name for record in caplog.records if record.exc_info}) == 3
        await runtime.cron.add(NewJob(name="j", schedule=Every(60_000), payload=AgentTurn("go")))
        await trio.sleep(100)
        assert (await runtime.cron.runs()).total == 1


async def plant(runtime):
    """A key, a delivery, a row, an archive, a cron session, a removed job's log and a token."""
    chat, now_ms = runtime.route(Inbound("sms", "1")), runtime.clock.now_ms()
    await say(chat, "hello", idempotency_key="k")
    await say(runtime.session("ada"), "hello")
    await runtime.session("ada").reset()
    job = await runtime.cron.add(NewJob(name="j", schedule=Every(10**12), payload=AgentTurn("go")))
    await runtime.cron.run(job.id)
    await trio.sleep(1)
    await runtime.cron.remove(job.id)
    await runtime.storage.tokens.add(Token("t", "*", Sender("ann"), now_ms, now_ms + 60_000))


async def kept(runtime):
    storage = runtime.storage
    keys = " ".join(await storage.keys_matching("main", "*"))
    found = {
        "key": await runtime.find_run("k"),
        "delivery": await storage.reader_of(storage.deliveries.unconfirmed("sms", None)).take(),
        "row": "ada" in keys,
        "archive": any(file.kind == "reset" for file in await storage.survey("main").files()),
        "cron session": "cron:" in keys,
        "cron log": (await runtime.cron.runs()).total,
        "token": await storage.tokens.every(),
    }
    return {name for name, is_there in found.items() if is_there}


EVERYTHING = {"key", "delivery", "row", "archive", "cron session", "cron log", "token"}


async def work_for_a_while(runtime):
    """Long enough for maintenance and cron's retention to have their turn."""
    await say(runtime.session("other"), "hello")
    await trio.sleep(310)
    await say(runtime.session("other"), "again")


async def test_a_clock_that_is_ahead_for_a_while_deletes_and_hides_nothing(world):
    async with world.open(PRUNING) as runtime:
        await plant(runtime)
        world.clock.jump(YEAR)
        await work_for_a_while(runtime)
        assert await kept(runtime) == EVERYTHING


async def test_starts_with_a_clock_that_is_ahead_delete_nothing(world):
    async with world.open(PRUNING) as runtime:
        await plant(runtime)
    world.clock.jump(YEAR)
    async with world.open(PRUNING) as runtime:
        await say(runtime.session("other"), "this run is no proof of the time to the next start")
    async with world.open(PRUNING) as runtime:
        await work_for_a_while(runtime)
        world.clock.jump(-YEAR)
        assert await kept(runtime) == EVERYTHING


async def test_what_was_stored_while_the_clock_was_behind_is_not_taken_for_old(world):
    async with world.open(PRUNING) as runtime:
        world.clock.jump(-YEAR)
        await plant(runtime)
        world.clock.jump(YEAR)
        await work_for_a_while(runtime)
        assert await kept(runtime) == EVERYTHING


async def test_a_jump_that_lasts_is_believed(world, monkeypatch):
    monkeypatch.setattr(steady_clock, "HOLD_SECONDS", 100)
    async with world.open(PRUNING) as runtime:
        await plant(runtime)
        world.clock.jump(YEAR)
        await say(runtime.session("other"), "hello")
        await trio.sleep(400)
        await work_for_a_while(runtime)
        assert await kept(runtime) == {"token"}
