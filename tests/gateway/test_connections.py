import socket

import pytest
import trio
import trio.testing
from wsproto import events

from tests.gateway.peers import ClosedError, connected, serving
from tests.world import hang, until
from turnkeeper.gateway import requests, wire
from turnkeeper.methods.table import METHODS, Method
from turnkeeper.protocol.frames import MAX_FRAME_BYTES, READ, SESSION_SCOPED_EVENTS
from turnkeeper.protocol.params import Params


async def fetch(site, request):
    stream = site.dial()
    await stream.send_all(request)
    return b"".join([part async for part in stream])


async def stalled(site):
    """Nothing is buffered between it and the gateway, and it reads no more."""
    peer = await site.stranger(pair=trio.testing.lockstep_stream_pair)
    await peer.log_in()
    return peer


@pytest.mark.parametrize(
    ("line", "status", "ending"),
    [
        (b"GET /healthz HTTP/1.1", b"200", b'{"ok":true,"status":"live"}'),
        (b"GET /readyz?x=1 HTTP/1.1", b"200", b'"ready"}'),
        (b"HEAD /healthz HTTP/1.1", b"200", b"\r\n\r\n"),
        (b"POST /healthz HTTP/1.1", b"405", b"}"),
        (b"GET /../gateway.token HTTP/1.1", b"404", b"}"),
        (b"\x16\x03\x01", b"400", b"}"),
        (b"GET /" + b"x" * 30_000, b"431", b"}"),
        (b"GET / HTTP/1.1\r\nUpgrade: websocket", b"400", b""),
    ],
    ids=lambda value: repr(value[:24]),
)
async def test_plain_http_is_answered_on_the_same_port(world, line, status, ending):
    async with serving(world) as site:
        page = await fetch(site, line + b"\r\nHost: h\r\n\r\n")
    assert page.split()[1] == status
    assert page.endswith(ending)


async def test_a_header_that_is_not_text_logs_no_traceback(world, caplog):
    async with serving(world) as site:
        await fetch(site, b"GET / HTTP/1.1\r\nUpgrade: websocket\r\nHost: \xff\r\n\r\n")
        assert (await (await site.connect()).call("health"))["ok"]
    assert not caplog.records


async def test_a_stopping_gateway_is_alive_but_not_ready(world):
    async with serving(world) as site:
        peer = await site.connect()
        site.hub.announce_shutdown()
        assert len(await peer.events("shutdown")) == 1
        assert b" 503 " in await fetch(site, b"GET /readyz HTTP/1.0\r\n\r\n")
        assert b" 200 " in await fetch(site, b"GET /healthz HTTP/1.0\r\n\r\n")
        with pytest.raises(ClosedError, match="503"):
            await site.stranger()


async def test_bad_frames_are_answered_and_the_connection_stays(world):
    async with connected(world) as peer:
        await peer.say("{nope")
        await peer.say({"type": "req", "id": "a"})
        await peer.say({"type": "event", "event": "x"})
        await peer.say("[" * 100_000)
        assert await peer.refusal("connect") == "connect is only valid as the first request"
        assert await peer.refusal("nope") == "unknown method: nope"
    answers = [(frame["id"], frame["error"]["message"][:21]) for frame in peer.seen[2:5]]
    assert answers == [(each, "invalid request frame") for each in ("a", "invalid", "invalid")]


