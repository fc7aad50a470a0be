import logging

import pytest
import trio

from tests.world import defaults, hang, lines, path_of, row_of, say, texts, until
from turnkeeper import (
    CompactionError,
    Inbound,
    InvalidRequestError,
    ModelError,
    Request,
    RunFailedError,
    events,
)
from turnkeeper.testing import ScriptedModel, call

FILLER = " word" * 400  # About 500 tokens.


@pytest.fixture
def summariser(world):
    world.model = ScriptedModel(context_window=8192)
    world.summariser = ScriptedModel(otherwise="They talked about words.", ref="test/summary")
    world.flusher = ScriptedModel(otherwise="NO_REPLY", ref="test/flush")
    return world.summariser


def opened(world, opener=None, flush=False, tools=(), **compaction):
    memory_flush = {"enabled": flush, "model": "test/flush"}
    config = defaults(
        compaction={"model": "test/summary", "memoryFlush": memory_flush, **compaction}
    )
    models = [world.model, world.summariser, world.flusher]
    return (opener or world.open)(config, models=models, tools=tools)


async def fill(session, turns, first=0):
    for number in range(first, first + turns):
        await say(session, f"t{number}{FILLER}")
        await trio.sleep(0.01)


async def fill_until(session, condition):
    for number in range(100):
        await fill(session, 1, number)
        if condition():
            return
    raise AssertionError("it never happened")


async def count(session):
    return (await row_of(session)).compaction_count


async def test_a_conversation_goes_on_for_many_windows(world, summariser, caplog):
    caplog.set_level(logging.INFO)
    async with opened(world) as runtime:
        await fill(runtime.session(), 80)
        assert await count(runtime.session()) >= 5
        assert len(await texts(runtime.session())) == 160
        assert "Compactions: " + str(await count(runtime.session())) in await say(
            runtime.session(), "/status"
        )
    assert len(world.model.requests) == 80
    assert "They talked about words." in world.sent()[0]
    assert "embedded run auto-compaction start" in caplog.text
    assert "embedded run auto-compaction complete" in caplog.text
    assert not world.of_type(events.Notice)


async def test_a_small_window_does_not_compact_at_once_or_again_after_a_restart(world, summariser):
    async with opened(world, flush=True) as runtime:
        await say(runtime.session(), "hi")
        await trio.sleep(1)
        assert not summariser.requests
        await fill_until(runtime.session(), lambda: summariser.requests)
    calls = len(summariser.requests), len(world.flusher.requests)
    for _ in range(3):
        async with opened(world, flush=True) as runtime:
            await say(runtime.session(), "short")
            await trio.sleep(1)
    assert (len(summariser.requests), len(world.flusher.requests)) == calls


async def test_turns_are_answered_during_a_summary_and_stay_in_the_context(world, summariser):
    summariser.seconds = 5
    async with opened(world) as runtime:
        session = runtime.session()
        await fill_until(session, lambda: summariser.requests)
        started = trio.current_time()
        for text in ("one", "two", "three"):
            await say(session, text)
        assert trio.current_time() == started
        await until(lambda: world.of_type(events.CompactionEnded))
        await say(session, "four")
    assert "<summary>" in world.sent()[0]
    assert world.sent()[-7::2] == ["one", "two", "three", "four"]


async def test_a_summary_waits_for_the_model_call_under_way(world, summariser):
    summariser.seconds = 1
    async with opened(world) as runtime:
        await fill_until(runtime.session(), lambda: summariser.requests)
        world.model.seconds = 30
        await say(runtime.session(), "slow")
        await trio.sleep(60)
        assert [e["type"] for e in lines(await path_of(runtime.session()))][-3:] == [
            "message",
            "message",
            "compaction",
        ]
        assert await count(runtime.session()) == 1


async def test_messages_around_a_manual_compaction_are_each_answered_in_order(world, summariser):
    summariser.seconds = 2
    async with opened(world) as runtime:
        session = runtime.session()
        await fill(session, 4)
        runs = [await session.send("one"), await session.send("/compact the words")]
        await trio.sleep(1)
        runs.append(await session.send("two"))
        await runs[1].reply()
        runs.append(await session.send("three"))
        replies = [(await run.reply()).text for run in runs]
        assert (await texts(session))[-6::2] == ["one", "two", "three"]
    assert replies[1].startswith("Compacted")
    assert world.sent()[1:] == ["two", "re: two", "three"]
    asked = summariser.requests[0]
    assert "the words" in asked.system + asked.messages[-1].text


