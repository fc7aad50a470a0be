import json
import os

import pytest
import trio

from tests.world import hang, path_of, say
from turnkeeper.runtime.actor import summaries
from turnkeeper.testing.model import call
from turnkeeper.transcript.entries import iso_time


async def test_the_next_request_is_what_the_model_is_then_sent(world):
    world.model.script += [call("history_search", query="x"), "done"]
    async with world.open(instructions=lambda context: f"For {context.session_key}.") as runtime:
        session = runtime.session()
        await say(session, "one")
        preview = await session.next_request()
        await say(session, "two")
    sent = world.model.requests[-1]
    assert (preview.system, preview.tools) == (sent.system, list(sent.tools))
    assert list(preview.messages) == list(sent.messages[:-1])


async def test_looking_makes_no_row_and_starts_no_actor(world):
    async with world.open() as runtime:
        session = runtime.session("new")
        assert list((await session.next_request()).messages) == []
        assert (await session.token_history()).calls == []
        assert (await session.info(), runtime.activity().actors) == (None, 0)


async def test_a_compaction_stays_in_the_history_after_its_checkpoint_has_gone(world, monkeypatch):
    monkeypatch.setattr(summaries, "MAX_CHECKPOINTS", 1)
    async with world.open() as runtime:
        session = runtime.session()
        for summary in ("First.", "Second."):
            world.model.script += ["word " * 500, summary]
            await say(session, "go on")
            await session.compact()
            await trio.sleep(1)
        history = await session.token_history()
    old, new = history.compactions
    assert len(history.calls) == 2
    assert (old.summary[:6], old.checkpoint_id) == ("First.", None)
    assert new.checkpoint_id
    assert new.tokens_after < new.tokens_before


@pytest.mark.files
async def test_a_lock_is_shown_with_its_holder_and_the_wait_for_it_is_counted(world):
    async with world.open(drain_seconds=0) as runtime:
        session = runtime.session()
        await say(session, "one")
        lock = trio.Path(f"{await path_of(session)}.lock")
        claim = {"pid": os.getppid(), "createdAt": iso_time(world.clock.now_ms())}
        await lock.write_text(json.dumps(claim))
        world.model.script.append(hang)
        await session.send("two")
        await trio.sleep(3)
        (waiting,) = runtime.activity().busiest
        os.unlink(lock)
        await trio.sleep(1)
        (answering,) = runtime.activity().busiest
        waits = runtime.statistics.lock_waits
    assert (waiting.doing, waiting.lock_pid) == ("waiting for lock", os.getppid())
    assert (answering.doing, answering.lock_pid) == ("answering", os.getpid())
    assert (sum(waits.counts), round(waits.total_seconds)) == (1, 3)
