import pytest
import trio

from tests.runtime.cron.scheduling import add, logged, scheduling
from tests.runtime.test_heartbeat import delivered
from tests.world import defaults, say
from turnkeeper import ModelError
from turnkeeper.cron import At, Delivery, Every, JobPatch
from turnkeeper.testing import call

CHAT = Delivery("announce", "telegram", "7")
SOON = At("2027-01-02T12:00:01Z")
NO_PARKING = defaults(outageSeconds=0)
BUSY, BROKE = ModelError("overloaded", "Busy."), ModelError("billing", "No credit at hush.")


async def told(runtime):
    return [text for _, text in await delivered(runtime)]


@pytest.mark.parametrize("interruption", [None, "restart", "message"])
async def test_a_one_off_job_outlasts_an_outage_and_no_tool_repeats(world, interruption):
    posted = []

    async def post() -> str:
        """Post the parcel."""
        posted.append(1)
        return "Posted."

    world.model.script.append(call("post"))
    world.model.otherwise = BUSY
    async with scheduling(world, NO_PARKING, tools=[post]) as (runtime, cron):
        await add(cron, schedule=SOON, delivery=CHAT, session_target="session:desk")
        await trio.sleep(50)
        assert (await cron.get("job")).state.running_at_ms
        if interruption == "message":
            await runtime.session("desk").send("Hello", respond=False)
        if interruption != "restart":
            world.model.otherwise = "It is posted."
            await trio.sleep(100)
    world.model.otherwise = "It is posted."
    async with scheduling(world, NO_PARKING, tools=[post]) as (runtime, cron):
        await trio.sleep(100 if interruption == "restart" else 1)
        assert (await told(runtime), posted) == (["It is posted."], [1])
        assert [run.status for run in await logged(cron)] == ["ok"]
    assert "Posted." in world.sent()
    assert sum("report" in text for text in world.sent()) == (2 if interruption == "message" else 1)


@pytest.mark.parametrize("ending", ["disabled", "too late"])
async def test_its_attempts_end_with_one_notice(world, ending):
    world.model.otherwise = BUSY
    async with scheduling(world, NO_PARKING) as (runtime, cron):
        await add(cron, schedule=SOON, delivery=CHAT)
        await trio.sleep(10)
        if ending == "disabled":
            await cron.update("job", JobPatch(enabled=False))
        else:
            world.clock.jump(20 * 3600)
        await trio.sleep(60)
        assert [run.status for run in await logged(cron)] == ["error"]
        assert await told(runtime) == ["A scheduled message failed."]


async def test_a_failing_job_backs_off_and_one_success_ends_that(world):
    world.model.script += [BROKE] * 3
    async with scheduling(world) as (_, cron):
        started_ms = (await add(cron, schedule=Every(20_000))).created_at_ms
        await trio.sleep(450)
        times = [round((run.run_at_ms - started_ms) / 1000) for run in await logged(cron)]
    assert times == [20, 60, 120, 420, 440]


async def test_its_chat_is_told_once_even_if_it_works_now_and_then(world):
    world.model.script += [BROKE, BROKE, "NO_REPLY", BROKE, BROKE]
    async with scheduling(world, {"commands": {"ownerAllowFrom": ["7"]}}) as (runtime, cron):
        await add(cron, "watch", enabled=False, delivery=CHAT)
        counts = []
        for hours in (13, 0, 0, 0, 13):
            await cron.run("watch")
            await trio.sleep(1)
            counts.append(len(notices := await told(runtime)))
            world.clock.jump(hours * 3600)
        assert counts == [1, 1, 1, 2, 2]
        assert ("“watch” failed" in notices[0], "hush" in notices[0]) == (True, False)
        await say(runtime.session("telegram:direct:7"), "Why?")
    assert notices[0] in world.sent()
