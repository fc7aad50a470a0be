"""`navigate` takes its place in the queue, and `trim` stops runs only if it cuts."""

from contextlib import asynccontextmanager

import pytest
import trio

from tests.world import defaults, say, texts
from turnkeeper import InvalidRequestError, RunAbortedError

SECRET = "My PIN is PINEAPPLE. " + "More words. " * 2000


@asynccontextmanager
async def slow_summaries(opener):
    """A session with two exchanges, and the first reply's id. A summary takes 30 s."""

    async def summarise(request):
        await trio.sleep(30)
        return "Summary: " + " ".join(each.text[:20] for each in request.messages)

    plugins = [lambda api: api.register_compaction_provider("slow", summarise)]
    async with opener(defaults(compaction={"provider": "slow"}), plugins=plugins) as runtime:
        first = await (await (session := runtime.session("ada")).send("Hello")).reply()
        await say(session, SECRET)
        yield session, first.message_id


@pytest.mark.parametrize("how", ["erase", "reset", "delete", "abort"])
async def test_whatever_stops_runs_stops_it_and_no_old_text_comes_back(world, nursery, how):
    async def navigate():
        with pytest.raises(RunAbortedError):
            await session.navigate(target)

    world.model.otherwise = "Fine."
    async with slow_summaries(world.open) as (session, target):
        nursery.start_soon(navigate)
        await trio.sleep(1)
        await getattr(session, how)()
        await say(session, "A new start")
        await trio.sleep(60)
        await say(session, "And then?")
    kept = ["Hello", "Fine.", SECRET, "Fine."] if how == "abort" else []
    assert world.sent() == [*kept, "A new start", "Fine.", "And then?"]


async def test_a_turn_before_it_is_summarised_and_one_after_it_is_on_the_new_branch(world, nursery):
    world.model.otherwise, world.model.seconds = "Fine.", 5
    async with slow_summaries(world.open) as (session, target):
        before = await session.send("Before")
        nursery.start_soon(session.navigate, target)
        await trio.sleep(1)
        await say(session, "After")
        assert (await before.reply()).text == "Fine."
    hello, _, *rest = world.sent()
    assert (hello, SECRET in rest) == ("Hello", False)
    assert "Summary: My PIN is PINEAPPLE. Fine. Before Fine." in rest[0]
    assert rest[-1].endswith("After")


async def test_it_outlives_a_crash_and_moves_once(world):
    world.model.otherwise = "Fine."
    async with slow_summaries(world.open_and_kill) as (session, target):
        with trio.move_on_after(1):
            await session.navigate(target)
    async with slow_summaries(world.open):
        pass
    assert sum("Summary:" in text for text in world.sent()) == 1
    assert world.sent().count(SECRET) == 1  # Only the copy that was sent after the move.


async def test_an_unknown_entry_is_refused_and_the_session_goes_on(world):
    async with world.open() as runtime:
        await say(session := runtime.session(), "Hello")
        with pytest.raises(InvalidRequestError, match="no entry 'nowhere'"):
            await session.navigate("nowhere")
        await say(session, "Again")
        assert len(await texts(session)) == 4


async def test_a_trim_with_nothing_to_cut_aborts_nothing(world):
    world.model.seconds = 5
    async with world.open() as runtime:
        runs = [await runtime.session().send(text) for text in ("One", "Two")]
        await trio.sleep(1)
        assert await runtime.session().trim(10_000) is None
        assert [(await run.outcome()).status for run in runs] == ["reply", "reply"]
