"""Resets, forks, rows and commands."""

import pytest
import trio

from tests.world import MAIN, exchange, hang, lines, path_of, row_of, say, texts
from turnkeeper import Inbound, InvalidRequestError, Request, UnavailableError, events
from turnkeeper.testing import ScriptedModel


@pytest.fixture
def models(world):
    return [world.model, ScriptedModel(ref="test/b")]


DAILY = {"session": {"reset": {"mode": "daily"}}}


async def test_the_first_message_after_four_starts_a_new_session_and_says_why(world):
    world.clock.set("2027-01-02T03:58:00Z")
    async with world.open(DAILY) as runtime:
        await say(runtime.session(), "late")
        await trio.sleep(180)
        await say(runtime.session(), "early")
        await say(runtime.session(), "again")
    assert world.sent() == ["early", "re: early", "again"]
    assert b"late" in next(world.folder.glob("*.reset.*")).read_bytes()
    assert "daily" in [event.reason for event in world.of_type(events.RowChanged)]
    assert len(world.of_type(events.Notice)) == 1


async def test_heartbeats_do_not_keep_a_session_fresh_and_the_choice_of_model_stays(world, models):
    config = {"session": {"reset": {"mode": "idle", "idleMinutes": 60}}}
    async with world.open(config, models=models) as runtime:
        session = runtime.session()
        await session.patch(model="test/b")
        await say(session, "hello")
        for _ in range(9):
            world.clock.jump(600)
            await (await session.submit(Request(text="beat", origin="heartbeat"))).outcome()
        await session.submit(Request(text="mail came", origin="system", respond=False))
        await say(session, "back")
    assert [message.text for message in models[1].requests[-1].messages] == ["back"]


async def test_a_reconnecting_ui_keeps_its_session_for_one_send(world):
    async with world.open(DAILY) as runtime:
        session = runtime.session()
        await say(session, "one")
        shown = (await row_of(session)).session_id
        world.clock.jump(86_400)
        await (await session.submit(Request(text="two", resume_session_id=shown))).reply()
        await say(session, "three")
    assert (world.sent(1), world.sent(2)) == (["one", "re: one", "two"], ["three"])


async def test_an_old_row_takes_its_start_from_the_header(world):
    world.seed(exchange(2))
    world.clock.set("2027-01-03T05:00:00Z")
    async with world.open(DAILY) as runtime:
        await runtime.session().patch(label="touched just now")
        await say(runtime.session(), "hi")
    assert world.sent() == ["hi"]


async def test_new_takes_a_model_and_a_first_message_and_runs_once(world, models):
    async with world.open(models=models) as runtime:
        session = runtime.session()
        await session.patch(label="kept", pinned=True)
        await say(session, "old")
        for _ in range(2):
            assert (
                await say(session, "/new test/b hello there", idempotency_key="k")
                == "re: hello there"
            )
        assert await texts(session) == ["hello there", "re: hello there"]
        row = await row_of(session)
    assert (row.label, row.model_override, bool(row.pinned_at)) == ("kept", "b", True)
    assert len(list(world.folder.glob("*.reset.*"))) == 1


async def test_commands_set_and_report_and_never_reach_the_model(world, models):
    async with world.open(models=models) as runtime:
        session = runtime.session()
        assert await say(session, "/model") == "Model: test/scripted (default)"
        assert await say(session, "/MODEL b") == "Model: test/b"
        assert await say(session, "/model default") == "Model: test/scripted (default)"
        assert await say(session, "/think: high") == "Thinking: high"
        assert "use on, off, full" in (await (await session.send("/verbose loud")).outcome()).text
        assert "/compact [focus]" in await say(session, "/help")
        await say(session, "/etc/hosts is missing")
    assert world.sent() == ["/etc/hosts is missing"]
    assert world.model.requests[0].thinking_level == "high"


async def test_a_repeated_stop_does_not_stop_a_later_run(world):
    world.model.script += [hang, hang]
    async with world.open(drain_seconds=0) as runtime:
        session = runtime.session()
        first = await session.send("one")
        await trio.sleep(1)
        assert (await (await session.send("/stop", idempotency_key="s")).outcome()).stopped == (
            first.id,
        )
        second = await session.send("two")
        await session.send("/stop", idempotency_key="s")
        assert second.outcome_nowait() is None


@pytest.mark.parametrize(
    ("peer", "authorised", "obeyed"),
    [("1", None, False), ("1", True, True), ("7", None, True), ("7", False, False)],
)
async def test_a_routed_senders_command_is_text_unless_admitted(world, peer, authorised, obeyed):
    async with world.open({"commands": {"allowFrom": {"telegram": [7]}}}) as runtime:
        reply = await say(
            runtime.route(Inbound("telegram", peer)), "/status", authorised=authorised
        )
    assert (reply != "re: /status") == obeyed


