from contextlib import asynccontextmanager

import pytest
import trio

from tests.world import defaults, hang, row_of, say, texts
from turnkeeper import Inbound
from turnkeeper.testing import ScriptedModel

PHONE = Inbound("signal", "+1", account="a")


@asynccontextmanager
async def beating(world, session=None, models=(), **heartbeat):
    config = defaults(heartbeat=heartbeat) | {"session": {"dmScope": "main", **(session or {})}}
    async with world.open(config, models=[world.model, *models]) as runtime:
        yield runtime, runtime.wake


def checklist(runtime, text):
    workspace = runtime.config.agents["main"].workspace
    workspace.mkdir(parents=True, exist_ok=True)
    (workspace / "HEARTBEAT.md").write_text(text)


async def delivered(runtime):
    found = []
    with trio.move_on_after(1):
        async for delivery in runtime.deliveries():
            found.append((delivery.route, delivery.text))
    return found


async def test_there_are_no_heartbeats_unless_they_are_asked_for(world):
    async with beating(world):
        await trio.sleep(3700)
    assert not world.model.requests


async def test_a_heartbeat_runs_on_its_model_with_its_prompt_and_the_checklist(world):
    cheap = ScriptedModel(ref="test/cheap")
    async with beating(world, models=[cheap], every="1m", model="test/cheap", prompt="Look.") as (
        runtime,
        _,
    ):
        checklist(runtime, "# Tasks\n- Water the fern\n")
        await trio.sleep(130)
    assert not world.model.requests
    assert [request.messages[-1].text for request in cheap.requests] == ["Look."] * 2
    assert "Water the fern" in cheap.requests[0].system


async def test_an_empty_checklist_pauses_heartbeats_until_there_is_a_note(world):
    async with beating(world, every="1m") as (runtime, wake):
        checklist(runtime, "\ufeff# Tasks\r\n<!-- none\r\nyet -->\r\n- [ ]\r\n")
        await trio.sleep(130)
        await wake("The build failed.", now=False)
        await trio.sleep(1)
        assert not world.model.requests
        await trio.sleep(120)
    assert len(world.model.requests) == 1
    assert "The build failed." in world.sent()[0]


async def test_a_busy_session_skips_its_heartbeats(world):
    world.model.script.append(hang)
    async with beating(world, every="1m") as (runtime, _):
        run = await runtime.session().send("hello")
        await trio.sleep(130)
        await run.abort()
        await trio.sleep(10)
    assert len(world.model.requests) == 1


async def test_restarts_and_jumps_of_the_clock_neither_starve_nor_multiply_heartbeats(world):
    for _ in range(3):
        async with beating(world, every="1m"):
            await trio.sleep(25)
    assert len(world.model.requests) == 1
    async with beating(world, every="1m"):
        await trio.sleep(1)
        world.clock.jump(-60)
        await trio.sleep(70)
        assert len(world.model.requests) == 1
        world.clock.jump(3600)
        await trio.sleep(31)
    assert len(world.model.requests) == 2


async def test_heartbeats_and_notes_do_not_keep_a_session_fresh(world):
    idle = {"reset": {"mode": "idle", "idleMinutes": 6}}
    async with beating(world, idle, every="1m") as (runtime, wake):
        await say(session := runtime.session(), "hello")
        first = await row_of(session)
        await trio.sleep(530)
        await wake("Stale news.", now=False)
        await say(session, "back")
        assert (await row_of(session)).session_id != first.session_id
        assert world.sent() == ["back"]


@pytest.mark.parametrize(
    ("settings", "routes"),
    [
        ({}, []),
        ({"target": "last"}, [PHONE]),
        ({"target": "signal"}, [PHONE]),
        ({"target": "slack"}, []),
        ({"target": "slack", "to": "C1"}, [Inbound("slack", "C1")]),
    ],
)
async def test_only_news_is_delivered_and_only_where_the_config_says(world, settings, routes):
    world.model.script += ["NO_REPLY", "The fern is dry."]
    async with beating(world, every="1m", **settings) as (runtime, _):
        await runtime.route(PHONE).send("hello", respond=False)
        await trio.sleep(130)
        assert await delivered(runtime) == [(route, "The fern is dry.") for route in routes]


async def test_waking_now_queues_a_turn_even_with_no_heartbeats_and_a_busy_session(world):
    world.model.seconds = 5
    async with beating(world) as (runtime, wake):
        await runtime.session("desk").send("hello")
        await wake("/new parcel", now=True, key="desk")
        await trio.sleep(20)
        assert world.sent()[:3] == ["hello", "re: hello", "System: /new parcel"]
        assert "parcel" not in "".join(await texts(runtime.session("desk")))


async def test_another_sessions_wake_is_never_sent_to_the_operators_address(world):
    group = Inbound("slack", "C9", "channel")
    world.model.script.append("News.")
    async with beating(world, target="signal", to="+1") as (runtime, wake):
        await (session := runtime.route(group)).send("hello", respond=False)
        await wake("A note.", now=True, key=session.key)
        assert await delivered(runtime) == [(group, "News.")]
