import pytest
import trio

from tests.gateway.peers import CLIENT, connected, serving, text_of
from tests.protocol.test_attachments import PNG
from tests.world import MAIN, hang
from turnkeeper import Image, ModelError
from turnkeeper.protocol.frames import ADMIN, WRITE

ROUTE = {"channel": "telegram", "peer": "42"}


@pytest.mark.parametrize("message", ["hi", "/status", "/new", "/new hi", "/think bogus"])
async def test_the_acknowledgement_comes_before_the_runs_events(world, message):
    async with connected(world) as peer:
        await peer.call("sessions.subscribe")
        await peer.turn(message)
    first = next(frame for frame in peer.seen if frame.get("payload", {}).get("runId") == "r")
    assert (first["type"], first["payload"]["status"]) == ("res", "started")


@pytest.mark.parametrize(
    ("line", "status", "state"),
    [("Hello.", "ok", "final"), (ModelError("auth", "No."), "error", "error")],
)
async def test_a_finished_key_gets_its_last_event_again_even_after_a_restart(
    world, line, status, state
):
    world.model.script.append(line)
    async with connected(world) as peer:
        first = await peer.turn("hi")
    async with serving(world) as site:
        peer, other = await site.connect(), await site.connect()
        assert (await peer.send("hi"))["status"] == status
        (again,) = await peer.events("chat")
        assert await other.events("chat") == []
    assert (again["state"], again["message"]) == (state, first["message"])
    assert len(world.model.requests) == 1


async def test_a_key_is_in_flight_then_aborted_and_never_for_another_message(world):
    world.model.script.append(hang)
    async with connected(world) as peer:
        await peer.send("hi")
        assert (await peer.send("hi"))["status"] == "in_flight"
        assert await peer.events("chat") == []
        await peer.call("chat.abort", sessionKey="main", runId="r")
        again = await peer.send("hi")
        assert (again["status"], again["summary"]) == ("timeout", "aborted")
        params = {"sessionKey": "main", "message": "other", "idempotencyKey": "r"}
        assert "different message" in await peer.refusal("chat.send", **params)


async def test_stop_answers_as_an_abort_and_is_no_run(world):
    world.model.script.append(hang)
    async with connected(world) as peer:
        await peer.send("hi")
        assert await peer.send("/stop", "s") == {"ok": True, "aborted": True, "runIds": ["r"]}
        assert [event["runId"] for event in await peer.events("chat")] == ["r"]


async def test_a_run_id_is_aborted_only_in_its_own_session(world):
    world.model.script.append(hang)
    async with connected(world) as peer:
        await peer.send("hi")
        assert not (await peer.call("chat.abort", sessionKey="other", runId="r"))["aborted"]
        assert (await peer.call("sessions.abort", runId="r"))["abortedRunId"] == "r"
        assert (await peer.call("sessions.abort", key="main"))["status"] == "no-active-run"


async def test_a_full_queue_is_unavailable_and_retryable(world):
    world.model.script.append(hang)
    async with connected(world, {"messages": {"queue": {"cap": 1}}}) as peer:
        await peer.send("hi", "1")
        await peer.send("hi", "2")
        response = await peer.ask("chat.send", sessionKey="main", message="x", idempotencyKey="3")
    assert (response["error"]["code"], response["error"]["retryable"]) == ("UNAVAILABLE", True)


@pytest.mark.parametrize(
    ("params", "fragment"),
    [
        ({"sessionKey": "../../x"}, "a key is not a path"),
        ({"sessionKey": "agent:ghost:main"}, "no agent 'ghost'"),
        ({"sessionKey": None}, "required property 'sessionKey'"),
        ({"message": " "}, "message or attachment required"),
        ({"thinking": "hard"}, "thinking level"),
        ({"originatingChannel": "slack"}, "originatingTo"),
        ({"attachments": [{"content": "AAAA"}]}, "not a PNG"),
    ],
)
async def test_a_bad_message_is_refused_and_leaves_nothing(world, params, fragment):
    async with connected(world) as peer:
        usual = {"sessionKey": "main", "message": "hi", "idempotencyKey": "r"}
        assert fragment in await peer.refusal("chat.send", **usual | params)
        assert (await peer.call("sessions.list"))["sessions"] == []
        assert (await peer.turn("hi"))["state"] == "final"


async def test_an_adapter_sends_by_route_with_a_sender_and_metadata(world):
    async with serving(world) as site:
        peer = await site.connect()
        key = (await peer.call("sessions.route", **ROUTE))["key"]
        who = {"sender": {"id": "42", "name": "A"}, "metadata": {"ticket": 7}}
        assert (await peer.send("/status", key=None, route=ROUTE, **who))["sessionKey"] == key
        assert text_of((await peer.ended())["message"]) == "re: /status"
        stored = (await peer.call("chat.history", sessionKey=key))["messages"][0]
        assert stored.items() >= who.items()
        assert (await anext(site.runtime.deliveries("telegram"))).route.peer == "42"
        obeyed = await peer.turn("/status", "2", None, route=ROUTE, authorised=True)
        assert obeyed["message"]["model"] == "gateway-injected"


async def test_a_message_that_wants_no_response_is_context_for_the_next(world):
    async with connected(world) as peer:
        assert "message" not in await peer.turn("overheard", "1", respond=False)
        await peer.turn("asked", "2")
    assert len(world.model.requests) == 1
    assert "overheard" in "".join(world.sent())


