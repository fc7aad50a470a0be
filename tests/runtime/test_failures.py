"""Providers that fail, and callers that abort."""

import pytest
import trio

from tests.world import defaults, hang, row_of, say, texts, until
from turnkeeper import ModelError, RunAbortedError, RunFailedError, events
from turnkeeper.testing import ScriptedModel, call
from turnkeeper.transcript.stand_ins import STOPPED

CHAIN = defaults(model={"primary": "test/scripted", "fallbacks": ["test/b", "test/c"]})


def failing(kind, **details):
    return ModelError(kind, f"it says {kind}", **details)


@pytest.fixture
def models(world):
    return [world.model, ScriptedModel(ref="test/b"), ScriptedModel(ref="test/c")]


async def test_the_third_model_answers_once_and_for_that_turn_only(world, models):
    models[0].script += [failing("server_error")] * 3
    models[1].script.append(failing("auth"))
    async with world.open(CHAIN, models=models) as runtime:
        session = runtime.session()
        assert (await (await session.send("question")).reply()).model == "test/c"
        assert [message.text for message in models[2].requests[0].messages] == ["question"]
        assert await texts(session) == ["question", "re: question"]
        assert (await row_of(session)).model_override is None
        assert (await (await session.send("again")).reply()).model == "test/scripted"
    assert len(world.of_type(events.RunEnded)) == 2


async def test_a_model_that_the_user_chose_has_no_fallback(world, models):
    models[1].otherwise = failing("billing")
    async with world.open(CHAIN, models=models) as runtime:
        await runtime.session().patch(model="test/b")
        with pytest.raises(RunFailedError, match="billing") as raised:
            await say(runtime.session(), "hi")
    assert raised.value.kind == "billing"
    assert [len(model.requests) for model in models] == [0, 1, 0]


@pytest.mark.parametrize("kind", ["overloaded", "overflow"])
async def test_a_retry_carries_on_from_the_stored_tool_result(world, kind):
    posted = []

    async def post() -> str:
        posted.append(True)
        return "parcel 7 posted"

    async with world.open(tools=[post]) as runtime:
        for _ in range(3):
            await say(runtime.session(), "word " * 3000)
        world.model.script += [call("post"), failing(kind)]
        assert await say(runtime.session(), "post it") == "re: parcel 7 posted"
    assert posted == [True]


async def test_a_failed_turn_is_kept_out_of_the_next_request(world):
    world.model.script.append(failing("bad_request"))
    async with world.open() as runtime:
        with pytest.raises(RunFailedError):
            await say(runtime.session(), "one")
        assert (await row_of(runtime.session())).status == "failed"
        await say(runtime.session(), "two")
    assert world.sent() == ["one", "two"]


@pytest.mark.parametrize("during", ["call", "back-off", "tool"])
async def test_after_an_abort_nothing_starts_not_even_after_a_restart(world, models, during):
    async def slow() -> None:
        await trio.sleep(100)

    lines = {"call": hang, "back-off": failing("rate_limit", retry_after_seconds=10)}
    world.model.script.append(lines.get(during, call("slow")))
    async with world.open_and_kill(CHAIN, models=models, tools=[slow]) as runtime:
        runs = [await runtime.session().send(text) for text in ("one", "two")]
        await trio.sleep(1)
        assert await runtime.session().abort() == [run.id for run in runs]
        for run in runs:
            with pytest.raises(RunAbortedError):
                await run.reply()
        await trio.sleep(200)
    async with world.open(CHAIN, models=models) as runtime:
        await trio.sleep(200)
        assert [text for text in await texts(runtime.session()) if text] == ["one", "two"]
    assert [len(model.requests) for model in models] == [1, 0, 0]


async def test_aborting_one_waiting_run_leaves_the_others_in_order(world):
    world.model.seconds = 1
    async with world.open() as runtime:
        runs = [await runtime.session().send(text) for text in ("one", "two", "three")]
        assert await runs[1].abort()
        assert [(await run.outcome()).status for run in runs] == ["reply", "aborted", "reply"]
        assert not await runs[0].abort()
        assert await texts(runtime.session()) == ["one", "re: one", "two", "three", "re: three"]


async def test_what_streamed_before_an_abort_is_shown_but_not_sent(world):
    world.model.script.append("word " * 100)
    world.model.seconds = 10
    async with world.open() as runtime:
        run = await runtime.session().send("one")
        await until(lambda: run.text)
        await run.abort()
        partial = (await run.outcome()).text
        assert partial.startswith("word")
        await say(runtime.session(), "two")
        assert await texts(runtime.session()) == ["one", partial, "two", "re: two"]
    assert world.sent() == ["one", STOPPED, "two"]


async def test_a_patch_during_a_turn_and_the_turns_counters_both_stand(world, models):
    world.model.seconds = 2
    async with world.open(models=models) as runtime:
        run = await runtime.session().send("hi")
        await trio.sleep(1)
        await runtime.session().patch(model="test/b")
        await run.reply()
    (row,) = world.rows().values()
    assert (row["modelOverride"], row["model"]) == ("b", "scripted")
    assert row["inputTokens"] > 0


async def test_a_run_that_outlives_a_reset_touches_neither_row_nor_transcript(world):
    async def deaf(request):
        with trio.CancelScope(shield=True):
            await trio.sleep(10)
        return failing("bad_request")

    world.model.script.append(deaf)
    async with world.open() as runtime:
        session = runtime.session()
        run = await session.send("one")
        await trio.sleep(1)
        old, started = await row_of(session), trio.current_time()
        assert await say(session, "/new") == "A new session has started."
        assert trio.current_time() == started
        new = await row_of(session)
        await trio.sleep(20)
        assert (await run.outcome()).status == "aborted"
        assert await row_of(session) == new
        assert new.session_id != old.session_id
        assert await texts(session) == []
    (archive,) = world.folder.glob("*.reset.*")
    assert b'"one"' in archive.read_bytes()