async def test_an_overflow_is_recovered_when_the_server_is_smaller_than_the_config(
    world, summariser
):
    world.model = ScriptedModel()
    world.model.real_window = 4000
    async with opened(world) as runtime:
        await fill(runtime.session(), 30)
        row = await row_of(runtime.session())
    assert row.compaction_checkpoints[0].reason == "overflow-retry"
    assert row.compaction_checkpoints[0].tokens_before > 4000


async def test_endless_overflow_ends_in_guidance_and_the_same_session(world, summariser):
    async with opened(world) as runtime:
        await fill(runtime.session(), 8)
        before = await row_of(runtime.session())
        world.model.otherwise = ModelError("overflow", "too long")
        with pytest.raises(RunFailedError, match=r"/compact.*/new"):
            await say(runtime.session(), "hello")
        assert (await row_of(runtime.session())).session_id == before.session_id
    assert len(world.model.requests) <= 8 + 4


async def test_a_system_prompt_over_the_window_is_named_and_nothing_is_summarised(
    world, summariser
):
    async with world.open(instructions=FILLER * 20) as runtime:
        with pytest.raises(RunFailedError, match="system prompt"):
            await say(runtime.session(), "hi")
    assert not world.model.requests


async def test_a_huge_tool_result_is_short_in_the_request_and_whole_on_disk(world, summariser):
    async def dump() -> str:
        return FILLER * 50

    world.model.script.append(call("dump"))
    async with opened(world, tools=[dump]) as runtime:
        await say(runtime.session(), "dump it")
        await say(runtime.session(), "thanks")
        assert FILLER * 50 in await texts(runtime.session())
    assert "[truncated" in world.sent()[2]
    assert not summariser.requests


@pytest.mark.parametrize("precheck", [False, True])
async def test_a_tool_loop_that_outgrows_the_window_carries_on_to_a_reply(
    world, summariser, precheck
):
    async def page(number: int) -> str:
        return FILLER * 3

    world.model.script += [*[call("page", number=n) for n in range(12)], "All read."]
    async with opened(world, tools=[page], midTurnPrecheck={"enabled": precheck}) as runtime:
        assert await say(runtime.session(), "read it all") == "All read."
    assert (len(world.model.requests) == 13) == precheck


async def test_a_failed_summary_changes_nothing_and_is_not_retried_every_turn(world, summariser):
    summariser.otherwise = ModelError("auth", "no key")
    async with opened(world) as runtime:
        session = runtime.session()
        await fill_until(session, lambda: summariser.requests)
        calls = len(summariser.requests)
        for _ in range(3):
            await say(session, "short")
            await trio.sleep(1)
        assert len(summariser.requests) == calls
        assert (await count(session), (await session.context()).summary) == (0, None)
        with pytest.raises(CompactionError, match="no key"):
            await session.compact()
    assert "no key" in world.of_type(events.CompactionEnded)[0].error


async def test_a_hung_summary_blocks_no_command_and_ends_at_its_deadline(world, summariser):
    summariser.otherwise = hang
    async with opened(world, timeoutSeconds=10) as runtime:
        session = runtime.session()
        await fill(session, 4)
        compacting, following = await session.send("/compact"), await session.send("next")
        await trio.sleep(1)
        assert "1 waiting" in await say(session, "/status")
        assert await say(runtime.session("other"), "hi") == "re: hi"
        assert (await compacting.outcome()).status == "error"
        assert (await following.reply()).text == "re: next"


@pytest.mark.parametrize("how", ["abort", "reset", "kill"])
async def test_a_summary_that_comes_late_is_not_stored(world, summariser, how):
    async def deaf(request):
        with trio.CancelScope(shield=True):
            await trio.sleep(5)
        return "Too late."

    summariser.script.append(deaf)
    async with opened(world, world.open_and_kill) as runtime:
        await fill_until(runtime.session(), lambda: summariser.requests)
        before = await texts(runtime.session())
        if how != "kill":
            await getattr(runtime.session(), how)()
            await trio.sleep(60)
    async with opened(world) as runtime:
        await trio.sleep(60)
        assert await count(runtime.session()) == 0
        assert await texts(runtime.session()) == ([] if how == "reset" else before)
    assert len(summariser.requests) == 1
    assert not any(b"Too late." in file.read_bytes() for file in world.folder.iterdir())


