"""Waits whose calls are out of sight, whose follow-ups are cut short, and that expire together."""

import pytest
import trio

import turnkeeper
from tests.runtime.test_waits import Shop, ask, status
from tests.world import hang, say
from turnkeeper import events
from turnkeeper.runs.waits import MAX_OPEN
from turnkeeper.runtime.background.expiry import FOLLOW_UPS_AT_ONCE
from turnkeeper.testing import call
from turnkeeper.transcript.tokens import estimate_tokens

LONG = "word " * 2000


@pytest.fixture
def shop(world):
    world.model.otherwise = lambda request: "Noted."
    return Shop()


async def test_an_edit_spares_a_wait_from_before_a_trim_that_a_later_summary_names(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session()
        wait_id = await ask(world, session)
        await trio.sleep(1)
        await say(session, "Hello.")
        await session.trim(4)
        await say(session, LONG)
        assert wait_id in (await session.compact()).text
        await (await session.regenerate()).reply()
        assert await status(runtime, wait_id) == "open"


async def test_a_restore_withdraws_a_wait_whose_call_was_trimmed_away(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session()
        await say(session, LONG)
        await session.compact()
        (checkpoint,) = (await session.info()).row.compaction_checkpoints
        await trio.sleep(1)
        wait_id = await ask(world, session)
        await say(session, "Hello.")
        await session.trim(4)
        await session.restore(checkpoint.checkpoint_id)
        assert await status(runtime, wait_id) == "cancelled"


@pytest.mark.parametrize("how", ["abort", "regenerate"])
@pytest.mark.parametrize("kind", ["approval", "deferred"])
async def test_the_model_learns_an_outcome_whose_follow_up_was_aborted(world, shop, how, kind):
    async with world.open(tools=[shop.tool(**{kind: True})]) as runtime:
        session, waits = runtime.session(), runtime.waits
        wait_id = await ask(world, session)
        await trio.sleep(1)
        world.model.script.append(hang)
        await session.send("Anything new?")
        await trio.sleep(1)
        run = await (waits.approve(wait_id) if kind == "approval" else waits.resolve(wait_id, "A7"))
        await getattr(session, how)()
        assert (await run.outcome()).status == "aborted"
        await trio.sleep(10)
        await say(session, "And now?")
    *_, outcome, _ = world.model.requests[-1].messages
    assert outcome.tool_call_id == wait_id
    assert ("Not run" if kind == "approval" else "A7") in outcome.text
    assert len(shop.ran) == (kind == "deferred")


async def test_the_model_learns_that_an_approval_was_too_old_to_run(world, shop):
    tools = [shop.tool(approval=True)]
    async with world.open(tools=tools) as runtime:
        wait_id = await ask(world, runtime.session())
    async with world.open_and_kill(tools=tools) as runtime:
        world.model.script.append(hang)
        await runtime.session().send("Anything new?")
        await runtime.waits.approve(wait_id)
    world.clock.jump(2 * 24 * 3600)
    world.model.script.clear()
    async with world.open(tools=tools) as runtime:
        await trio.sleep(10)
        await say(runtime.session(), "And now?")
    assert "Not run" in world.model.requests[-1].messages[-2].text
    assert shop.ran == []


async def test_a_note_does_not_hide_the_call_that_a_kill_interrupted(world, shop):
    tools = [shop.tool(approval=True, idempotent=True)]
    async with world.open_and_kill(tools=tools) as runtime:
        wait_id, shop.seconds = await ask(world, runtime.session()), 5
        await runtime.waits.approve(wait_id)
        await trio.sleep(1)
        await runtime.session().add_context("crm", "A good customer.")
    async with world.open(tools=tools) as runtime:
        await (await runtime.waits.approve(wait_id)).reply()
    assert shop.amounts == [5, 5]


async def test_a_settled_wait_is_not_carried_into_the_next_summary(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session()
        wait_id = await ask(world, session)
        await say(session, LONG)
        assert "still await" in (await session.compact()).text
        await (await runtime.waits.deny(wait_id)).reply()
        await say(session, LONG)
        await session.compact()
    assert "still await" not in world.model.requests[-1].messages[0].text


async def test_the_most_waits_with_long_arguments_fit_in_a_summary(world, shop):
    @turnkeeper.tool(approval=True)
    async def post(text: str) -> str:
        return "Posted."

    async with world.open(tools=[post]) as runtime:
        session = runtime.session()
        world.model.script.append(
            [call("post", text=f"{n} {'word ' * 50}") for n in range(MAX_OPEN)]
        )
        ids = (await (await session.send("Post them.")).reply()).waits
        summary = await session.compact()
    assert len(ids) == MAX_OPEN
    assert all(wait_id in summary.text for wait_id in ids)
    assert summary.tokens_after >= estimate_tokens(summary.text)


async def test_waits_that_expire_together_are_on_time_and_let_a_person_go_first(world, shop):
    async def slowly(request):
        await trio.sleep(1)
        return "Noted."

    count, config = FOLLOW_UPS_AT_ONCE + 8, {"agents": {"defaults": {"maxConcurrent": 2}}}
    tools = [shop.tool(approval=True, expires_seconds=3600)]
    async with world.open(config, tools=tools) as runtime:
        for number in range(count):
            await ask(world, runtime.session(f"chat{number}"), sender=f"u{number}")
    world.clock.jump(3600)
    world.model.otherwise = slowly
    async with world.open(config, tools=tools) as runtime:
        await trio.sleep(0.5)
        assert await runtime.waits.list() == []
        assert len(runtime._supervisor.sessions) == FOLLOW_UPS_AT_ONCE
        with trio.fail_after(2):
            await say(runtime.session("ada"), "Hello.")
        await trio.sleep(count)
        assert len(runtime._supervisor.sessions) == 1
    assert len([e for e in world.of_type(events.RunEnded) if "follow-up" in e.run_id]) == count


async def test_a_runtime_without_the_code_leaves_an_expiry_to_the_program(world, shop):
    tools = [shop.tool(approval=True, expires_seconds=60)]
    async with world.open(tools=tools) as runtime:
        wait_id = await ask(world, runtime.session())
    async with world.open(models=()) as runtime:
        await trio.sleep(100)
        assert await status(runtime, wait_id) == "expired"
        assert await runtime.find_run((await runtime.waits.get(wait_id)).follow_up_id) is None
    world.clock.jump(2 * 24 * 3600)
    async with world.open(tools=tools):
        await trio.sleep(1)
    assert "not approved in time" in world.model.requests[-1].messages[-1].text


@pytest.mark.parametrize("how", ["edit", "regenerate", "navigate", "edit after a summary"])
@pytest.mark.parametrize(
    ("verdict", "told"),
    [("approve", "it was approved and has run."), ("deny", "it was denied, and has not run.")],
)
async def test_the_model_knows_a_verdict_whose_outcome_was_withdrawn(
    world, shop, how, verdict, told
):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session()
        wait_id = await ask(world, session)
        if how == "edit after a summary":
            await say(session, LONG)
            await session.compact()
        await trio.sleep(1)
        await say(session, "Any news?")
        asked, answered = (await session.history()).entries[-2:]
        assert wait_id not in world.model.requests[-1].system
        await (await getattr(runtime.waits, verdict)(wait_id)).reply()
        assert wait_id not in world.model.requests[-1].system

        if how == "navigate":
            await session.navigate(answered.id)
            await say(session, "And now?")
        elif how == "regenerate":
            await (await session.regenerate()).reply()
        else:
            await (await session.edit(asked.id, "And now?")).reply()
        assert f"- {wait_id} (refund): {told}" in world.model.requests[-1].system

    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        await say(runtime.session(), "Are you sure?")
        assert f"- {wait_id} (refund): {told}" in world.model.requests[-1].system
    assert shop.amounts == ([5] if verdict == "approve" else [])
