import pytest
import trio

from tests.gateway.peers import CLIENT, TOKEN, serving
from turnkeeper.methods.table import METHODS
from turnkeeper.protocol.discovery import Credential
from turnkeeper.protocol.frames import ADMIN, READ, WRITE

WRONG = {"token": "wrong"}


async def refused_as(site, address="127.0.0.1", headers=None, **params):
    response = await (await site.stranger(address, headers)).log_in(**params)
    return None if response["ok"] else response["error"]["details"]["code"]


async def test_a_challenge_comes_first_and_hello_lists_every_method(world):
    async with serving(world) as site:
        peer = await site.stranger()
        hello = (await peer.log_in())["payload"]
    assert peer.seen[0]["event"] == "connect.challenge"
    assert (hello["type"], hello["protocol"]) == ("hello-ok", 4)
    assert hello["features"]["methods"] == list(METHODS)
    assert hello["snapshot"]["stateDir"] == str(world.state)


@pytest.mark.parametrize(
    ("params", "fragment", "close"),
    [
        ({"auth": WRONG}, "gateway token mismatch", 1008),
        ({"auth": {}}, "gateway token missing", 1008),
        ({"auth": {"password": TOKEN}}, "gateway token missing", 1008),
        ({"auth": {"deviceToken": TOKEN}, "device": {"id": "d"}}, "gateway token missing", 1008),
        ({"auth": {"token": "\ud800é"}}, "gateway token mismatch", 1008),
        ({"minProtocol": 3, "maxProtocol": 3}, "protocol mismatch", 1002),
        ({"minProtocol": 5, "maxProtocol": 5}, "protocol mismatch", 1002),
        ({"role": "boss"}, "invalid role", 1008),
        ({"é" * 99: 1}, "invalid connect params: at root: unexpected property 'éé", 1008),
    ],
)
async def test_a_bad_connect_is_told_why_and_closed(world, caplog, params, fragment, close):
    async with serving(world) as site:
        peer = await site.stranger()
        assert fragment in (await peer.log_in(**params))["error"]["message"]
        assert await peer.close_code() == close
    assert TOKEN not in caplog.text


async def test_a_probe_may_speak_the_protocol_before(world):
    async with serving(world) as site:
        peer = await site.connect(minProtocol=3, maxProtocol=3, client=CLIENT | {"mode": "probe"})
        assert (await peer.call("health"))["ok"]


async def test_a_password_is_taken_only_as_a_password(world):
    async with serving(world, credential=Credential("password", "pä")) as site:
        assert await refused_as(site, auth={"password": "pä"}) is None
        assert await refused_as(site, auth={"token": "pä"}) == "AUTH_PASSWORD_MISSING"
        assert await refused_as(site, auth={"password": "pa"}) == "AUTH_PASSWORD_MISMATCH"


@pytest.mark.parametrize(
    ("first", "close"),
    [
        ({"type": "req", "id": "x", "method": "health"}, 1008),
        ({"type": "req", "id": "x"}, 1008),
        ("{nope", 1000),
        ({"type": "req", "id": "x", "method": "connect", "params": {"locale": "x" * 70_000}}, 1009),
    ],
    ids=["another method", "malformed", "not JSON", "too large"],
)
async def test_any_other_first_frame_closes_the_connection(world, first, close):
    async with serving(world) as site:
        peer = await site.stranger()
        await peer.say(first)
        assert await peer.close_code() == close
    assert not any(frame.get("ok") for frame in peer.seen)


async def test_a_large_request_may_follow_connect_without_waiting(world):
    async with serving(world) as site:
        peer = await site.stranger()
        params = {"client": CLIENT, "scopes": [ADMIN], "auth": {"token": TOKEN}}
        await peer.post("connect", minProtocol=4, maxProtocol=4, **params)
        assert (await peer.turn("word " * 40_000))["state"] == "final"


async def test_a_silent_stranger_is_closed_after_fifteen_seconds(world):
    async with serving(world) as site:
        admitted, silent, began = await site.connect(), await site.stranger(), trio.current_time()
        assert await silent.close_code() == 1000
        assert trio.current_time() - began == pytest.approx(15)
        await trio.sleep(5)
        assert (await admitted.call("health"))["ok"]


@pytest.mark.parametrize("scopes", [[], [READ], [WRITE], ["operator.pairing"]])
async def test_every_method_asks_for_its_scope_before_anything_else(world, scopes):
    covered = {READ: [READ], WRITE: [READ, WRITE]}.get(scopes[0] if scopes else None, [])
    async with serving(world) as site:
        peer = await site.connect(scopes=scopes)
        for name, method in METHODS.items():
            message = await peer.refusal(name, zz=1) if name != "system-event" else None
            if message:
                assert (message == f"missing scope: {method.scope}") == (
                    method.scope not in covered
                )
        assert await peer.refusal("system-event", text="x") == f"missing scope: {ADMIN}"
        assert await peer.refusal("nope") == f"missing scope: {ADMIN}"


async def test_a_client_with_no_scope_learns_of_no_session(world):
    async with serving(world) as site:
        admin = await site.connect()
        await admin.turn("hi", key="secret-plans")
        for params in ({"scopes": []}, {"role": "node"}):
            peer = await site.connect(**params)
            await admin.turn("hi", str(params), key="secret-plans")
            assert await peer.events("chat") == []
            assert "secret-plans" not in str(peer.seen)
            assert str(world.state) not in str(peer.seen)


async def test_a_foreign_page_is_refused_even_with_the_token(world):
    config = {"gateway": {"controlUi": {"allowedOrigins": ["https://app.example"]}}}
    async with serving(world, config) as site:
        foreign = await refused_as(site, headers={"Origin": "https://other.example"})
        assert foreign == "CONTROL_UI_ORIGIN_NOT_ALLOWED"
        assert await refused_as(site, headers={"Origin": "https://app.example"}) is None


async def test_wrong_secrets_lock_out_their_address_for_a_while(world):
    async with serving(world) as site:
        for _ in range(10):
            assert await refused_as(site, "192.0.2.1", auth=WRONG) == "AUTH_TOKEN_MISMATCH"
        assert await refused_as(site, "192.0.2.1") == "AUTH_RATE_LIMITED"
        assert await refused_as(site, "192.0.2.2") is None
        await trio.sleep(301)
        assert await refused_as(site, "192.0.2.1") is None


async def test_old_failures_and_missing_secrets_do_not_count(world):
    async with serving(world, {"gateway": {"auth": {"rateLimit": {"maxAttempts": 2}}}}) as site:
        for _ in range(3):
            await refused_as(site, "192.0.2.1", auth=WRONG)
            await refused_as(site, "192.0.2.1", auth={})
            assert await refused_as(site, "192.0.2.1") is None
            await trio.sleep(61)


async def test_a_local_page_locks_out_only_itself(world):
    page = {"Origin": "http://localhost:3000"}
    async with serving(world, {"gateway": {"auth": {"rateLimit": {"maxAttempts": 1}}}}) as site:
        await refused_as(site, auth=WRONG)
        await refused_as(site, headers=page, auth=WRONG)
        assert await refused_as(site, headers=page) == "AUTH_RATE_LIMITED"
        assert await refused_as(site) is None
