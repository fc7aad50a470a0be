"""One person cannot take the gateway from the rest."""

import json

import pytest
import trio

import turnkeeper
from tests.gateway.peers import serving
from tests.http.web import Web, chat_post, completion
from tests.world import defaults, hang, say, texts
from turnkeeper import Inbound, QuotaError
from turnkeeper.testing import ScriptedModel


def limits(whose="endUsers", **quotas):
    return {"quotas": {whose: quotas}}


async def secret_of(site, user):
    admin = await site.connect()
    made = await admin.call("tokens.create", sessions=f"web:{user}:*", sender={"id": user})
    return made["secret"]


async def guest(site, user):
    return await site.connect(auth={"token": await secret_of(site, user)})


def sending(key, run_id, message="Hi"):
    return {"sessionKey": key, "message": message, "idempotencyKey": run_id}


async def refused(peer, method="chat.send", **params):
    """The quota that refuses the request, and for how long."""
    error = (await peer.ask(method, **params))["error"]
    assert error["message"].startswith("You ")  # Not the apology.
    assert (error["code"], error["retryable"]) == ("UNAVAILABLE", True)
    return error["details"]["quota"], error["retryAfterMs"]


async def test_by_default_one_token_cannot_take_every_slot(world):
    world.model = ScriptedModel(*[hang] * 8)
    async with serving(world, defaults(maxConcurrent=10)) as site:
        eve, ada = await guest(site, "eve"), await guest(site, "ada")
        ids = [await eve.post("chat.send", **sending(f"web:eve:{n}", "k")) for n in range(30)]
        answers = [await eve.response(each) for each in ids]
        assert sum(answer["ok"] for answer in answers) == 8
        assert await refused(eve, **sending("web:eve:x", "k")) == ("turnsAtOnce", 1000)
        await trio.sleep(1)
        assert (await ada.turn("Hi", key="web:ada:1"))["state"] == "final"
        busy = next(each["payload"]["sessionKey"] for each in answers if each["ok"])
        await eve.send("Queued behind", "more", busy)
        await eve.call("chat.abort", sessionKey=busy)
        assert (await eve.turn("Hi", "free", "web:eve:x"))["state"] == "final"


async def test_the_rate_counts_every_way_to_start_a_turn_but_no_repeat(world, caplog):
    async with serving(world, limits(messagesPerMinute=2)) as site:
        eve, again, key = await guest(site, "eve"), await guest(site, "eve"), "web:eve:1"
        await eve.turn("Hi", "1", key)
        await eve.turn("Hi", "2", key)
        quota, wait_ms = await refused(again, **sending(key, "3"))
        assert (quota, 25_000 < wait_ms <= 30_000) == ("messagesPerMinute", True)
        assert (await refused(eve, "chat.regenerate", sessionKey=key, idempotencyKey="4"))[
            0
        ] == quota
        assert (await eve.send("Hi", "2", key))["status"] == "ok"
        assert len(await texts(site.runtime.session(key))) == 4
        await trio.sleep(wait_ms / 1000)
        assert (await eve.turn("Hi", "3", key))["state"] == "final"
    assert caplog.text.count("Sender 'eve' has reached the quota messagesPerMinute") == 1


async def test_the_days_tokens_outlast_a_restart_and_come_back_at_midnight(world):
    async with serving(world, limits(tokensPerDay=5)) as site:
        await (await guest(site, "eve")).turn("Hello there", "1", "web:eve:1")
    async with serving(world, limits(tokensPerDay=5)) as site:
        eve = await guest(site, "eve")
        quota, wait_ms = await refused(eve, **sending("web:eve:2", "2"))
        assert quota == "tokensPerDay"
        assert (await (await guest(site, "ada")).turn("Hi", key="web:ada:1"))["state"] == "final"
        world.clock.jump(wait_ms / 1000)
        assert (await eve.turn("Hi", "2", "web:eve:2"))["state"] == "final"


async def test_sessions_are_counted_however_they_are_made(world):
    async with serving(world, limits(sessions=2)) as site:
        eve = await guest(site, "eve")
        await eve.turn("Hi", "1", "web:eve:1")
        await eve.call("sessions.patch", key="web:eve:2", title="Two")
        assert (await refused(eve, **sending("web:eve:3", "3")))[0] == "sessions"
        assert (await refused(eve, "sessions.patch", key="web:eve:3", title="x"))[0] == "sessions"
        await eve.turn("Hi", "again", "web:eve:1")
        await eve.call("sessions.delete", key="web:eve:2")
        await eve.turn("Hi", "3", "web:eve:3")


