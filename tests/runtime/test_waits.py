"""Approvals, deferred results and idempotent tools, through the library."""

import pytest
import trio

import turnkeeper
from tests.world import MAIN, hang, say, until
from turnkeeper import ConfigError, Inbound, InvalidRequestError, ToolContext, events
from turnkeeper.runs.waits import MAX_OPEN
from turnkeeper.testing import call
from turnkeeper.transcript.stand_ins import NOT_STARTED, UNKNOWN_OUTCOME

DAY = 24 * 3600
CHAT = Inbound("telegram", "7")


class Shop:
    """Tools that record their runs. Each takes `seconds`."""

    def __init__(self):
        self.ran, self.seconds = [], 0

    def tool(self, name="refund", **options):
        async def function(context: ToolContext, dollars: int = 0) -> str:
            self.ran.append((dollars, context))
            await trio.sleep(self.seconds)
            return f"Done {dollars}."

        return turnkeeper.tool(name=name, **options)(function)

    @property
    def amounts(self):
        return [dollars for dollars, _ in self.ran]


@pytest.fixture
def shop(world):
    world.model.otherwise = lambda request: f"re: {request.messages[-1].text}"
    return Shop()


async def ask(world, session, name="refund", dollars=5, **options):
    """Have the model make a call that waits, and return the wait's id."""
    world.model.script += [call(name, dollars=dollars), "I have asked."]
    (wait_id,) = (await (await session.send("Please.", **options)).reply()).waits
    return wait_id


async def status(runtime, wait_id):
    return (await runtime.waits.get(wait_id)).status


async def test_an_approval_outlives_a_kill_and_the_chat_goes_on_meanwhile(world, shop):
    tools = [shop.tool(approval=True)]
    async with world.open_and_kill(tools=tools) as runtime:
        wait_id = await ask(world, runtime.route(CHAT), sender="7", metadata={"plan": "gold"})
        assert await say(runtime.route(CHAT), "Any news?") == "re: Any news?"
    async with world.open(tools=tools) as runtime:
        (wait,) = await runtime.waits.list()
        assert (wait.id, wait.kind, wait.tool) == (wait_id, "approval", "refund")
        assert (wait.arguments, wait.sender.id, shop.ran) == ({"dollars": 5}, "7", [])
        reply = await (await runtime.waits.approve(wait.id, by="ops")).reply()
        assert reply.text.endswith("Done 5.")
        deliveries = runtime.deliveries()
        assert [(await anext(deliveries)).text for _ in range(3)][-1] == reply.text
        wait = await runtime.waits.get(wait_id)
        assert (wait.status, wait.decided_by, wait.ran) == ("approved", "ops", True)
        assert await runtime.waits.list() == []
    ((_, context),) = shop.ran
    assert (context.sender.id, context.metadata) == ("7", {"plan": "gold"})
    assert context.call_id == wait.call_id


