"""`Session.edit` and `Session.regenerate`."""

import pytest
import trio

from tests.world import defaults, hang, row_of, say, texts, until
from turnkeeper import Image, InvalidRequestError, ModelError, RunAbortedError

PICTURE = Image("iVBORw0KGgo=", "image/png")
PAD = " word" * 200


async def entry_of(session, text):
    entries = (await session.history()).entries
    return next(e.id for e in entries if e.message and e.message.text.startswith(text))


async def finds(session, word):
    return any(word in hit.text for hit in await session.search(word))


def compacting(*, rotates):
    compaction = {"keepRecentTokens": 500, "truncateAfterCompaction": rotates}
    return defaults(compaction=compaction | {"memoryFlush": {"enabled": False}})


async def say_four_long_messages(session):
    """Returns the ids of their entries."""
    ids = []
    for each in range(4):
        await say(session, f"m{each}{PAD}")
        ids.append(await entry_of(session, f"m{each}"))
    return ids


async def test_an_edit_withdraws_the_message_and_all_after_it(world):
    async with world.open() as runtime:
        session = runtime.session()
        await say(session, "one")
        await say(session, "classified", sender="ann", metadata={"a": 1}, images=[PICTURE])
        await say(session, "classified too")
        last_seen, row = (await session.history()).entries[-1].id, await row_of(session)
        await session.search("classified")
        reply = await (await session.edit(await entry_of(session, "classified"), "two")).reply()
        assert (reply.text, world.sent()) == ("re: two", ["one", "re: one", "two"])
        assert await texts(session) == ["one", "re: one", "two", "re: two"]
        edited = (await session.history()).messages[2]
        assert (edited.sender.id, edited.metadata, edited.blocks[1]) == ("ann", {"a": 1}, PICTURE)
        assert not await finds(session, "classified")
        assert await finds(session, "two")
        assert [e.message.text for e in await session.entries_after(last_seen)] == [
            "two",
            "re: two",
        ]
        assert (await row_of(session)).session_id == row.session_id


async def test_regenerate_stops_the_reply_in_progress_and_asks_again(world):
    world.model.script += ["First.", hang, "Better."]
    async with world.open() as runtime:
        session = runtime.session()
        await say(session, "one")
        running = await session.send("two")
        await until(lambda: len(world.model.requests) == 2)
        assert (await (await session.regenerate()).reply()).text == "Better."
        with pytest.raises(RunAbortedError):
            await running.reply()
        assert await texts(session) == ["one", "First.", "two", "Better."]
    assert world.sent() == ["one", "First.", "two"]


@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize("number", [0, 1, 3])
async def test_it_goes_back_past_a_compaction_or_a_rotation(world, rotates, number):
    async with world.open(compacting(rotates=rotates)) as runtime:
        session = runtime.session()
        ids = await say_four_long_messages(session)
        before = world.sent()[: 2 * number]
        world.model.script.append("A summary.")
        assert await session.compact()
        await say(session, "later")
        await (await session.edit(ids[number], "new")).reply()
        assert world.sent() == [*before, "new"]
        assert await texts(session) == [*before, "new", "re: new"]
        assert not (await finds(session, f"m{number}"))
        assert not (await finds(session, "later"))
        assert await finds(session, "m0") == bool(number)


@pytest.mark.parametrize("summary", [False, "A dead end.", True])
async def test_a_navigation_to_a_copied_message_keeps_the_summary_before_it(world, summary):
    async with world.open(compacting(rotates=True)) as runtime:
        session = runtime.session()
        for each in range(4):
            await say(session, f"m{each}{PAD}")
        copied = await entry_of(session, "m3")
        world.model.script.append("A summary.")
        assert await session.compact()
        for _ in range(2):
            await session.navigate(copied, summary=summary)
            await say(session, "next")
            assert "".join(world.sent()).count("A summary.") == 1


async def test_a_fork_keeps_its_summary_when_a_copied_message_is_edited(world):
    async with world.open(defaults(compaction={"keepRecentTokens": 500})) as runtime:
        parent, fork = runtime.session(), runtime.session("fork")
        for each in range(4):
            await say(parent, f"m{each}{PAD}")
        first = await entry_of(parent, "m0")
        world.model.otherwise = "A summary."
        await parent.compact()
        await fork.create(parent=parent, fork=True)
        with pytest.raises(InvalidRequestError, match="no message"):
            await fork.edit(first, "This one is only the parent's.")
        await (await fork.edit(await entry_of(fork, "m3"), "new")).reply()
    assert "A summary." in world.sent()[0]
    assert not any(text.startswith("m3") for text in world.sent())


