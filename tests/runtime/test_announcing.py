"""Messages that the assistant starts: whom they reach, and what their chat then knows."""

import logging

import pytest
import trio

from tests.runtime.cron.scheduling import add
from tests.runtime.test_heartbeat import delivered
from tests.world import defaults, row_of, say, texts
from turnkeeper import Inbound, ModelError
from turnkeeper.cron import AgentTurn, Delivery
from turnkeeper.sessions.routing import last_route
from turnkeeper.sessions.rows import Row
from turnkeeper.testing import ScriptedModel

OPERATOR, STRANGER = Inbound("telegram", "7", account="bot"), Inbound("telegram", "99")
OWNER = {"ownerAllowFrom": ["telegram:7"]}
QUESTION = "Shall I renew the permit?"


async def announce(world, runtime, delivery):
    """Run a job once. Returns what an adapter is handed."""
    world.model.script.append(QUESTION)
    await add(runtime.cron, enabled=False, delivery=delivery)
    await runtime.cron.run("job")
    await trio.sleep(1)
    return await delivered(runtime)


@pytest.mark.parametrize(
    ("chat", "to"),
    [
        (Inbound("telegram", "7"), "7"),
        (Inbound("telegram", "7"), "telegram:7"),
        (Inbound("slack", "C1", "channel"), "C1"),
        (Inbound("telegram", "-5", "group", thread="3"), "-5:topic:3"),
        (Inbound("telegram", "7", agent_id="desk"), "7"),
    ],
)
async def test_an_announcement_is_once_in_the_context_of_its_chat_and_no_other(world, chat, to):
    async with world.open({"agents": {"list": [{"id": "main"}, {"id": "desk"}]}}) as runtime:
        session, other = runtime.route(chat), runtime.route(STRANGER)
        for each in (session, other):
            await each.send("Hello", respond=False)
        await trio.sleep(1)
        before = await row_of(session)
        [(route, _)] = await announce(world, runtime, Delivery("announce", chat.channel, to))
        assert (route.peer, route.thread) == (chat.peer, chat.thread)
        assert len(await delivered(runtime)) == 1  # It was not confirmed, so it comes again.
        assert (await row_of(session)).last_interaction_at == before.last_interaction_at
        assert (await texts(session), await texts(other)) == (["Hello", QUESTION], ["Hello"])
        await say(session, "Yes please")
    roles = [type(message).__name__ for message in world.model.requests[-1].messages[-2:]]
    assert (world.sent()[-2], roles) == (QUESTION, ["AssistantMessage", "UserMessage"])


async def test_a_chat_that_has_never_written_begins_with_it_and_an_archived_one_still_gets_it(
    world,
):
    async with world.open() as runtime:
        await announce(world, runtime, Delivery("announce", "telegram", "7"))
        await say(session := runtime.route(OPERATOR), "Yes please")
        assert [type(each).__name__[0] for each in world.model.requests[-1].messages] == [*"UAU"]
        await session.patch(archived=True)
        await runtime.cron.run("job")
        await trio.sleep(1)
        assert len(await delivered(runtime)) == 3


@pytest.mark.parametrize("scope", ["main", "per-channel-peer"])
async def test_a_scheduled_reset_keeps_the_question_that_is_being_answered(world, scope):
    session = {"dmScope": scope, "reset": {"mode": "idle", "idleMinutes": 1}}
    config = defaults(heartbeat={"every": "2m", "target": "last"})
    world.model.script += ["Hi.", QUESTION]
    async with world.open(config | {"session": session, "commands": OWNER}) as runtime:
        await say(chat := runtime.route(OPERATOR), "Hello")
        await trio.sleep(130)
        assert [text for _, text in await delivered(runtime)] == ["Hi.", QUESTION]
        await say(chat, "Yes please")
    assert world.sent()[1:] == [QUESTION, "Yes please"]


@pytest.mark.parametrize(
    "config",
    [
        {"commands": OWNER},
        {"commands": {"ownerAllowFrom": [7], "allowFrom": {"telegram": ["99"]}}},
        {"commands": {"allowFrom": {"telegram": ["*", "7"]}, "text": False}},
        {
            "commands": {"allowFrom": {"*": ["7"]}},
            "session": {"identityLinks": {"me": ["telegram:7"]}},
        },
        {"commands": OWNER, "session": {"dmScope": "per-peer"}},
        {"commands": OWNER, "session": {"dmScope": "per-account-channel-peer"}},
        {"commands": OWNER, "session": {"dmScope": "main"}},
    ],
)
async def test_last_is_the_operators_direct_chat_whoever_wrote_later(world, config):
    async with world.open(config) as runtime:
        for chat in (OPERATOR, Inbound("telegram", "7", "group"), STRANGER):
            await runtime.route(chat).send("Hello", respond=False)
            await trio.sleep(1)
        [(route, _)] = await announce(world, runtime, Delivery("announce", "last"))
    assert (route.channel, route.peer, route.chat_type) == ("telegram", "7", "direct")


