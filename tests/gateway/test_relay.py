from itertools import pairwise

import trio

import turnkeeper
from tests.gateway.peers import connected, serving, text_of
from tests.world import MAIN, defaults, hang
from turnkeeper import Completion, ModelError, Text
from turnkeeper.protocol.frames import SESSION_SCOPED_EVENTS, TOOL_EVENTS
from turnkeeper.transcript.messages import ToolCall

LONG = " ".join(f"word{number}" for number in range(100))


@turnkeeper.tool
async def look() -> str:
    """Look."""
    return "seen"


def looking(text):
    return Completion((Text(text), ToolCall("c1", "look", {})), "toolUse")


def streaming(model, *steps):
    """Each step is a piece of text, seconds to wait, or an error to raise."""
    complete = model.complete

    async def once(request, on_text):
        model.complete = complete
        for step in steps:
            if isinstance(step, Exception):
                raise step
            on_text(step) if isinstance(step, str) else await trio.sleep(step)
        return Completion((Text("".join(step for step in steps if isinstance(step, str))),))

    model.complete = once


def rebuilt(deltas):
    text = ""
    for delta in deltas:
        text = ("" if delta.get("replace") else text) + delta["deltaText"]
        assert text == text_of(delta["message"])
    return text


async def test_deltas_are_throttled_and_complete_before_the_one_final(world):
    world.model.script.append(LONG)
    world.model.seconds = 2
    async with connected(world) as peer:
        await peer.turn("hi")
        *deltas, final = await peer.events("chat")
        agent = await peer.events("agent")
    times = [delta["message"]["timestamp"] for delta in deltas[:-1]]
    assert len(times) > 10
    assert all(later - earlier >= 149 for earlier, later in pairwise(times))
    assert rebuilt(deltas) == text_of(final["message"]) == LONG
    assert "".join(event["data"].get("delta", "") for event in agent) == LONG
    assert [agent[0]["data"]["phase"], agent[-1]["data"]["phase"]] == ["start", "end"]
    assert [event["seq"] for event in agent] == list(range(1, len(agent) + 1))


async def test_text_that_the_throttle_held_comes_while_the_model_pauses(world):
    streaming(world.model, "One", 0.01, " two", 10, " three")
    async with connected(world) as peer:
        await peer.send("hi")
        assert rebuilt(await peer.events("chat")) == "One two"
        page = await peer.call("chat.history", sessionKey="main")
        assert page["inFlightRun"] == {"runId": "r", "text": "One two"}


async def test_text_carries_on_after_a_tool_call(world):
    world.model.script += [looking("Let me look at it."), "Let me look at it. Done."]
    async with connected(world, tools=[look]) as peer:
        await peer.turn("hi")
        *deltas, final = await peer.events("chat")
        appended = "".join(event["data"].get("delta", "") for event in await peer.events("agent"))
    assert (
        rebuilt(deltas)
        == text_of(final["message"])
        == "Let me look at it.\n\nLet me look at it. Done."
    )
    assert appended == "Let me look at it.\n\nLet me look at it. Done."


async def test_a_retry_replaces_the_text_of_the_attempt_that_failed(world):
    streaming(world.model, "A first try", 1, ModelError("overloaded", "Busy."))
    world.model.script.append("A second")
    async with connected(world) as peer:
        await peer.turn("hi")
        *deltas, final = await peer.events("chat")
    assert deltas[0]["deltaText"] == "A first try"
    assert rebuilt(deltas) == text_of(final["message"]) == "A second"


async def test_tool_events_go_to_those_who_asked_for_them(world):
    world.model.script.append(looking(""))
    async with serving(world, tools=[look]) as site:
        asker, plain, lister = [await site.connect(caps=caps) for caps in ([TOOL_EVENTS], [], [])]
        await lister.call("sessions.subscribe")
        await plain.turn("hi")
        start, result = [e["data"] for e in await asker.events("agent") if e["stream"] == "tool"]
        assert (start["name"], text_of(result["result"])) == ("look", "seen")
        assert {e["stream"] for e in await plain.events("agent")} == {
            "lifecycle",
            "item",
            "assistant",
        }
        assert [event["data"] for event in await lister.events("session.tool")] == [start, result]


async def test_silence_is_a_final_with_no_message_and_no_delta(world):
    world.model.script.append("NO_REPLY")
    async with connected(world) as peer:
        await peer.turn("hi")
        (final,) = await peer.events("chat")
    assert (final["state"], "message" in final) == ("final", False)


