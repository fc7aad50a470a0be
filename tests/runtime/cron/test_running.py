import json
import shutil

import pytest
import trio

from tests.runtime.cron.scheduling import ISOLATED, add, logged, scheduling
from tests.world import MAIN, World, hang, row_of, say, texts
from turnkeeper import Inbound, Run
from turnkeeper.runtime.background.cron.jobs import Delivery, SystemEvent
from turnkeeper.runtime.background.cron.schedule import At, Every
from turnkeeper.runtime.background.cron.service import Cron
from turnkeeper.tasks import open_services
from turnkeeper.testing import InlineDisk

HOUR = 3600


class Photographer(InlineDisk):
    """Copies the state directory after each job that changes it: what a crash there would leave."""

    def __init__(self, state):
        super().__init__()
        self.state, self.copies, self.seen = state, [], None
        self.watching = False

    def attempt(self, job):
        result = super().attempt(job)
        ignore = shutil.ignore_patterns("*.lock", "*-shm")
        files = [path for path in self.state.rglob("*") if path.name.endswith(("jsonl", "-wal"))]
        seen = {path: path.stat().st_size for path in files}
        if self.watching and seen != self.seen:
            copy = self.state.with_name(f"crash-{len(self.copies)}")
            self.copies.append(shutil.copytree(self.state, copy, ignore=ignore))
        self.seen = seen
        return result


@pytest.mark.files
@pytest.mark.parametrize(
    "fields", [{}, {"session_target": "session:desk"}, {"payload": SystemEvent("report")}]
)
async def test_a_due_time_fires_once_whatever_step_a_crash_comes_at(world, fields):
    disk = Photographer(world.state)
    async with scheduling(world, disk=disk) as (_, cron):
        await add(cron, schedule=At("2027-01-02T12:00:01Z"), **fields)
        disk.watching = True
        await trio.sleep(1.5)
        disk.watching = False
    assert len(disk.copies) >= 6
    for copy in disk.copies:
        after = World(copy)
        after.clock = world.clock
        async with scheduling(after) as (_, cron):
            await trio.sleep(1)
            assert [run.status for run in await logged(cron)] == ["ok"]
            assert (await cron.status()).jobs == 0
        stored = "".join(path.read_text() for path in after.folder.glob("*.jsonl*"))
        assert stored.count('report"') - stored.count('re: report"') == 1
        assert stored.count('"role":"assistant"') == 1


async def test_a_run_that_ended_unlogged_is_not_repeated_after_days_of_downtime(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "outcome", hang)
        async with scheduling(world) as (_, cron):
            await add(cron, enabled=False)
            await cron.run("job")
            await trio.sleep(1)
    world.clock.jump(72 * HOUR)
    async with scheduling(world) as (_, cron):
        await trio.sleep(20)
        assert len(await logged(cron)) == len(world.model.requests) == 1


async def test_a_run_that_a_stop_interrupts_resumes_and_is_logged_once(world):
    world.model.script.append(hang)
    async with scheduling(world, drain_seconds=0) as (_, cron):
        await add(cron)
        await trio.sleep(61)
    async with scheduling(world) as (runtime, cron):
        await trio.sleep(1)
        assert [run.status for run in await logged(cron)] == ["ok"]
        assert await texts(runtime.session(ISOLATED)) == ["report", "re: report"]


async def test_two_schedulers_on_one_database_fire_each_time_once(world):
    world.model.seconds = 12
    async with scheduling(world) as (runtime, cron), open_services() as nursery:
        nursery.start_soon(Cron(runtime._supervisor).serve)
        await add(cron)
        await trio.sleep(320)
        assert [run.status for run in await logged(cron)] == ["ok"] * 5
        assert len(world.model.requests) == 5


async def test_times_missed_in_downtime_or_a_jump_of_the_clock_fire_once(world):
    async with scheduling(world) as (_, cron):
        await add(cron, schedule=Every(HOUR * 1000))
    world.clock.jump(50.5 * HOUR)
    async with scheduling(world):
        await trio.sleep(10)
        assert len(world.model.requests) == 1
        world.clock.jump(7 * HOUR)
        await trio.sleep(10)
        assert len(world.model.requests) == 2


async def test_a_clock_that_is_set_back_neither_repeats_nor_stalls_a_job(world):
    async with scheduling(world) as (_, cron):
        await add(cron)
        await trio.sleep(190)
        world.clock.jump(-150)
        await trio.sleep(150)
        assert len(await logged(cron)) == len(world.model.requests) == 3
        world.clock.jump(9000 * HOUR)
        await trio.sleep(10)
        world.clock.jump(-9000 * HOUR + 120)
        await trio.sleep(50)
        assert len(world.model.requests) == 5