@pytest.mark.files
@pytest.mark.parametrize("is_stored", [False, True])
async def test_an_acknowledged_edit_survives_a_crash_and_happens_once(world, is_stored):
    async with world.open_and_kill(defaults(maxConcurrent=1)) as runtime:
        session = runtime.session()
        await say(session, "old")
        old = await entry_of(session, "old")
        world.model.otherwise, echo = hang, world.model.otherwise
        if not is_stored:
            await runtime.session("other").send("takes the only slot")
        await session.edit(old, "new", idempotency_key="e")
        await trio.sleep(1)
    world.model.otherwise = echo
    async with world.open() as runtime:
        run = await runtime.session().edit(old, "new", idempotency_key="e")
        assert (run.repeated, (await run.reply()).text) == (True, "re: new")
        assert await texts(runtime.session()) == ["new", "re: new"]


async def test_a_refusal_changes_nothing(world):
    async with world.open() as runtime:
        session = runtime.session()
        with pytest.raises(InvalidRequestError, match="no session"):
            await session.regenerate()
        await say(session, "before the reset")
        earlier = await entry_of(session, "before")
        await session.reset()
        await say(session, "one", sender="ann")
        asked, answer = [entry.id for entry in (await session.history()).entries]
        world.model.script.append(hang)
        running = await session.send("two")
        for entry_id, text, by, cause in [
            (answer, "x", None, "no message"),
            (earlier, "x", None, "no message"),
            (asked, " ", None, "blank"),
            (asked, "x", "bob", "Only its sender"),
        ]:
            with pytest.raises(InvalidRequestError, match=cause):
                await session.edit(entry_id, text, by=by)
        assert running.outcome_nowait() is None
        await running.abort()


async def test_a_failed_edit_can_be_retried_and_no_scheduled_reset_undoes_it(world):
    async with world.open({"session": {"reset": {"mode": "idle", "idleMinutes": 1}}}) as runtime:
        session = runtime.session()
        await say(session, "one")
        await say(session, "two")
        await trio.sleep(600)
        world.model.script.append(ModelError("auth", "No."))
        failed = await session.edit(await entry_of(session, "two"), "new")
        assert (await failed.outcome()).status == "error"
        await (await failed.retry()).reply()
    assert world.sent() == ["one", "re: one", "new"]


async def test_a_second_edit_of_a_message_is_refused_before_it_can_abort_the_first(world):
    async with world.open(defaults(maxConcurrent=1)) as runtime:
        session = runtime.session()
        await say(session, "old")
        world.model.seconds = 10
        await runtime.session("other").send("takes the only slot")
        first = await session.edit(old := await entry_of(session, "old"), "first")
        with pytest.raises(InvalidRequestError, match="no message"):
            await session.edit(old, "second")
        assert (await first.reply()).text == "re: first"


@pytest.mark.parametrize("number", [0, 1])
async def test_a_message_that_was_withdrawn_from_an_earlier_transcript_is_refused(world, number):
    async with world.open(compacting(rotates=True)) as runtime:
        session = runtime.session()
        ids = await say_four_long_messages(session)
        assert await session.compact()
        await say(session, "later")
        await (await session.edit(ids[number], "new")).reply()
        for withdrawn in ids[number:]:
            with pytest.raises(InvalidRequestError, match="no message"):
                await session.edit(withdrawn, "from a stale page")
        assert (await texts(session))[-2:] == ["new", "re: new"]


async def test_a_trim_aborts_no_edit_that_leaves_it_nothing_to_cut(world):
    async with world.open(defaults(maxConcurrent=1)) as runtime:
        session = runtime.session()
        for text in ("one", "two", "three", "four"):
            await say(session, text)
        world.model.seconds = 10
        await runtime.session("other").send("takes the only slot")
        edit = await session.edit(await entry_of(session, "two"), "new")
        assert await session.trim(6) is None
        assert (await edit.reply()).text == "re: new"


async def test_a_message_that_a_navigation_brought_back_is_withdrawn_again_with_the_rest(world):
    async with world.open() as runtime:
        await say(session := runtime.session(), "hello")
        reply = await (await session.send("apples")).reply()
        apples = await entry_of(session, "apples")
        await (await session.edit(apples, "pears")).reply()
        await session.navigate(reply.message_id, summary=False)
        await say(session, "plums")
        assert await finds(session, "plums")
        await (await session.edit(apples, "figs")).reply()
        assert [await finds(session, word) for word in ("hello", "plums", "figs")] == [1, 0, 1]
        assert not await runtime.search("plums")
        assert not await session.pasts()
