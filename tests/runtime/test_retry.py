"""`run.retry()`, and what a run that does not reply reports."""

import pytest
import trio

from tests.gateway.peers import connected
from tests.world import hang, say, until
from turnkeeper import Inbound, InvalidRequestError, ModelError, ToolContext
from turnkeeper.testing import call

WRONG_KEY = ModelError("auth", "Wrong key.")


async def failed(session, text="Go", **options):
    run = await session.send(text, **options)
    assert (await run.outcome()).status == "error"
    return run


async def test_a_retry_after_a_restart_goes_on_as_the_same_sender_and_repeats_nothing(world):
    callers = []

    async def refund(context: ToolContext) -> str:
        """Refund the order."""
        callers.append((context.sender.id, context.metadata))
        return f"Refund {len(callers)}."

    world.model.script += [call("refund"), WRONG_KEY, call("refund"), "Both done."]
    async with world.open(tools=[refund]) as runtime:
        chat = runtime.route(Inbound("slack", peer="C1"))
        run = await failed(chat, sender="ada", metadata={"order": 7})
    async with world.open(tools=[refund]) as runtime:
        again = await (await runtime.find_run(run.id)).retry()
        assert (await again.reply()).text == "Both done."
        deliveries = runtime.deliveries("slack")
        assert [(await anext(deliveries)).status for _ in range(2)] == ["error", "reply"]
    assert world.sent(2) == ["Go", "", "Refund 1."]
    assert callers == [("ada", {"order": 7})] * 2


async def test_a_retry_that_another_run_has_passed_does_not_repeat_its_reply(world, monkeypatch):
    """As when another node lets a follow-up in between the retry's check and its commit."""
    monkeypatch.setattr("turnkeeper.runtime.actor.intake._awaits_a_reply", lambda *_: True)
    world.model.script.append(WRONG_KEY)
    async with world.open() as runtime:
        run = await failed(session := runtime.session())
        await (other := await session.send("Later")).reply()
        outcome = await (await run.retry()).outcome()
    assert (outcome.status, outcome.answered_by) == ("silence", other.id)


async def test_asking_twice_gives_one_run_and_a_failed_retry_can_be_retried(world):
    world.model.script += [WRONG_KEY, WRONG_KEY]
    async with world.open() as runtime:
        run = await failed(runtime.session())
        first, second = await run.retry(), await run.retry()
        assert (second.id, second.repeated) == (first.id, True)
        assert (await first.outcome()).status == "error"
        last = await first.retry()
        await last.reply()
        assert (await first.retry()).id == last.id
        with pytest.raises(InvalidRequestError, match="gone on since"):
            await run.retry(idempotency_key="another")
    assert [world.sent(n) for n in range(len(world.model.requests))] == [["Go"]] * 3


@pytest.mark.parametrize("later", ["answered", "running", "failed", "reset", "deleted"])
async def test_it_is_refused_once_the_conversation_has_gone_on(world, later):
    world.model.script += [WRONG_KEY, {"running": hang, "failed": WRONG_KEY}.get(later, "Fine.")]
    async with world.open(drain_seconds=0) as runtime:
        run = await failed(session := runtime.session("ada"))
        if later in ("reset", "deleted"):
            await (session.reset() if later == "reset" else session.delete())
        else:
            await session.send("Never mind")
            await trio.sleep(1)
        with pytest.raises(InvalidRequestError):
            await run.retry()


async def test_only_a_failed_run_can_be_retried(world):
    world.model.script += ["Fine.", hang]
    async with world.open() as runtime:
        replied = await (session := runtime.session()).send("One")
        stopped = await session.send("Two")
        await until(lambda: len(world.model.requests) == 2)
        await stopped.abort()
        for run_id in (replied.id, stopped.id, "unknown"):
            with pytest.raises(InvalidRequestError, match="no failed run"):
                await session.retry(run_id)


async def test_a_retry_outlives_a_crash(world):
    world.model.script += [WRONG_KEY, hang, "At last."]
    async with world.open_and_kill() as runtime:
        again = await (await failed(runtime.session())).retry()
        await until(lambda: len(world.model.requests) == 2)
    async with world.open() as runtime:
        assert (await (await runtime.find_run(again.id)).reply()).text == "At last."
        await say(runtime.session(), "Thanks")
    assert world.sent() == ["Go", "At last.", "Thanks"]


async def test_a_retry_over_the_wire_is_a_run_like_any_other(world):
    world.model.script += [WRONG_KEY, "At last."]
    async with connected(world) as peer:
        assert (await peer.turn("Go", "first"))["state"] == "error"
        params = {"sessionKey": "main", "runId": "first", "idempotencyKey": "second"}
        assert (await peer.call("chat.retry", **params))["status"] == "started"
        assert (await peer.ended("second"))["message"]["content"][0]["text"] == "At last."
        assert (await peer.call("chat.retry", **params))["status"] == "ok"
    assert len(world.model.requests) == 2


@pytest.mark.parametrize("last", [WRONG_KEY, hang])
async def test_a_run_that_fails_or_is_stopped_reports_what_it_used(world, last):
    async def look(page: int) -> str:
        """Look."""
        return "Nothing here."

    world.model.script += [call("look", page=1), call("look", page=2), last]
    async with world.open(tools=[look]) as runtime:
        run = await runtime.session().send("Go")
        await trio.sleep(5)
        await run.abort()
        outcome = await run.outcome()
    assert (outcome.status, outcome.usage.output) == ("aborted" if last is hang else "error", 20)
