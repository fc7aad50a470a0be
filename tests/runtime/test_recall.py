import pytest

from tests.world import defaults, say
from turnkeeper.testing import call


async def ask_tool(world, session, **arguments):
    world.model.script += [call("history_search", **arguments), "ok"]
    await say(session, "Look it up.")
    return world.sent()[-1]


@pytest.mark.parametrize("rotate", [False, True])
async def test_a_model_finds_what_ten_compactions_and_a_reset_took_away(world, rotate):
    world.model.otherwise = "Fine."
    compaction = {"identifierPolicy": "off", "truncateAfterCompaction": rotate}
    async with world.open(defaults(compaction=compaction)) as runtime:
        session = runtime.session()
        for number in range(10):
            await say(session, f"{'Some filler. ' * 200}Parcel ZX-447{number}-Q is late.")
            assert await session.compact()
        await session.reset()
        for number in range(10):
            first, *rest = (await ask_tool(world, session, query=f"ZX-447{number}-Q")).split("\n")
            assert " 2027-01-02 user: " in first
            assert f"ZX-447{number}-Q" in first
            assert f"ZX-447{number}-Q" not in "".join(rest)


async def test_a_model_reads_on_around_a_hit(world):
    async with world.open() as runtime:
        session = runtime.session()
        await say(session, "one")
        expected = "#1 2027-01-02 user: one\n#2 2027-01-02 assistant: re: one\n"
        assert (await ask_tool(world, session, around="#2")).startswith(expected)
        assert (await ask_tool(world, session, around=2)).startswith(expected)
        assert "user: one" in await ask_tool(world, session, query="one", around="none")
        assert "Give a query" in await ask_tool(world, session)


async def test_a_fork_finds_what_was_copied_and_nothing_else_of_its_parents(world):
    world.model.otherwise = "Fine."
    async with world.open() as runtime:
        parent = runtime.session("slack:channel:c1")
        await say(parent, "The locker code is 8841. " + "Filler. " * 900)
        await say(parent, "Something else.")
        await parent.compact()
        await say(parent, "We meet on Friday.")
        thread = runtime.session("slack:channel:c1:thread:1")
        assert "We meet on Friday." in await ask_tool(world, thread, query="Friday")
        assert "Nothing was found" in await ask_tool(world, thread, query="locker")


async def test_a_deleted_sessions_past_is_not_that_of_the_next_one_under_its_key(world):
    async with world.open() as runtime:
        session = runtime.session("desk")
        await say(session, "zanzibar")
        await session.reset()
        assert await session.search("zanzibar")
        await session.delete()
        assert not list(world.state.glob("turnkeeper/recall/*"))
        assert "Nothing was found" in await ask_tool(world, session, query="zanzibar")