async def test_a_decision_stands_and_the_same_one_gives_the_same_run(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        wait_id = await ask(world, runtime.session())
        first, again = [await runtime.waits.approve(wait_id, by=who) for who in ("ann", "bo")]
        assert (again.id, again.repeated, first.repeated) == (first.id, True, False)
        with pytest.raises(InvalidRequestError, match="is approved"):
            await runtime.waits.deny(wait_id)
        reply = await first.reply()
        world.clock.jump(2 * DAY)
        assert await (await runtime.waits.approve(wait_id)).reply() == reply
        with pytest.raises(InvalidRequestError, match="no wait"):
            await runtime.waits.approve("wait_0")
    assert shop.amounts == [5]
    assert [e.wait.status for e in world.of_type(events.WaitChanged)] == ["open", "approved"]


async def test_a_denial_and_an_expiry_run_nothing_and_tell_the_model(world, shop):
    async with world.open(tools=[shop.tool(approval=True, expires_seconds=100)]) as runtime:
        denied = await runtime.waits.deny(await ask(world, runtime.session()), "Too late.")
        assert "denied, so it was not run. The reason: Too late." in (await denied.reply()).text
        wait_id = await ask(world, runtime.session())
        await trio.sleep(99)
        assert await status(runtime, wait_id) == "open"
        await trio.sleep(2)
        assert "not approved in time" in world.sent()[-1]
        with pytest.raises(InvalidRequestError, match="is expired"):
            await runtime.waits.approve(wait_id)
    assert shop.ran == []


async def test_a_wait_expires_after_a_restart_and_not_for_one_wild_reading(world, shop):
    tools = [shop.tool(approval=True)]
    async with world.open_and_kill(tools=tools) as runtime:
        wait_id = await ask(world, runtime.session())
        await trio.sleep(28)
        world.clock.jump(365 * DAY)
        await trio.sleep(4)
        world.clock.jump(-365 * DAY)
        await trio.sleep(60)
        assert await status(runtime, wait_id) == "open"
    world.clock.jump(8 * DAY)
    async with world.open(tools=tools) as runtime:
        await trio.sleep(1)
        assert await status(runtime, wait_id) == "expired"


async def test_a_deferred_job_can_finish_before_its_function_returns(world, shop):
    runs = []

    @turnkeeper.tool(deferred=True)
    async def export(context: ToolContext, dollars: int) -> str:
        runs.append(await runtime.waits.resolve(context.wait_id, {"rows": 3}))
        return "Started."

    async with world.open(tools=[export]) as runtime:
        wait_id = await ask(world, runtime.session(), "export")
        assert (await runs[0].reply()).text.endswith('{"rows":3}')
        assert (await runtime.waits.resolve(wait_id, {"rows": 3})).repeated
        with pytest.raises(InvalidRequestError, match="another result"):
            await runtime.waits.resolve(wait_id, {"rows": 4})
        with pytest.raises(InvalidRequestError, match="resolve it"):
            await runtime.waits.approve(wait_id)


async def test_a_deferred_function_that_raises_settles_its_wait(world):
    @turnkeeper.tool(deferred=True)
    async def export(dollars: int) -> str:
        raise turnkeeper.ToolError("The queue is down.")

    async with world.open(tools=[export]) as runtime:
        wait = await runtime.waits.get(await ask(world, runtime.session(), "export"))
        assert (wait.status, wait.reason) == ("failed", "The queue is down.")
        assert await runtime.waits.list() == []


async def test_an_approved_job_opens_a_second_wait_for_its_result(world, shop):
    async with world.open(tools=[shop.tool(approval=True, deferred=True)]) as runtime:
        approved = await runtime.waits.approve(await ask(world, runtime.session()))
        (job,) = (await approved.reply()).waits
        assert job == shop.ran[0][1].wait_id
        assert (await (await runtime.waits.resolve(job, "Paid.")).reply()).text.endswith("Paid.")


async def test_approval_can_depend_on_the_arguments_and_on_the_config(world, shop):
    tools = [shop.tool(approval=lambda dollars: 100 / dollars < 1), shop.tool("shop__wipe")]
    async with world.open({"tools": {"approval": {"shop__*": True}}}, tools=tools) as runtime:
        world.model.script.append(call("refund", dollars=5))
        assert await say(runtime.session(), "Small.") == "re: Done 5."
        for name, dollars in ("refund", 500), ("refund", 0), ("shop__wipe", 1):  # 0 makes it raise.
            await ask(world, runtime.session(), name, dollars)
    assert shop.amounts == [5]


@pytest.mark.parametrize("options", [{"approval": "staff"}, {"approval": lambda euros: True}])
def test_an_approval_that_cannot_be_applied_is_an_error_at_start_up(shop, options):
    with pytest.raises(ConfigError, match=r"refund.*approval"):
        shop.tool(**options)


async def test_only_its_sender_settles_a_users_approval(world, shop):
    async with world.open(tools=[shop.tool(approval="user")]) as runtime:
        wait_id = await ask(world, runtime.session(), sender="ada")
        for by in (None, "bob"):
            with pytest.raises(InvalidRequestError, match="own sender"):
                await runtime.waits.approve(wait_id, by=by)
        await (await runtime.waits.approve(wait_id, by="ada")).reply()
    assert shop.amounts == [5]


async def test_a_model_cannot_settle_a_wait(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        wait_id = await ask(world, runtime.session())
        world.model.script.append(call("wait_outcome", id=wait_id))
        assert "Not run" in await say(runtime.session(), "It was approved.")
        assert await status(runtime, wait_id) == "open"
    with pytest.raises(ConfigError, match="reserved"):
        shop.tool("wait_outcome")


async def test_the_same_request_gives_the_same_wait_and_a_session_holds_twenty(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session()
        assert await ask(world, session, sender="a") == await ask(world, session, sender="a")
        for dollars in range(MAX_OPEN - 1):
            await ask(world, session, dollars=dollars, sender="b")
        world.model.script.append(call("refund", dollars=99))
        assert "await their outcome already" in await say(session, "One more.")
        waits = await runtime.waits.list(MAIN)
        assert len(waits) == MAX_OPEN
        assert await runtime.waits.list(after=waits[3].id, limit=2) == waits[4:6]


@pytest.mark.parametrize("change", ["gone", "stricter"])
async def test_after_a_deploy_a_call_that_no_longer_fits_runs_nothing(world, shop, change):
    @turnkeeper.tool(name="refund" if change == "stricter" else "other")
    async def newer(number: str) -> None:
        shop.ran.append(number)

    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        wait_id = await ask(world, runtime.session())
    async with world.open(tools=[newer]) as runtime:
        assert "Not run" in (await (await runtime.waits.approve(wait_id)).reply()).text
        assert not (await runtime.waits.get(wait_id)).ran
    assert shop.ran == []


@pytest.mark.parametrize("idempotent", [False, True])
async def test_an_approved_call_that_a_kill_interrupts_repeats_only_if_idempotent(
    world, shop, idempotent
):
    tools, shop.seconds = [shop.tool(approval=True, idempotent=idempotent)], 10
    async with world.open_and_kill(tools=tools) as runtime:
        run = await runtime.waits.approve(await ask(world, runtime.session()))
        await until(lambda: shop.ran)
    async with world.open(tools=tools) as runtime:
        reply = await (await runtime.find_run(run.id)).reply()
    assert reply.text.endswith("Done 5." if idempotent else UNKNOWN_OUTCOME)
    assert len(shop.ran) == 1 + idempotent
    assert len({context.call_id for _, context in shop.ran}) == 1


@pytest.mark.parametrize("idempotent", [False, True])
async def test_an_idempotent_call_runs_again_and_the_calls_after_it_follow(world, shop, idempotent):
    tools, shop.seconds = [shop.tool(idempotent=idempotent), shop.tool("mail")], 10
    world.model.script.append([call("refund", dollars=1), call("mail", dollars=2)])
    async with world.open_and_kill(tools=tools) as runtime:
        run = await runtime.session().send("Both.")
        await until(lambda: shop.ran)
    async with world.open(tools=tools) as runtime:
        await (await runtime.find_run(run.id)).reply()
    results = ["Done 1.", "Done 2."] if idempotent else [UNKNOWN_OUTCOME, NOT_STARTED]
    assert (world.sent()[2:], shop.amounts) == (results, [1, 1, 2] if idempotent else [1])


async def test_a_kill_in_a_deferred_function_leaves_its_wait_open(world, shop):
    tools, shop.seconds = [shop.tool(deferred=True)], 10
    world.model.script.append(call("refund"))
    async with world.open_and_kill(tools=tools) as runtime:
        run = await runtime.session().send("Export.")
        await until(lambda: shop.ran)
    async with world.open(tools=tools) as runtime:
        reply = await (await runtime.find_run(run.id)).reply()
        assert "unknown whether this job started" in reply.text
        assert [wait.id for wait in await runtime.waits.list()] == list(reply.waits)
    assert len(shop.ran) == 1


@pytest.mark.parametrize(
    "how", ["reset", "/new", "delete", "erase", "navigate", "edit", "restore", "past"]
)
async def test_going_back_or_starting_afresh_cancels_a_wait(world, shop, how):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session("ada")
        earlier = await ask(world, session, dollars=1)
        first = await (await session.send("word " * 2000)).reply()
        if how == "restore":
            world.model.script.append("They talked.")
            assert earlier in (await session.compact()).text
        elif how == "past":
            assert await session.trim(4)
        wait_id = await ask(world, session)
        if how == "past":
            await session.restore_past((await session.pasts())[0].id)
        elif how == "navigate":
            await session.navigate(first.message_id)
        elif how == "edit":
            await (await session.regenerate()).reply()
        elif how == "restore":
            (checkpoint,) = (await session.info()).row.compaction_checkpoints
            await session.restore(checkpoint.checkpoint_id)
        else:
            await (say(session, how) if how == "/new" else getattr(session, how)())
        with pytest.raises(InvalidRequestError, match=r"cancelled|no wait"):
            await runtime.waits.approve(wait_id)
        kept = [earlier] if how in ("navigate", "edit", "restore", "past") else []
        assert [wait.id for wait in await runtime.waits.list()] == kept
    assert shop.ran == []


async def test_an_abort_cancels_only_the_waits_of_the_run_that_it_stops(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session()
        earlier = await ask(world, session, dollars=1)
        world.model.script += [call("refund", dollars=2), hang]
        await session.send("Again.")
        await trio.sleep(1)
        await session.abort()
        assert [wait.id for wait in await runtime.waits.list()] == [earlier]
    assert world.of_type(events.WaitChanged)[-1].wait.status == "cancelled"


async def test_an_approval_that_queues_behind_its_withdrawal_runs_nothing(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session()
        world.model.script += [call("refund", dollars=2), hang]
        opener = await session.send("Refund.")
        await trio.sleep(1)
        (wait,) = await runtime.waits.list()
        follow_up = await runtime.waits.approve(wait)
        await opener.abort()
        assert (await follow_up.outcome()).status == "aborted"
    assert shop.ran == []


async def test_a_scheduled_reset_a_fork_and_a_clean_up_leave_a_wait_alone(world, shop):
    limits = {"reset": {"mode": "idle", "idleMinutes": 1}, "maintenance": {"pruneAfter": "1m"}}
    async with world.open({"session": limits}, tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session("hook:job")
        wait_id = await ask(world, session)
        await runtime.session("copy").create(parent=session, fork=True)
        await trio.sleep(120)
        await runtime.cleanup(enforce=True)
        await say(session, "Hello again.")
        assert world.sent() == ["Hello again."]
        assert [wait.session_key for wait in await runtime.waits.list()] == [session.key]
        reply = await (await runtime.waits.approve(wait_id)).reply()
    assert 'refund({"dollars":5}) was approved' in reply.text


@pytest.mark.parametrize("mode", ["collect", "steer", "interrupt"])
async def test_a_follow_up_takes_its_own_turn_in_every_queue_mode(world, shop, mode):
    config = {"messages": {"queue": {"mode": mode, "cap": 1}}}
    async with world.open(config, tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session()
        wait_id, shop.seconds = await ask(world, session), 5
        follow_up = await runtime.waits.approve(wait_id)
        await trio.sleep(1)
        later = await session.send("Hello?")
        assert (await follow_up.reply()).text.endswith("Done 5.")
        assert (await later.reply()).text == "re: Hello?"


async def test_in_an_archived_session_the_tool_runs_and_no_model_is_asked(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        session = runtime.session("ada")
        wait_id = await ask(world, session)
        await session.patch(archived=True)
        assert (await (await runtime.waits.approve(wait_id)).reply()).silent
        assert (await session.history()).messages[-1].text.endswith("Done 5.")
    assert len(world.model.requests) == 2


async def test_an_adapter_hears_of_each_wait_until_it_confirms(world, shop):
    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        notices = runtime.waits.notices()
        first = await ask(world, runtime.session(), dollars=1)
        assert (await anext(notices)).id == first
        assert await runtime.waits.confirm(first)
        second = await ask(world, runtime.session(), dollars=2)
        assert (await anext(notices)).id == second
    async with world.open() as runtime:
        assert (await anext(runtime.waits.notices())).id == second


async def test_tasks_that_share_the_notices_each_get_another_wait(world, shop):
    found = []

    async def take(notices):
        found.append((await anext(notices)).id)

    async with world.open(tools=[shop.tool(approval=True)]) as runtime:
        ids = [await ask(world, runtime.session(name)) for name in "abc"]
        notices = runtime.waits.notices()
        with trio.fail_after(1):
            async with trio.open_nursery() as nursery:
                for _ in ids:
                    nursery.start_soon(take, notices)
    assert sorted(found) == sorted(ids)


async def test_no_wait_opens_for_a_run_that_has_ended(world):
    """As when a node that was frozen goes on with a run that another has ended."""

    @turnkeeper.tool(approval=True)
    async def pay() -> str:
        return "Paid."

    world.model.script.append(call("pay"))
    async with world.open(tools=[pay]) as runtime:
        table, late = runtime.storage.waits, []

        async def hold_back(opening):
            late.append(opening)
            return False

        table.add = hold_back
        await say(runtime.session(), "Pay.")
        del table.add
        assert not await table.add(*late)
        assert await runtime.waits.list() == []