async def test_a_huge_message_is_refused_as_text_as_a_file_and_as_an_edit(world):
    async with serving(world, limits(messageTokens=100)) as site:
        eve, key = await guest(site, "eve"), "web:eve:1"
        await eve.turn("Hi", "1", key)
        first = (await site.runtime.session(key).history()).entries[0].id
        file = {"attachments": [{"content": "d29yZHMg" * 200}]}
        for method, params in (
            ("chat.send", sending(key, "2", "words " * 200)),
            ("chat.send", sending(key, "2", "字" * 300)),
            ("chat.send", sending(key, "2") | file),
            ("chat.edit", sending(key, "2", "words " * 200) | {"messageId": first}),
        ):
            assert "at most 100 tokens" in await eve.refusal(method, **params)
        assert len(world.model.requests) == 1
        assert await say(site.runtime.session(key), "words " * 200)  # The operator has no quota.


async def test_files_have_a_daily_allowance_and_words_go_on(world):
    photo = turnkeeper.Image("/9j/" * 200_000, "image/jpeg")
    async with world.open(limits("senders", fileMegabytesPerDay=1)) as runtime:
        chat = runtime.route(Inbound("whatsapp", "447"))
        await say(chat, "Look", images=[photo])
        with pytest.raises(QuotaError, match="too many files"):
            await chat.send("And this", images=[photo])
        await say(chat, "Never mind")


async def test_connections_and_requests_are_counted_for_all_of_a_users_tokens(world):
    world.model = ScriptedModel(hang)
    async with serving(world, limits(connections=2, requestsInFlight=3)) as site:
        secret, first, second = (
            await secret_of(site, "eve"),
            *[await guest(site, "eve") for _ in "12"],
        )
        third = await site.stranger()
        error = (await third.log_in(auth={"token": secret}))["error"]
        assert (error["details"]["quota"], await third.close_code()) == ("connections", 1013)
        await first.send("Hi", "r", "web:eve:1")
        for _ in range(3):
            await first.post("agent.wait", runId="r", sessionKey="web:eve:1", timeoutMs=5000)
        await trio.sleep(1)
        assert (await refused(second, "sessions.list"))[0] == "requestsInFlight"
        await first.stream.aclose()
        await trio.sleep(10)
        await (await guest(site, "eve")).call("sessions.list")


async def test_a_flood_of_requests_is_read_slowly_and_delays_nobody_else(world):
    async with serving(world) as site:
        eve, ada, began = await guest(site, "eve"), await guest(site, "ada"), trio.current_time()
        ids = [await eve.post("health") for _ in range(500)]
        await ada.call("sessions.list")
        assert trio.current_time() - began < 1
        await eve.response(ids[-1])
        assert trio.current_time() - began > 3.9


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/chat", lambda n: chat_post("hi", f"m{n}", "chat")),
        ("/v1/chat/completions", lambda n: completion(f"hi {n}")),
        ("/rpc/chat.send", lambda n: sending("web:eve:1", str(n))),
    ],
)
async def test_http_is_refused_with_429(world, path, body):
    async with serving(world, limits(messagesPerMinute=1)) as site:
        web = Web(site, await secret_of(site, "eve"))
        assert (await web.post(path, body(1))).status == 200
        response = await web.post(path, body(2))
        assert (response.status, int(response.headers["retry-after"]) > 50) == (429, True)
        assert "too quickly" in json.dumps(response.text)


async def test_a_routed_sender_has_quotas_of_their_own_and_can_always_stop(world):
    config = limits("senders", messagesPerMinute=1, messageTokens=100)
    async with world.open(config) as runtime:
        group = runtime.route(Inbound("slack", "general", "channel"))
        await say(group, "Hi", sender="eve")
        with pytest.raises(QuotaError, match="too quickly") as raised:
            await group.send("Hi", sender="eve")
        assert 50 < raised.value.retry_after_seconds <= 60
        await group.send("Overheard", sender="eve", respond=False)
        await group.send("/stop", sender="eve", authorised=True)
        await say(group, "Hi", sender="ada")
        await say(runtime.route(Inbound("telegram", "eve")), "Hi", sender="eve")
        with pytest.raises(turnkeeper.InvalidRequestError, match="too long"):
            await group.send("words " * 200, sender="bob", respond=False)


async def test_quotas_can_be_turned_off(world):
    async with serving(world, {"quotas": {"enabled": False, "endUsers": {"sessions": 1}}}) as site:
        eve = await guest(site, "eve")
        for name in "12":
            assert (await eve.turn("Hi", name, f"web:eve:{name}"))["state"] == "final"