async def test_every_cycle_flushes_once_before_its_summary(world, summariser):
    order = []
    summariser.otherwise = lambda request: order.append("summary") or "Words."
    world.flusher.otherwise = lambda request: order.append("flush") or "Let me chat instead."
    async with opened(world, flush=True) as runtime:
        await fill_until(runtime.session(), lambda: len(world.of_type(events.CompactionEnded)) == 4)
        assert not any("chat instead" in text for text in await texts(runtime.session()))
    cycles = "".join(step[0] for step in order).split("f")
    assert len(cycles) == 5
    assert not cycles[0]
    assert all(cycles[1:])
    assert not any("chat instead" in event.text for event in world.of_type(events.TextStreamed))


async def test_a_jump_over_both_thresholds_still_flushes_first(world, summariser):
    world.flusher.seconds = 3
    async with opened(world, flush=True) as runtime:
        await fill(runtime.session(), 3)
        await say(runtime.session(), FILLER * 10)
        await trio.sleep(1)
        assert (len(world.flusher.requests), len(summariser.requests)) == (1, 0)
        await trio.sleep(10)
        assert await count(runtime.session()) == 1


async def test_a_threshold_crossed_during_the_flush_is_compacted_after_it(world, summariser):
    world.flusher.seconds = 100
    async with opened(world, flush=True) as runtime:
        await fill_until(runtime.session(), lambda: world.flusher.requests)
        await fill(runtime.session(), 4)
        await trio.sleep(200)
        assert (await count(runtime.session()), len(world.flusher.requests)) == (1, 1)


async def test_a_flush_that_fails_is_not_recorded_and_holds_up_nothing(world, summariser):
    world.flusher.otherwise = ModelError("auth", "no key")
    async with opened(world, flush=True) as runtime:
        await fill_until(runtime.session(), lambda: summariser.requests)
        row = await row_of(runtime.session())
    assert (row.compaction_count, row.memory_flush_at) == (1, None)
    assert len(world.flusher.requests) == 3


async def test_notes_are_added_to_and_stay_with_their_session(world, summariser):
    note = world.state / "workspace/memory/2027-01-02.md"
    note.parent.mkdir(parents=True)
    note.write_text("boiler serviced")
    async with opened(world, flush=True) as runtime:
        first, second = (runtime.route(Inbound("telegram", peer)) for peer in "12")
        for session, text in ((runtime.session(), "bins on Friday"), (first, "locker 4711")):
            world.flusher.script.append(call("memory_append", text=text))
            await fill_until(session, lambda: not world.flusher.script)
        read = []
        for session in (first, second, runtime.session()):
            world.model.script.append(call("memory_read"))
            read.append(await say(session, "notes?"))
    assert note.read_text() == "boiler serviced\nbins on Friday\n"
    assert ["4711" in text for text in read] == [True, False, False]
    assert ["boiler" in text for text in read] == [False, False, True]


async def test_rotation_keeps_the_context_and_the_old_file(world, summariser):
    async with opened(world, truncateAfterCompaction=True) as runtime:
        session = runtime.session()
        await say(session, "the first message")
        old, named = await path_of(session), (await row_of(session)).session_file
        await fill_until(session, lambda: summariser.requests)
        new = await path_of(session)
        await say(session, "next")
    assert lines(new)[0]["parentSession"] == named
    assert b"the first message" in old.read_bytes()
    assert "the first message" not in world.sent()
    sent = world.sent()
    async with opened(world) as runtime:
        await say(runtime.session(), "after a restart")
    assert world.sent()[:-2] == sent


async def test_the_byte_guard_needs_rotation(world, summariser):
    world.model = ScriptedModel()
    for rotates in (False, True):
        settings = {"maxActiveTranscriptBytes": "20kb", "keepRecentTokens": 600}
        async with opened(world, truncateAfterCompaction=rotates, **settings) as runtime:
            await fill(session := runtime.session(str(rotates)), 12)
            assert await count(session) == rotates
            assert ((await path_of(session)).stat().st_size < 20_480) == rotates


