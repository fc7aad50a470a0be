import pytest
import trio

from tests.client.scripted import MAIN, TOKEN
from turnkeeper.client import (
    FellBehindError,
    NoAnswerError,
    ProtocolError,
    RefusedError,
    connect,
    feed,
)
from turnkeeper.errors import InvalidRequestError, UnavailableError


async def test_calls_are_matched_to_answers_that_come_in_any_order(gateway, clock):
    answers = {}

    async def call(n):
        answers[n] = await client.call("echo", n=n)

    async with gateway.connect() as client, trio.open_nursery() as nursery:
        peer = await gateway.peer()
        for n in range(3):
            nursery.start_soon(call, n)
        for request in reversed([await peer.request() for _ in range(3)]):
            await peer.answer(request, **request["params"])
    assert answers == {n: {"n": n} for n in range(3)}


@pytest.mark.parametrize(
    ("code", "error"), [("INVALID_REQUEST", RefusedError), ("UNAVAILABLE", UnavailableError)]
)
async def test_a_refusal_raises_the_gateways_message(gateway, clock, nursery, code, error):
    async def refuse(peer):
        await peer.refuse(await peer.request(), code, "Not today.")

    async with gateway.connect() as client:
        nursery.start_soon(refuse, await gateway.peer())
        with pytest.raises(error, match="Not today"):
            await client.call("health")


async def test_expect_final_waits_past_the_acceptance(gateway, clock, nursery):
    async def answer_twice(peer):
        request = await peer.request()
        await peer.answer(request, status="accepted")
        await peer.answer(request, status="ok")

    async with gateway.connect() as client:
        nursery.start_soon(answer_twice, await gateway.peer())
        assert await client.request("agent", {}, expect_final=True) == {"status": "ok"}


async def test_an_unanswered_call_meets_its_deadline(gateway, clock):
    async with gateway.connect(timeout_seconds=7) as client:
        start = trio.current_time()
        with pytest.raises(NoAnswerError, match=r"health .* in 7 s"):
            await client.call("health")
        assert trio.current_time() - start == 7


async def test_a_call_whose_connection_is_lost_is_not_repeated(gateway, clock, nursery):
    async def cut_then_echo():
        peer = await gateway.peer()
        await peer.request()
        await peer.cut()
        peer = await gateway.peer()
        await peer.answer(request := await peer.request(), method=request["method"])

    nursery.start_soon(cut_then_echo)
    async with gateway.connect() as client:
        with pytest.raises(NoAnswerError, match="may have taken effect"):
            await client.call("sessions.reset", key="main")
        assert await client.call("health") == {"method": "health"}


async def test_what_cannot_be_sent_is_refused_here(gateway, clock):
    gateway.hello["policy"]["maxPayload"] = 1000
    async with gateway.connect() as client:
        with pytest.raises(InvalidRequestError, match="at most 1,000 bytes"):
            await client.send("main", "x" * 1000)
        with pytest.raises(InvalidRequestError, match="not JSON"):
            await client.call("health", probe=object())


async def test_a_wrong_token_is_refused_and_not_shown(gateway, clock):
    with pytest.raises(RefusedError, match="wrong token") as refused:
        async with gateway.connect(token="hunter2"):
            pass
    assert refused.value.details["code"] == "AUTH_TOKEN_MISMATCH"
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("url", ["", "localhost:1", "http://127.0.0.1:1", "ws://", "ws://a:b"])
async def test_a_url_that_is_not_a_websockets_is_refused(url):
    with pytest.raises(InvalidRequestError, match="URL is like"):
        async with connect(url):
            pass