async def test_a_fork_has_its_parents_context_and_model_and_fresh_counters(world, models):
    async with world.open(models=models) as runtime:
        parent, child = runtime.session(), runtime.session("child")
        await parent.patch(model="test/b")
        run = await parent.send("one")
        models[1].seconds = 1
        with pytest.raises(UnavailableError, match="active run"):
            await child.create(parent=parent, fork=True)
        await run.reply()
        row = await child.create(parent=parent, fork=True, label="forked")
        assert (row.parent_session_key, row.forked_from_parent, row.input_tokens) == (
            MAIN,
            True,
            None,
        )
        await say(child, "two")
        assert await texts(parent) == ["one", "re: one"]
        header = lines(await path_of(child))[0]
        assert header["parentSession"] == (await row_of(parent)).session_file
    assert [message.text for message in models[1].requests[-1].messages] == [
        "one",
        "re: one",
        "two",
    ]


@pytest.mark.parametrize(("words", "inherited"), [(10, 2), (90_000, 0)])
async def test_a_thread_forks_its_channel_unless_that_is_too_large(world, words, inherited):
    async with world.open() as runtime:
        await say(runtime.route(Inbound("slack", "C1", "channel")), "word " * words)
        await say(runtime.route(Inbound("slack", "C1", "channel", thread="17.5")), "in a thread")
    assert len(world.sent()) == inherited + 1


async def test_a_telegram_topic_is_in_its_file_name(world):
    async with world.open() as runtime:
        await say(
            topic := runtime.route(Inbound("telegram", "-100", "group", thread="../42")), "hi"
        )
        path = await path_of(topic)
    assert path.parent == world.folder
    assert "-topic-" in path.name


@pytest.mark.parametrize("summary", [True, "They tried two.", False])
async def test_moving_to_another_branch_keeps_the_one_that_is_left(world, summary):
    async with world.open() as runtime:
        session = runtime.session()
        fork = (await (await session.send("one")).reply()).message_id
        left = (await (await session.send("two")).reply()).message_id
        await session.navigate(fork, summary=summary)
        await say(session, "three")
        assert (await session.entry(left)).message.text == "re: two"
    first, answer, *told, last = world.sent()
    assert (first, answer, last) == ("one", "re: one", "three")
    assert ["two" in text for text in told] == ([True] if summary else [])


async def test_custom_entries_reach_the_model_or_nobody(world):
    async with world.open() as runtime:
        session = runtime.session()
        await session.create()
        state = await session.add_state("cart", {"items": 2})
        await session.add_context("crm", "A gold customer.")
        await say(session, "hi")
        assert (await session.entry(state.id)).data == {"items": 2}
        assert len((await session.history()).entries) == 2
    assert world.sent() == ["A gold customer.", "hi"]


async def test_unread_follows_activity_and_not_patches_or_heartbeats(world):
    async def unread_after(action):
        await trio.sleep(1)
        await action
        await trio.sleep(1)
        return (await row_of(session)).unread

    async with world.open() as runtime:
        session = runtime.session()
        assert not await unread_after(session.send("never marked read"))
        assert not await unread_after(session.patch(unread=False))
        assert not await unread_after(session.patch(label="x"))
        assert not await unread_after(session.submit(Request(text="beat", origin="heartbeat")))
        assert await unread_after(session.send("news"))
        assert not await unread_after(session.patch(unread=False))
        assert await unread_after(session.patch(unread=True))


async def test_archived_and_denied_sessions_refuse_messages(world):
    rule = {"action": "deny", "match": {"channel": "discord", "chatType": "group"}}
    async with world.open({"session": {"sendPolicy": {"rules": [rule]}}}) as runtime:
        with pytest.raises(InvalidRequestError, match="main session"):
            await runtime.session().patch(archived=True)
        await runtime.session("old").patch(archived=True)
        with pytest.raises(InvalidRequestError, match="archived"):
            await runtime.session("old").send("hi")
        group = runtime.route(Inbound("discord", "5", "group"))
        with pytest.raises(InvalidRequestError, match="policy"):
            await group.send("hi")
        await group.patch(send_policy="allow")
        assert await say(group, "hi") == "re: hi"


async def test_deleting_renames_the_transcript_and_spares_the_main_session(world):
    async with world.open() as runtime:
        await say(session := runtime.session("gone"), "hi")
        assert (await session.delete(), await session.delete()) == (True, False)
        with pytest.raises(InvalidRequestError, match="main session"):
            await runtime.session().delete()
    assert world.rows() == {}
    assert [".jsonl.deleted." in file.name for file in world.folder.glob("*.jsonl*")] == [True]


async def test_trimming_keeps_the_last_lines(world):
    world.seed(exchange(20))
    async with world.open() as runtime:
        assert await runtime.session().trim(100) is None
        assert await runtime.session().trim(6) == len(lines(await path_of(runtime.session())))
        assert await texts(runtime.session()) == ["m16", "m17", "m18", "m19"]


async def test_a_thread_whose_channel_is_deleted_as_it_forks_starts_empty(world):
    async def read_and_then_delete(key):
        del storage.read_row
        row = await storage.read_row(key)
        await channel.delete()
        return row

    async with world.open() as runtime:
        await say(channel := runtime.session("slack:channel:c1"), "earlier")
        thread, storage = runtime.session("slack:channel:c1:thread:7"), runtime.storage
        storage.read_row = read_and_then_delete
        await say(thread, "hello")
        assert await texts(thread) == ["hello", "re: hello"]