@pytest.mark.parametrize(("channel", "peer"), [("last", "+1"), ("telegram", "7")])
async def test_of_the_operators_chats_the_latest_on_that_channel_counts(world, channel, peer):
    async with world.open({"commands": {"ownerAllowFrom": ["telegram:7", "signal:+1"]}}) as runtime:
        for chat in (OPERATOR, Inbound("signal", "+1", account="bot")):
            await runtime.route(chat).send("Hello", respond=False)
            await trio.sleep(1)
        [(route, _)] = await announce(world, runtime, Delivery("announce", channel))
    assert (route.peer, route.account) == (peer, "bot")


@pytest.mark.parametrize(
    ("target", "routes"), [("last", []), ("owner", [Inbound("telegram", "7")])]
)
async def test_with_no_route_the_log_says_so_once(world, caplog, target, routes):
    config = defaults(heartbeat={"every": "1m", "target": target}) | {"commands": OWNER}
    world.model.otherwise = "The fern is dry."
    async with world.open(config) as runtime:
        await runtime.route(STRANGER).send("Hello", respond=False)
        await trio.sleep(190)
        assert [route for route, _ in await delivered(runtime)] == routes
    warnings = [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]
    assert ["no route" in each for each in warnings] == ([] if routes else [True])


@pytest.mark.parametrize(
    ("channel", "to", "route"),
    [
        ("telegram", "telegram:7", Inbound("telegram", "7")),
        ("telegram", "telegram:group:-5", Inbound("telegram", "-5", "group")),
        ("discord", "channel:12", Inbound("discord", "12", "channel")),
        ("slack", "user:U1", Inbound("slack", "U1")),
        ("matrix", "room:!a:b.org", Inbound("matrix", "!a:b.org", "room")),
        ("shop", "user:12", Inbound("shop", "user:12")),
    ],
)
def test_openclaws_recipients_lose_their_prefixes(channel, to, route):
    assert last_route(Row(last_channel=channel, last_to=to)) == route


async def test_an_alert_is_not_repeated_within_a_day_nor_after_a_restart(world):
    config = defaults(heartbeat={"every": "1m", "target": "telegram", "to": "7"})
    world.model.script += ["Invoice due.", "Fern dry.", "invoice  DUE.", "HEARTBEAT_OK"]
    world.model.otherwise = "Fern dry."
    for seconds in (250, 120):
        async with world.open(config) as runtime:
            await trio.sleep(seconds)
            assert [text for _, text in await delivered(runtime)] == ["Invoice due.", "Fern dry."]
    assert len(world.sent()) == 5  # The two that spoke, and this check-in.
    async with world.open(config) as runtime:
        world.clock.jump(24 * 3600)
        await trio.sleep(200)
        await runtime.wake("Again.", now=True)
        await trio.sleep(1)
        assert [text for _, text in await delivered(runtime)].count("Fern dry.") == 3


@pytest.mark.parametrize(
    ("hours", "beats"),
    [
        ({"start": "21:02", "end": "21:04"}, 2),
        ({"start": "21:04", "end": "21:02"}, 3),
        ({"start": "12:05", "timezone": "UTC"}, 1),
    ],
)
async def test_heartbeats_keep_to_their_active_hours(world, hours, beats):
    heartbeat = {"every": "1m", "activeHours": hours}
    async with world.open(defaults(heartbeat=heartbeat, userTimezone="Asia/Tokyo")):
        await trio.sleep(310)  # From 21:00 in Tokyo.
    assert len(world.model.requests) == beats


async def test_the_own_model_of_a_job_or_a_heartbeat_has_the_agents_fallbacks(world):
    cheap = ScriptedModel(ref="test/cheap", otherwise=ModelError("billing", "No credit."))
    spare = ScriptedModel(ref="test/spare")
    config = defaults(
        model={"primary": "test/scripted", "fallbacks": ["test/spare"]},
        heartbeat={"every": "1m", "model": "test/cheap"},
    )
    async with world.open(config, models=[world.model, cheap, spare]) as runtime:
        await add(runtime.cron, payload=AgentTurn("report", model="test/cheap"))
        await trio.sleep(70)
    assert [len(model.requests) for model in (cheap, spare, world.model)] == [2, 2, 0]