async def test_a_failure_is_one_error_event(world):
    world.model.script.append(ModelError("auth", "The key is wrong."))
    async with connected(world) as peer:
        await peer.turn("hi")
        (error,) = await peer.events("chat")
        assert (await peer.events("agent"))[-1]["data"]["phase"] == "error"
    assert (error["state"], error["errorKind"]) == ("error", "auth")
    assert "The key is wrong." in error["errorMessage"]


async def test_an_abort_ends_each_run_once_with_the_text_so_far(world):
    streaming(world.model, "So far", 100)
    async with connected(world) as peer:
        await peer.send("hi", "running")
        await peer.send("hi", "waiting")
        await trio.sleep(1)
        assert (await peer.call("chat.abort", sessionKey="main"))["runIds"] == [
            "running",
            "waiting",
        ]
        _, running, waiting = await peer.events("chat")
    assert (running["state"], text_of(running["message"])) == ("aborted", "So far")
    assert (waiting["state"], "message" in waiting) == ("aborted", False)


async def test_a_client_is_told_of_an_idle_reset_apart_from_its_reply(world):
    async with connected(world, {"session": {"reset": {"mode": "idle", "idleMinutes": 1}}}) as peer:
        await peer.turn("hi", "first")
        await trio.sleep(120)
        reply = await peer.turn("again")
        (notice,) = [event for event in await peer.events("chat") if event.get("notice")]
    assert "idle" in text_of(notice["message"])
    assert notice["runId"].startswith("notice-")
    assert text_of(reply["message"]) == "re: again"


async def test_a_heartbeats_events_are_marked(world):
    async with connected(world, defaults(heartbeat={"every": "1m"})) as peer:
        assert await peer.call("last-heartbeat") is None
        await trio.sleep(61)
        beats = [*await peer.events("chat"), *await peer.events("agent")]
        assert {event["isHeartbeat"] for event in beats} == {True}
        assert (await peer.call("last-heartbeat"))["status"] == "sent"
        assert (await peer.turn("hi"))["isHeartbeat"] is False


async def test_a_scoped_client_hears_only_of_sessions_it_sent_to_or_subscribed_to(world):
    async with serving(world) as site:
        scoped, other = await site.connect(caps=[SESSION_SCOPED_EVENTS]), await site.connect()
        await scoped.turn("hi", "own", "sent")
        for key in ("followed", "left"):
            await scoped.call("sessions.messages.subscribe", key=key)
        await scoped.call("sessions.messages.unsubscribe", key="left")
        for key in ("sent", "followed", "left", "unknown"):
            await other.turn("hi", key, key)
        finals = [e["runId"] for e in await scoped.events("chat") if e["state"] == "final"]
    assert finals == ["own", "sent", "followed"]


async def test_runs_of_an_embedding_program_reach_clients(world):
    world.model.script.append(hang)
    async with serving(world) as site:
        run = await site.runtime.session().send("hi")
        await trio.sleep(1)
        peer = await site.connect()
        await run.abort()
        assert (await peer.ended(run.id))["sessionKey"] == MAIN


async def test_subscribers_get_rows_and_messages_as_they_change(world):
    async with serving(world) as site:
        lister, follower, sender = [await site.connect() for _ in range(3)]
        await lister.call("sessions.subscribe")
        await follower.call("sessions.messages.subscribe", key="a")
        await sender.turn("hi", "1", "a")
        await sender.call("sessions.patch", key="b", label="B")
        await sender.call("sessions.patch", key="b", label=None)
        await sender.call("sessions.delete", key="b")
        changes = await lister.events("sessions.changed")
        messages = await follower.events("session.message")
        assert {e["sessionKey"] for e in await follower.events("sessions.changed")} == {
            "agent:main:a"
        }
        assert await sender.events("sessions.changed") == []
        await lister.call("sessions.unsubscribe")
        await sender.call("sessions.reset", key="a")
        assert await lister.events("sessions.changed") == changes
    steps = [change.get("reason") or change["phase"] for change in changes]
    assert steps == ["create", "start", "end", "patch", "patch", "delete"]
    assert [change["hasActiveRun"] for change in changes[1:3]] == [True, False]
    assert [change["label"] for change in changes[3:5]] == ["B", None]
    assert [text_of(each["message"]) for each in messages] == ["hi", "re: hi"]
