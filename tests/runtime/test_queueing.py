import pytest
import trio

from tests.world import say, texts
from turnkeeper import Inbound
from turnkeeper.testing import call
from turnkeeper.transcript.stand_ins import STOPPED

TEXTS = ["one", "two", "three"]


def mode(name, **settings):
    return {"messages": {"queue": {"mode": name, **settings}}}


async def slow() -> str:
    await trio.sleep(1)
    return "result"


async def send_all(session, gap=0.2, senders=(None, None, None)):
    runs = []
    for text, sender in zip(TEXTS, senders, strict=True):
        runs.append(await session.send(text, idempotency_key=text, sender=sender))
        await trio.sleep(gap)
    return [await run.outcome() for run in runs]


def ends(outcomes):
    return [(outcome.status, outcome.answered_by) for outcome in outcomes]


async def test_listening_stores_a_message_and_calls_no_model(world):
    async with world.open() as runtime:
        group = runtime.route(Inbound("telegram", "-5", "group"))
        heard = await group.send("/new lunch at one", sender="u1", respond=False, authorised=True)
        assert (await heard.reply()).silent
        assert not world.model.requests
        await say(group, "when is lunch?", sender="u2")
    assert world.sent() == ["u1: /new lunch at one", "u2: when is lunch?"]


async def test_collect_answers_a_burst_in_one_turn(world):
    async with world.open(mode("collect")) as runtime:
        outcomes = await send_all(runtime.session())
    assert ends(outcomes) == [("reply", None), ("silence", "one"), ("silence", "one")]
    assert [world.sent(), len(world.model.requests)] == [TEXTS, 1]


async def test_two_senders_never_share_a_turn(world):
    async with world.open(mode("collect")) as runtime:
        outcomes = await send_all(runtime.session(), senders="aab")
    assert ends(outcomes) == [("reply", None), ("silence", "one"), ("reply", None)]


async def test_steer_joins_the_turn_before_its_next_call(world):
    world.model.script.append(call("slow"))
    async with world.open(mode("steer"), tools=[slow]) as runtime:
        outcomes = await send_all(runtime.session())
    assert ends(outcomes) == [("reply", None), ("silence", "one"), ("silence", "one")]
    assert world.sent() == ["one", "", "result", "two", "three"]


async def test_a_steer_that_comes_after_the_last_call_gets_its_own_turn(world):
    world.model.seconds = 1
    async with world.open(mode("steer")) as runtime:
        outcomes = await send_all(runtime.session())
    assert ends(outcomes) == [("reply", None), ("reply", None), ("silence", "two")]


async def test_interrupt_aborts_the_turn_and_keeps_its_message(world):
    world.model.seconds = 1
    async with world.open(mode("followup", byChannel={"irc": "interrupt"})) as runtime:
        outcomes = await send_all(runtime.route(Inbound("irc", "nick")))
    assert ends(outcomes) == [("aborted", None), ("aborted", None), ("reply", None)]
    assert world.sent() == ["one", STOPPED, "two", STOPPED, "three"]


async def test_the_queue_command_sets_one_sessions_mode(world):
    async with world.open() as runtime:
        assert await say(runtime.session(), "/queue collect") == "Queue: collect"
        await send_all(runtime.session())
    assert len(world.model.requests) == 1


@pytest.mark.parametrize("name", ["followup", "collect", "steer", "interrupt"])
@pytest.mark.parametrize("kill_at", [0.45, 0.95, 1.5, 2.5])
async def test_a_kill_in_any_mode_loses_and_doubles_nothing(world, name, kill_at):
    world.model.script.append(call("slow"))
    world.model.seconds = 1
    async with world.open_and_kill(mode(name), tools=[slow]) as runtime:
        with trio.move_on_after(kill_at):
            await send_all(runtime.session())
    async with world.open(mode(name), tools=[slow]) as runtime:
        outcomes = [await (await runtime.find_run(text)).outcome() for text in TEXTS]
        stored = await texts(runtime.session())
    assert [text for text in stored if text in TEXTS] == TEXTS
    assert [t for t in stored if t.startswith("re: ")] == [
        o.text for o in outcomes if o.status == "reply"
    ]
    assert outcomes[-1].status == "reply" or outcomes[-1].answered_by
