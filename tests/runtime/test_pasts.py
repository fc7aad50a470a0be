import pytest
import trio

from tests.stores import add_row, archived, write_file
from tests.world import hang, say, texts
from turnkeeper.errors import InvalidRequestError


@pytest.fixture(autouse=True)
def replies(world):
    world.model.otherwise = lambda request: f"re {request.messages[-1].text}"


async def pasts(session):
    """Each past's reason, and what the person said in it."""
    listed = []
    for past in await session.pasts():
        entries = (await session.history(past_id=past.id)).entries
        assert len(entries) == past.messages
        said = [entry.message.text for entry in entries if entry.message]
        listed.append((past.reason, [text for text in said if not text.startswith("re ")]))
    return listed


async def test_a_reset_can_be_undone_and_so_can_the_return(world):
    async with world.open_and_kill() as runtime:
        session = runtime.session()
        assert await session.pasts() == []
        await say(session, "apple")
        await session.reset()
        await session.reset()
        await say(session, "banana")
        assert await pasts(session) == [("reset", ["apple"])]
        await session.restore_past((await session.pasts())[0].id)
    await trio.sleep(1)
    async with world.open() as runtime:
        session = runtime.session()
        await say(session, "cherry")
        assert world.sent() == ["apple", "re apple", "cherry"]
        assert await pasts(session) == [("restore", ["banana"])]
        await session.restore_past((await session.pasts())[0].id)
        assert await texts(session) == ["banana", "re banana"]
        assert await pasts(session) == [("restore", ["apple", "cherry"])]


async def test_each_way_of_going_back_leaves_a_past_but_an_edit_does_not(world):
    async with world.open() as runtime:
        session = runtime.session()
        first = await (await session.send("apple")).reply()
        left = await (await session.send("banana")).reply()
        await session.navigate(first.message_id, summary=False)
        assert await pasts(session) == [("navigate", ["apple", "banana"])]
        where = await session.locate(left.message_id)
        page = await session.history(1, where.offset, past_id=where.past_id)
        assert [entry.id for entry in page.entries] == [left.message_id]
        for text in ("cherry", "damson", "elder"):
            await say(session, text)
        damson = (await session.history()).entries[4].id
        assert await session.trim(4)
        assert (await pasts(session))[0] == ("compact", ["apple", "cherry", "damson", "elder"])
        await (await session.edit(damson, "fig")).reply()
        assert await pasts(session) == [("navigate", ["apple", "banana"])]
        assert await session.locate(damson) is None
        await session.restore_past(where.past_id)
        assert await texts(session) == ["apple", "re apple", "banana", "re banana"]


async def test_what_a_checkpoint_leaves_is_a_past_that_returns_with_its_summary(world):
    async with world.open() as runtime:
        session = runtime.session()
        await say(session, "apple " * 2000)
        world.model.script.append("They talked of apples.")
        await session.compact()
        await say(session, "banana")
        (checkpoint,) = (await session.info()).row.compaction_checkpoints
        await session.restore(checkpoint.checkpoint_id, before=True)
        (past,) = await session.pasts()
        assert past.reason == "restore"
        await session.restore_past(past.id)
        await say(session, "cherry")
        assert "They talked of apples." in world.sent()[0]
        assert world.sent()[-3:] == ["banana", "re banana", "cherry"]


async def test_openclaws_archives_are_pasts(world):
    add_row(world.folder, "a", "new", text="banana", usageFamilySessionIds=["old", "new"])
    path = write_file(world.folder, archived("old.jsonl", "reset", 1), text="apple")
    path.write_text(path.read_text().replace('"id": "m"', '"id": "earlier"'))
    async with world.open() as runtime:
        assert await pasts(runtime.session("a")) == [("reset", ["apple"])]


async def test_an_id_that_is_not_the_sessions_own_is_refused_and_aborts_nothing(world):
    async with world.open() as runtime:
        other, session = runtime.session("other"), runtime.session()
        for each in (other, session):
            await say(each, "secret")
            await each.reset()
        (theirs,), (ours,) = await other.pasts(), await session.pasts()
        world.model.script.append(hang)
        await session.send("wait")
        for past_id in (theirs.id, f"../sessions/{ours.id}", f"{ours.id}x", "", "/", "\0"):
            with pytest.raises(InvalidRequestError, match="no past"):
                await session.history(past_id=past_id)
            with pytest.raises(InvalidRequestError, match="no past"):
                await session.restore_past(past_id)
        assert len(await session.abort()) == 1