async def test_an_image_reaches_the_model_and_only_its_size_the_history(world):
    async with connected(world) as peer:
        await peer.turn("", attachments=[{"type": "image", "content": PNG}])
        listed = (await peer.call("chat.history", sessionKey="main"))["messages"][0]
        whole = await peer.call(
            "chat.message.get", sessionKey="main", messageId=listed["__openclaw"]["id"]
        )
    assert Image(PNG, "image/png") in world.model.requests[0].messages[0].blocks
    assert (listed["content"][0]["omitted"], "data" in listed["content"][0]) == (True, False)
    assert whole["message"]["content"][0]["data"] == PNG


async def test_a_writer_cannot_do_by_command_what_it_cannot_by_method(world):
    async with serving(world) as site:
        peer = await site.connect(scopes=[WRITE])
        for message in ("/new", "/RESET now", "/model test/scripted"):
            params = {"sessionKey": "main", "message": message, "idempotencyKey": "r"}
            assert await peer.refusal("chat.send", **params) == f"missing scope: {ADMIN}"
            assert await peer.refusal("agent", **params) == f"missing scope: {ADMIN}"
        assert text_of((await peer.turn("/model", "1"))["message"]).startswith("Model:")
        as_text = await peer.turn("/new", "2", suppressCommandInterpretation=True)
        assert text_of(as_text["message"]) == "re: /new"


async def test_steering_ends_the_earlier_runs_but_a_repeat_or_a_refusal_ends_none(world):
    world.model.otherwise = hang
    async with connected(world) as peer:
        assert "session not found" in await peer.refusal("sessions.send", key="main", message="x")
        await peer.send("one", "1")
        await peer.call("sessions.send", key="main", message="two", idempotencyKey="2")
        await trio.sleep(1)
        await peer.refusal("sessions.steer", key="main", message=" ")
        assert await peer.events("chat") == []
        steer = {"key": "main", "message": "three", "idempotencyKey": "3"}
        assert (await peer.call("sessions.steer", **steer))["interruptedActiveRun"]
        assert (await peer.call("sessions.steer", **steer))["status"] == "in_flight"
        assert {event["runId"] for event in await peer.events("chat")} == {"1", "2"}
    assert len(world.model.requests) == 2


async def test_agent_responds_twice_and_a_repeat_replays_the_second(world):
    params = {"message": "hi", "idempotencyKey": "r"}
    async with connected(world) as peer:
        accepted = await peer.ask("agent", **params)
        final = await peer.until(lambda frame: frame.get("payload", {}).get("result"))
        assert await peer.call("agent", **params) == final["payload"]
    assert (accepted["payload"]["status"], accepted["id"]) == ("accepted", final["id"])
    assert accepted["payload"]["sessionKey"].startswith("agent:main:explicit:")
    assert final["payload"]["result"]["payloads"][0]["text"] == "re: hi"
    assert len(world.model.requests) == 1


async def test_agent_finds_its_session_and_takes_options_for_one_run(world):
    async with connected(world) as peer:
        first = await peer.call("agent", agentId="main", message="a", idempotencyKey="1", label="L")
        row = (await peer.call("sessions.describe", key="main"))["session"]
        options = {"sessionId": row["sessionId"], "extraSystemPrompt": "Be brief."}
        second = await peer.call("agent", message="b", idempotencyKey="2", **options)
        await peer.ended("2")
        unknown = await peer.refusal("agent", message="c", idempotencyKey="3", model="nope/x")
    assert (first["sessionKey"], second["sessionKey"], row["label"]) == (MAIN, MAIN, "L")
    assert ["Be brief." in request.system for request in world.model.requests] == [False, True]
    assert "unknown provider" in unknown


async def test_a_failed_agent_run_is_a_refusal_with_a_payload(world):
    world.model.script.append(ModelError("auth", "No."))
    async with connected(world) as peer:
        await peer.call("agent", sessionKey="main", message="hi", idempotencyKey="r")
        failed = await peer.until(lambda frame: frame.get("ok") is False)
    assert (failed["error"]["code"], failed["payload"]["status"]) == ("UNAVAILABLE", "error")


async def test_waiting_for_a_run_that_is_unknown_then_running_then_over(world):
    world.model.seconds = 5
    async with connected(world) as peer:
        assert (await peer.call("agent.wait", runId="r", timeoutMs=50))["timeoutPhase"] == "queue"
        early = await peer.post("agent.wait", runId="r")
        await peer.send("hi")
        assert (await peer.call("agent.wait", runId="r", timeoutMs=50))["status"] == "timeout"
        assert (await peer.response(early))["payload"]["status"] == "ok"
        assert (await peer.call("agent.wait", runId="r", timeoutMs=0))["status"] == "ok"


@pytest.mark.parametrize(("client_id", "first"), [("openclaw-tui", "chat"), ("cli", "agent")])
async def test_openclaws_terminal_gets_a_chat_event_before_the_start(world, client_id, first):
    async with serving(world) as site:
        peer = await site.connect(client={**CLIENT, "id": client_id})
        await peer.call("chat.send", sessionKey="main", message="hi", idempotencyKey="r")
        await peer.until(lambda frame: frame.get("event") == "agent")
    assert [f["event"] for f in peer.seen if f.get("event") in ("chat", "agent")][:1] == [first]