async def test_the_first_attempt_fails_at_once_and_names_the_address():
    with trio.socket.socket() as ours:
        await ours.bind(("127.0.0.1", 0))
        port = ours.getsockname()[1]
    with pytest.raises(NoAnswerError, match=rf"at 127.0.0.1:{port}: Connection refused"):
        async with connect(f"ws://me:secret@127.0.0.1:{port}"):
            pass


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n", "HTTP 404"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "does not speak HTTP"),
        (None, "hung up"),
        (b"", "did not answer in time"),
    ],
)
async def test_another_kind_of_server_is_a_clear_error(nursery, clock, answer, why):
    async def serve(stream):
        await stream.receive_some()
        if answer is not None:
            await stream.send_all(answer)
            await trio.sleep_forever()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, serve, listeners)
    with pytest.raises(NoAnswerError, match=why):
        async with connect(f"ws://127.0.0.1:{listeners[0].socket.getsockname()[1]}"):
            pass


async def test_waits_between_attempts_grow_until_the_client_gives_up(gateway, clock):
    async with gateway.connect(reconnect_seconds=5) as client:
        gateway.down = True
        with client.events() as events:
            await (await gateway.peer()).cut()
            with pytest.raises(NoAnswerError, match="Cannot reach"):
                await anext(events)
        with pytest.raises(NoAnswerError, match="Cannot reach"):
            await client.call("health")
    times = [at - gateway.attempts[0] for at in gateway.attempts]
    assert times[1] <= 0.1
    assert times[5] - times[4] >= 0.8
    assert times[-1] == pytest.approx(5)


async def test_a_revoked_token_ends_the_reconnecting(gateway, clock):
    async with gateway.connect() as client:
        gateway.token = f"not-{TOKEN}"
        with client.events() as events:
            await (await gateway.peer()).cut()
            with pytest.raises(RefusedError, match="wrong token"):
                await anext(events)
    assert len(gateway.attempts) == 2


async def test_a_connection_that_stops_ticking_is_replaced(gateway, clock):
    gateway.hello["policy"]["tickIntervalMs"] = 30_000
    async with gateway.connect():
        await gateway.peer()
        await gateway.peer()
    assert 60 <= gateway.attempts[1] - gateway.attempts[0] < 62


async def test_subscriptions_are_renewed_on_a_new_connection(gateway, clock, nursery):
    async def serve():
        for n in range(2):
            peer = await gateway.peer()
            await peer.answer(request := await peer.request())
            await peer.event("tick")
            await peer.event("session.message", n=n, **request["params"])
            await peer.cut()

    nursery.start_soon(serve)
    async with gateway.connect() as client:
        with client.events("session.message") as events:
            await client.subscribe("main")
            payloads = [(await anext(events)).payload for _ in range(2)]
    assert payloads == [{"n": 0, "key": MAIN}, {"n": 1, "key": MAIN}]


async def test_a_reader_that_falls_behind_gets_what_was_kept_and_then_an_error(
    gateway, clock, monkeypatch
):
    monkeypatch.setattr(feed, "MAX_EVENTS", 3)
    async with gateway.connect() as client:
        peer = await gateway.peer()
        with client.events() as slow, client.events("last") as quick:
            for n in range(5):
                await peer.event("tick", n=n)
            await peer.event("last")
            await anext(quick)
            assert [(await anext(slow)).payload["n"] for _ in range(3)] == [0, 1, 2]
            with pytest.raises(FellBehindError):
                await anext(slow)


async def test_a_frame_that_is_not_the_protocols_is_an_error(gateway, clock):
    async with gateway.connect() as client:
        await (await gateway.peer()).socket.send_message("<html>")
        with pytest.raises(ProtocolError):
            await client.call("health")


async def test_leaving_closes_the_connection_properly_and_the_client_for_good(gateway, clock):
    async with gateway.connect() as client:
        peer = await gateway.peer()
    assert peer.socket.closed.code == 1000
    with pytest.raises(NoAnswerError, match="has been closed"):
        await client.call("health")


@pytest.mark.parametrize("error", [KeyError(), OSError(), trio.TooSlowError()])
async def test_the_callers_own_error_leaves_the_block_as_it_is(gateway, clock, error):
    with pytest.raises(type(error)):
        async with gateway.connect():
            raise error
