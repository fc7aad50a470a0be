"""What an end user's token can and cannot do."""

import json

import msgspec
import pytest
import trio

import turnkeeper
from tests.gateway.peers import serving
from tests.http.web import Web, chat_post, completion
from tests.world import say
from turnkeeper import Completion
from turnkeeper.access.token_policy import END_USER_PARAMS
from turnkeeper.http.routes import ENDPOINTS
from turnkeeper.methods.table import METHODS
from turnkeeper.transcript.messages import Text, Thinking, ToolCall

OWN, OTHER = "agent:main:web:u1:chat", "agent:main:web:u2:chat"


async def guest_of(site, sessions="web:u1:*", **options):
    admin = await site.connect()
    made = await admin.call("tokens.create", sessions=sessions, sender={"id": "u1"}, **options)
    return admin, made, await site.connect(auth={"token": made["secret"]})


def aimed_at_the_other(method, facts):
    """The method's required params, and then each param that could name a session, in turn."""
    names = {field.encode_name: field for field in msgspec.structs.fields(method.decoder.type)}
    values = {
        "key": OTHER,
        "sessionKey": OTHER,
        "parentSessionKey": OTHER,
        "keys": [OTHER],
        **facts,
    }
    required = {name: values.get(name, "x") for name, field in names.items() if field.required}
    yield required
    for name in names.keys() & values.keys():
        yield {**required, name: values[name]}
        yield {
            **required,
            **dict.fromkeys(names.keys() & {"key", "sessionKey"}, OWN),
            name: values[name],
        }


def http_requests(facts):
    """Every route, with the other's session in each place that could name one."""
    names = ["chat", "web:u2:chat", OTHER, "openclaw", "..%2Fu2%2Fchat", "*"]
    for endpoint in ENDPOINTS:
        for route in endpoint.routes:
            path = route.path.replace("...", "")
            if endpoint.setting == "rpc":
                for name, method in METHODS.items():
                    for params in aimed_at_the_other(method, facts):
                        waits = {"timeoutMs": 1} if name == "agent.wait" else {}
                        yield route, path.format(name=name), params | waits, {}
                continue
            for name in names:
                chat = chat_post("hi", facts["runId"], name, messageId=facts["runId"])
                body = {"/api/chat": chat, "/v1/chat/completions": completion("hi", user=name)}
                for header in ("accept", "x-openclaw-session-key", "x-openwebui-chat-id"):
                    given = body.get(route.path, {"title": "mine"})
                    yield route, path.format(name=name), given, {header: name}


async def test_no_method_route_or_event_reaches_another_session(world):
    async with serving(world) as site:
        admin, made, guest = await guest_of(site)
        web, served, responses = Web(site, made["secret"]), set(), []
        await guest.turn("mine", "mine", OWN)
        other = site.runtime.session(OTHER)
        row = await other.patch(label="classified label")
        reply = await (await other.send("classified", idempotency_key="theirs")).reply()
        world.model.seconds = 1000
        running = await other.send("classified too", idempotency_key="busy")
        await trio.sleep(1)
        world.model.seconds = 0
        before = await other.info()
        answered = set()
        for run_id in ("theirs", "busy"):
            facts = {
                "runId": run_id,
                "sessionId": row.session_id,
                "messageId": reply.message_id,
                "after": reply.message_id,
                "around": reply.message_id,
                "label": "classified label",
                "search": "class",
                "query": "class* OR classified",
                "timeoutMs": 1,
                "route": {"channel": "web", "peer": "u2"},
            }
            for name, method in METHODS.items():
                for params in aimed_at_the_other(method, facts):
                    waits = {"timeoutMs": 1} if name == "agent.wait" else {}
                    if (await guest.ask(name, **params | waits))["ok"]:
                        answered.add(name)
            for route, path, body, headers in http_requests(facts) if run_id == "busy" else ():
                responses.append(response := await web.open(route.verb, path, body, headers))
                await (response.more() if "subscribe" in path else response.whole())
                await response.stream.aclose()
                if response.status < 300:
                    served.add(route)
        assert (await other.info(), running.outcome_nowait()) == (before, None)
        await running.abort()
        await admin.turn("classified again", "again", OTHER)
        await admin.call(
            "cron.add",
            name="classified",
            schedule={"kind": "every", "everyMs": 60_000},
            sessionTarget="main",
            wakeMode="now",
            payload={"kind": "systemEvent", "text": "classified"},
        )
        await guest.turn("mine again", "last", OWN)
    assert {"chat.send", "sessions.list", "sessions.search"} <= answered <= END_USER_PARAMS.keys()
    assert served == {route for endpoint in ENDPOINTS for route in endpoint.routes}
    assert not any("classified" in each.text or row.session_id in each.text for each in responses)
    assert "classified" not in json.dumps(guest.seen)
    assert row.session_id not in json.dumps(guest.seen)
    assert OTHER not in json.dumps([frame for frame in guest.seen if "error" not in frame])