@pytest.mark.parametrize("filler", ["x", "é"])
async def test_a_frame_past_the_limit_closes_only_its_connection(world, filler):
    async with serving(world) as site:
        peer, other = await site.connect(), await site.connect()
        body = filler.encode() * (MAX_FRAME_BYTES // len(filler.encode()) + 1)
        await peer.stream.send_all(b"\x81\xff" + len(body).to_bytes(8) + bytes(4) + body)
        assert await peer.close_code() == 1009
        assert (await other.call("health"))["ok"]


async def test_pings_closes_and_broken_framing_get_their_answers(world):
    async with serving(world) as site:
        polite, broken = await site.connect(), await site.connect()
        await polite.put(events.Ping(b"p"))
        assert (await polite.receive()).payload == b"p"
        await polite.put(events.CloseConnection(1001))
        assert await polite.close_code() == 1001
        await broken.stream.send_all(b"\xff" * 20)
        assert await broken.close_code() == 1002
        await until(lambda: site.connections.count == 0)
        assert not site.hub.audience.callers


async def test_ticks_come_every_thirty_seconds_and_broadcasts_are_numbered(world):
    async with connected(world) as peer:
        await peer.turn("hi")
        await trio.sleep(90)
        ticks = await peer.events("tick")
    assert [later["ts"] - ticks[0]["ts"] for later in ticks] == [0, 30_000, 60_000]
    numbers = [frame["seq"] for frame in peer.seen if "seq" in frame]
    assert numbers == list(range(1, len(numbers) + 1))


async def test_a_client_that_falls_behind_is_dropped_and_slows_nobody(world, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BUFFERED_BYTES", 20_000)
    async with serving(world) as site:
        slow, quick = await stalled(site), await site.connect()
        began = trio.current_time()
        for number in range(30):
            await quick.turn("hi", str(number))
        assert trio.current_time() - began < 0.5
        assert await slow.close_code() == 1008


async def test_a_client_that_stops_reading_is_dropped_in_the_end(world):
    async with serving(world) as site:
        await stalled(site)
        await trio.sleep(95)
        assert site.connections.count == 0


async def test_a_run_goes_on_when_its_sender_leaves_without_waiting(world):
    async with serving(world) as site:
        sender, reader = await site.connect(caps=[SESSION_SCOPED_EVENTS]), await site.connect()
        await sender.post("chat.send", sessionKey="main", message="bye", idempotencyKey="r")
        await sender.stream.aclose()
        assert (await reader.ended())["state"] == "final"
        await until(lambda: site.connections.count == 1)
        assert site.hub.requests_in_flight == 0
        assert len(site.hub.audience.of_runs("agent:main:main")) == 1


async def test_requests_of_one_connection_take_effect_in_order(world):
    texts = [str(number) for number in range(60)]
    async with connected(world) as peer:
        for text in texts:
            await peer.post("chat.send", sessionKey="main", message=text, idempotencyKey=text)
            await peer.post("sessions.patch", key="main", label=text)
        await peer.ended(texts[-1])
        assert (await peer.history())[::2] == texts
        assert (await peer.call("sessions.describe", key="main"))["session"]["label"] == "59"


async def test_past_the_bound_requests_wait_and_none_is_refused(world, monkeypatch):
    monkeypatch.setattr(requests, "MAX_IN_FLIGHT", 3)
    async with serving(world) as site:
        peer = await site.connect()
        posted = [await peer.post("agent.wait", runId="x", timeoutMs=1000) for _ in range(7)]
        await trio.sleep(0.5)
        assert site.hub.requests_in_flight == 3
        assert all([(await peer.response(each))["ok"] for each in posted])


async def test_a_slow_request_holds_up_no_other(world):
    world.model.script.append(hang)
    async with connected(world) as peer:
        await peer.post("agent", sessionKey="main", message="hi", idempotencyKey="r")
        assert (await peer.call("chat.abort", sessionKey="main"))["runIds"] == ["r"]


async def test_a_bug_in_a_handler_fails_only_its_request(world, monkeypatch):
    async def buggy(call, params: Params):
        raise KeyError("private")

    monkeypatch.setitem(METHODS, "bug", Method(READ, buggy))
    async with connected(world) as peer:
        error = (await peer.ask("bug"))["error"]
        assert (error["code"], error["retryable"]) == ("UNAVAILABLE", False)
        assert "private" not in error["message"]
        assert (await peer.call("health"))["ok"]


async def test_strangers_make_room_for_clients_and_clients_for_nobody(world):
    async with serving(world, limit=2) as site:
        first, silent = await site.connect(), await site.stranger()
        await site.connect()
        assert await silent.close_code() == 1006
        with pytest.raises(ClosedError, match="503"):
            await site.stranger()
        assert b" 200 " in await fetch(site, b"GET /healthz HTTP/1.0\r\n\r\n")
        assert (await first.call("health"))["ok"]


async def test_order_holds_when_a_handler_waits_before_it_reaches_the_session(world):
    async with connected(world) as peer:
        await peer.post("agent", sessionKey="main", label="L", message="1", idempotencyKey="1")
        await peer.post("chat.send", sessionKey="MAIN", message="2", idempotencyKey="2")
        await peer.ended("1"), await peer.ended("2")
        assert (await peer.history())[::2] == ["1", "2"]


async def test_every_message_of_a_sender_that_leaves_at_once_is_run(world):
    async with serving(world) as site:
        sender, reader = await site.connect(), await site.connect()
        for text in "123":
            await sender.post("chat.send", sessionKey="main", message=text, idempotencyKey=text)
        await sender.stream.aclose()
        await reader.ended("3")
        assert (await reader.history())[::2] == ["1", "2", "3"]


def socket_pair():
    """Real sockets, which are written without a task. The gateway's takes little at a time."""
    ours, theirs = trio.socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    return trio.SocketStream(ours), trio.SocketStream(theirs)


def count_tasks(task):
    children = [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return 1 + sum(map(count_tasks, children))


class Said(Params):
    text: str


@pytest.fixture
def echo(monkeypatch):
    async def answer(call, params: Said):
        return params.text

    monkeypatch.setitem(METHODS, "echo", Method(READ, answer))


async def test_answers_that_a_socket_takes_in_parts_arrive_whole_and_in_order(world, echo):
    texts = [str(number) * size for number, size in enumerate([1, 150_000, 200, 9000, 1] * 3)]
    async with serving(world) as site:
        peer = await site.stranger(pair=socket_pair)
        async with peer.stream:
            await peer.log_in()
            for text in texts:
                last = await peer.post("echo", text=text)
                await trio.testing.wait_all_tasks_blocked()
            await peer.response(last)
    assert [frame["payload"] for frame in peer.seen[2:]] == texts


async def test_a_slow_clients_last_frames_are_whole_before_its_close(world, echo, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BUFFERED_BYTES", 100_000)
    async with serving(world) as site:
        peer = await site.stranger(pair=socket_pair)
        async with peer.stream:
            await peer.log_in()
            for _ in range(4):
                await peer.post("echo", text="x" * 30_000)
                await trio.sleep(0.01)
            assert await peer.close_code() == 1008
    assert [frame["payload"] for frame in peer.seen[2:]] == ["x" * 30_000]


async def test_an_idle_connection_has_one_task(world):
    async with serving(world) as site:
        await trio.sleep(1)
        before = count_tasks(trio.lowlevel.current_root_task())
        for _ in range(3):
            await (await site.connect()).call("health")
        await trio.sleep(1)
        assert count_tasks(trio.lowlevel.current_root_task()) == before + 3


async def test_a_message_may_come_in_fragments_with_pings_between_them(world):
    async with connected(world) as peer:
        await peer.put(events.TextMessage('{"type": "req", "id": "é", ', message_finished=False))
        await peer.put(events.Ping(b"p"))
        assert (await peer.receive()).payload == b"p"
        await peer.put(events.TextMessage('"method": "health"}'))
        assert (await peer.response("é"))["ok"]
        await peer.put(events.BytesMessage(b'{"type": "req", "id": "b", "method": "health"}'))
        assert (await peer.response("b"))["ok"]


@pytest.mark.parametrize(
    ("frame", "code"),
    [(b"\x81\x81\0\0\0\0\xff", 1007), (b"\x81\x01x", 1002), (b"\x88\x80\0\0\0\0", 1000)],
    ids=["not UTF-8", "not masked", "a close with no code"],
)
async def test_a_close_has_the_code_that_the_rfc_gives(world, frame, code):
    async with connected(world) as peer:
        await peer.stream.send_all(frame)
        assert await peer.close_code() == code