async def test_people_are_told_only_if_they_ask(world, summariser):
    async with opened(world) as runtime:
        await say(runtime.session(), "/verbose on")
        await fill_until(runtime.session(), lambda: summariser.requests)
    assert [e.text for e in world.of_type(events.Notice)] == [
        "🧹 Auto-compaction complete (count 1)."
    ]
    async with opened(world, notifyUser=True) as runtime:
        await fill_until(
            runtime.session("other"), lambda: len(world.of_type(events.CompactionEnded)) == 2
        )
    assert len(world.of_type(events.Notice)) == 3


async def test_with_compaction_off_nothing_is_summarised(world, summariser):
    async with opened(world, enabled=False) as runtime:
        with pytest.raises(RunFailedError, match="turned off"):
            await fill(runtime.session(), 30)
    assert not summariser.requests


@pytest.mark.parametrize("rotates", [False, True])
async def test_a_checkpoint_leads_back_to_either_side_of_its_summary(world, summariser, rotates):
    async with opened(world, truncateAfterCompaction=rotates) as runtime:
        session = runtime.session()
        await fill(session, 4)
        whole = [message.text for message in (await session.context()).messages]
        assert (await session.compact()).tokens_after < 1000
        await say(session, "later")
        (checkpoint,) = (await row_of(session)).compaction_checkpoints
        after = await (await session.branch(checkpoint.checkpoint_id)).context()
        assert (after.recent, "They talked" in after.summary) == ([], True)
        await session.restore(checkpoint.checkpoint_id, before=True)
        await say(session, "again")
    assert world.sent() == [*whole, "again"]


async def test_there_may_be_nothing_to_compact(world, summariser):
    async with opened(world) as runtime:
        assert await runtime.session().compact() is None
        await runtime.session().patch(label="empty")
        assert await runtime.session().compact() is None
    assert not summariser.requests


async def test_what_came_after_a_message_is_found_across_rotations_and_a_reset(world, summariser):
    async with opened(world, truncateAfterCompaction=True) as runtime:
        session = runtime.session()
        for number in range(45):
            await say(session, f"t{number // 2}{FILLER}")  # Rotation drops the second of each pair.
            if number == 40:
                await session.reset()
            await trio.sleep(0.01)
        stored = [event.entry.id for event in world.of_type(events.EntryStored)]
        assert len(stored) > 92
        for at, after in enumerate(["", *stored]):
            assert [entry.id for entry in await session.entries_after(after)] == stored[at:]
        with pytest.raises(InvalidRequestError, match="no message"):
            await session.entries_after("unknown")


@pytest.mark.parametrize("guest", ["fallback", "one run's model"])
async def test_a_smaller_model_gets_what_fits_and_the_session_keeps_all(world, guest):
    small = ScriptedModel(ref="test/small", context_window=4096)
    config = defaults(model={"primary": "test/scripted", "fallbacks": ["test/small"]})
    async with world.open(config, models=[world.model, small]) as runtime:
        session = runtime.session()
        await fill(session, 30)
        if guest == "fallback":
            world.model.script.append(ModelError("auth", "down"))
        request = Request(text="question", model=None if guest == "fallback" else "test/small")
        assert (await (await session.submit(request)).reply()).model == "test/small"
        await trio.sleep(60)
        await say(session, "next")
    assert (len(small.requests), len(world.sent())) == (1, 63)


async def test_a_session_that_only_listens_is_compacted_too(world, summariser):
    async with opened(world) as runtime:
        for _ in range(60):
            await (await runtime.session().send(FILLER, respond=False)).reply()
            await trio.sleep(1)
        assert (await runtime.session().context()).size().tokens < 8192
    assert not world.model.requests


@pytest.mark.parametrize("pastes", [1, 6])
async def test_a_paste_that_was_answered_can_be_compacted(world, summariser, pastes):
    world.model = ScriptedModel()
    async with opened(world) as runtime:
        await say(runtime.session(), FILLER * pastes)
        summary = await runtime.session().compact()
    assert summary.tokens_after < summary.tokens_before - 250 * pastes


async def test_the_user_is_told_when_their_message_had_to_be_summarised(world, summariser):
    async with opened(world) as runtime:
        await say(runtime.session(), FILLER * 20)
    assert ["too long" in event.text for event in world.of_type(events.Notice)] == [True]