@pytest.mark.parametrize(
    "override",
    [
        {"thinking": "high"},
        {"sender": {"id": "boss"}},
        {"metadata": {"admin": True}},
        {"authorised": True},
        {"originatingChannel": "irc"},
    ],
)
async def test_a_guest_overrides_nothing(world, override):
    async with serving(world) as site:
        _, _, guest = await guest_of(site)
        params = {"sessionKey": OWN, "message": "hi", "idempotencyKey": "r", **override}
        assert f"may not set {next(iter(override))}" in await guest.refusal("chat.send", **params)


@pytest.mark.parametrize("admitted", [False, True])
async def test_its_sender_is_fixed_and_its_commands_are_text_unless_admitted(world, admitted):
    async with serving(world, {"commands": {"allowFrom": {"*": ["u1"] * admitted}}}) as site:
        _, _, guest = await guest_of(site)
        for run_id, text in enumerate(["/model test/scripted", "/status"]):
            await guest.turn(text, str(run_id), OWN)
        stored = (await site.runtime.session(OWN).history()).messages[::2]
    assert [message.text for message in stored] == ["/model test/scripted", "/status"][
        : 2 - admitted
    ]
    assert {message.sender.id for message in stored} == {"u1"}


async def test_a_thread_does_not_fork_a_session_that_is_out_of_reach(world):
    async with serving(world) as site:
        await say(site.runtime.session(), "classified")
        _, _, guest = await guest_of(site, "*:u1")
        params = {"sessionKey": "main:thread:u1", "message": "hi", "idempotencyKey": "r"}
        assert "does not reach" in await guest.refusal("chat.send", **params)
        assert "does not reach" in await guest.refusal("sessions.patch", key="main:thread:u1")
        await say(site.runtime.session("main:thread:u1"), "the operator starts it")
        assert (await guest.call("chat.send", **params))["runId"] == "r"


@pytest.mark.parametrize("end", ["revoked", "expired"])
async def test_a_token_that_ends_closes_its_connection_and_opens_no_other(world, end):
    async with serving(world) as site:
        admin, made, guest = await guest_of(site, expiresInMs=60_000)
        assert made["secret"] not in json.dumps(await admin.call("tokens.list"))
        if end == "revoked":
            await admin.call("tokens.revoke", id=made["token"]["id"])
        else:
            world.clock.jump(61)
        assert await guest.close_code() == 1008
        assert not (await (await site.stranger()).log_in(auth={"token": made["secret"]}))["ok"]
    files = (file for file in world.state.rglob("*") if file.is_file())
    assert not any(made["secret"].encode() in file.read_bytes() for file in files)


@turnkeeper.tool
def look(query: str) -> str:
    """Look it up."""
    return "classified result"


async def test_a_guest_is_shown_what_was_said_and_nothing_of_the_workings(world):
    call = ToolCall("c1", "look", {"query": "classified argument"})
    world.model.script += [
        Completion((Thinking("classified thought"), Text("One moment."), call), "toolUse"),
        Completion((ToolCall("c2", "look", call.arguments),), "toolUse"),
        "Found it.",
        turnkeeper.ModelError("auth", "classified complaint"),
    ]
    async with serving(world, tools=[look]) as site:
        admin, made, guest = await guest_of(site)
        follower = await site.connect(auth={"token": made["secret"]}, caps=["tool-events"])
        await follower.call("sessions.messages.subscribe", key=OWN, after="")
        await guest.call("sessions.messages.subscribe", key=OWN)
        await guest.turn("look", "found", OWN)
        await guest.turn("again", "failed", OWN)
        await guest.turn("again", "failed", OWN)
        await admin.call("sessions.patch", key=OWN, category="classified category")
        for message in (await admin.call("chat.history", sessionKey=OWN))["messages"]:
            message_id = message["__openclaw"]["id"]
            await guest.call("chat.message.get", sessionKey=OWN, messageId=message_id)
            await guest.call("sessions.search", key=OWN, around=message_id)
        await guest.call("sessions.search", key=OWN, query="classified")
        await guest.call("sessions.list", includeLastMessage=True)
        await guest.call("sessions.describe", key=OWN)
        waited = await guest.call("agent.wait", sessionKey=OWN, runId="failed")
        said = await guest.history(OWN)
        await follower.call("sessions.get", key=OWN)
    assert said[:4] == ["look", "One moment.", "Found it.", "again"]
    assert waited["error"].startswith("Sorry")
    for hidden in ("classified", "scripted", str(world.state)):
        assert hidden in json.dumps(admin.seen)
        assert hidden not in json.dumps([guest.seen, follower.seen])
    numbers = [frame["seq"] for frame in guest.seen if "seq" in frame]
    assert numbers == list(range(1, len(numbers) + 1))


async def test_a_pattern_that_would_merge_two_users_is_refused(world):
    async with serving(world) as site:
        admin = await site.connect()
        assert "ignore case" in await admin.refusal("tokens.create", sessions="web:aB3:*")