async def test_an_isolated_run_starts_afresh_with_only_the_safe_preferences(world):
    async with scheduling(world) as (_, cron):
        await add(cron)
        await trio.sleep(61)
    rows = world.rows()
    safe = {"thinkingLevel": "low", "label": "Nightly", "displayName": "N", "fastMode": True}
    safe |= {"providerOverride": "test", "modelOverride": "scripted"}
    unsafe = {"elevatedLevel": "full", "sendPolicy": "deny", "lastTo": "1", "queueMode": "collect"}
    unsafe |= {"acp": {"backend": "x"}, "origin": {"to": "1"}, "authProfileOverride": "auto"}
    rows[ISOLATED] |= safe | unsafe
    world.store.write_text(json.dumps(rows))
    async with scheduling(world) as (runtime, cron):
        await trio.sleep(60)
        assert world.sent() == ["report"]
        assert len(await runtime.session(ISOLATED).search("report")) == 2
    row = world.rows()[ISOLATED]
    assert row["sessionId"] != rows[ISOLATED]["sessionId"]
    assert safe.items() <= row.items()
    assert not unsafe.keys() & row.keys()


@pytest.mark.parametrize(
    "fields",
    [{"session_target": "session:Desk"}, {"session_target": "current", "session_key": "desk"}],
)
async def test_a_job_in_a_named_session_builds_on_it_and_does_not_keep_it_fresh(world, fields):
    async with scheduling(world) as (runtime, cron):
        await say(session := runtime.session("desk"), "hello")
        before = await row_of(session)
        await add(cron, **fields)
        await trio.sleep(61)
        assert world.sent() == ["hello", "re: hello", "report"]
        assert (await row_of(session)).last_interaction_at == before.last_interaction_at


@pytest.mark.parametrize(("wake_mode", "turns"), [("now", 1), ("next-heartbeat", 0)])
async def test_a_main_job_leaves_a_hidden_note(world, wake_mode, turns):
    async with scheduling(world) as (runtime, cron):
        await add(cron, payload=SystemEvent("Call Ann."), wake_mode=wake_mode)
        await trio.sleep(61)
        assert len(world.model.requests) == turns
        assert "Call Ann." not in "".join(await texts(runtime.session(MAIN)))
        await say(runtime.session(MAIN), "hello")
        assert "System: Call Ann." in world.sent(0)[0]


async def test_a_jobs_reply_goes_where_its_delivery_says(world):
    config = {"session": {"dmScope": "main"}}
    async with scheduling(world, config) as (runtime, cron):
        await add(cron, "nowhere", delivery=Delivery("announce"))
        await trio.sleep(61)
        await cron.remove("nowhere")
        await runtime.route(Inbound("signal", "+1", account="a")).send("hi", respond=False)
        await add(cron, "quiet")
        await add(cron, "last", delivery=Delivery("announce", "last"))
        await add(cron, "named", delivery=Delivery("announce", "slack", "C1", thread_id=7))
        await trio.sleep(61)
        routes = {}
        with trio.move_on_after(1):
            async for delivery in runtime.deliveries():
                routes[delivery.session_key.rpartition(":")[2]] = delivery.route
        assert routes == {
            "last": Inbound("signal", "+1", account="a"),
            "named": Inbound("slack", "C1", thread="7"),
        }
        first = (await logged(cron))[0]
        assert first.delivery_status == "not-delivered"
        assert "no last route" in first.delivery_error


async def test_a_full_queue_delays_a_run_and_an_archived_session_fails_it(world):
    world.model.script.append(hang)
    async with scheduling(world, {"messages": {"queue": {"cap": 1}}}) as (runtime, cron):
        session = runtime.session("desk")
        await session.send("one")
        await session.send("two")
        await add(cron, session_target="session:desk")
        await trio.sleep(80)
        await session.abort()
        await trio.sleep(10)
        await session.patch(archived=True)
        await trio.sleep(40)
        first, second = await logged(cron)
        assert first.status == "ok"
        assert "archived" in second.error


@pytest.mark.parametrize(
    ("retention", "left"), [("1h", []), (False, [ISOLATED]), ("3h", [ISOLATED])]
)
async def test_old_isolated_sessions_go_and_their_preferences_stay(world, retention, left):
    async with scheduling(world, {"cron": {"sessionRetention": retention}}) as (runtime, cron):
        await add(cron, enabled=False)
        await cron.run("job")
        await trio.sleep(1)
        await runtime.session(ISOLATED).patch(thinking_level="low")
        await runtime.session("cron:pinned").patch(pinned=True)
        await runtime.session("slack:cron:x").patch(label="a person's")
        world.clock.jump(HOUR)
        await trio.sleep(HOUR + 620)  # The jump is believed after an hour.
        keys = {info.key for info in (await runtime.sessions()).sessions}
        assert keys == {"agent:main:cron:pinned", "agent:main:slack:cron:x", *left}
        await cron.run("job")
        await trio.sleep(1)
        assert (await row_of(runtime.session(ISOLATED))).thinking_level == "low"
