"""Slow replies, on real sockets. The clock is trio's mock, so time passes only when a test says."""

import socket
import ssl
from collections import Counter
from contextlib import ExitStack, asynccontextmanager
from contextvars import ContextVar
from functools import partial
from tempfile import TemporaryFile

import pytest
import trio
import trustme
from trio.testing import wait_all_tasks_blocked

from tests.mock_provider import Say, sse
from tests.models.setting import ask
from turnkeeper.errors import ModelError
from turnkeeper.models.dialects.dialect import Dialect
from turnkeeper.models.gathering import gather_seconds
from turnkeeper.models.transport.channel import TlsChannel
from turnkeeper.models.transport.exchange import connection_failure
from turnkeeper.models.transport.poller import (
    CROWD,
    ROUND_SECONDS,
    STEADY_TICKS,
    TICK_SECONDS,
    Poller,
)

HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
ENDING = sse(choices=[{"delta": {}, "finish_reason": "stop"}]) + b"data: [DONE]\n\n"


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def word(text):
    return chunk(sse(choices=[{"delta": {"content": text}}]))


class Conversation:
    """One call to a model, with the test as its server."""

    def __init__(self, clock):
        self.clock, self.pieces, self.result = clock, [], None

    async def ask(self, model):
        try:
            self.result = (await ask(model, on_text=self.pieces.append)).text
        except ModelError as error:
            self.result = error

    async def send(self, data, then_seconds=0.0):
        await self.server.send_all(data)
        await self.let_pass(then_seconds)

    async def let_pass(self, seconds):
        await wait_all_tasks_blocked(0.002)
        self.clock.jump(seconds)
        await wait_all_tasks_blocked()

    async def begin(self):
        """Bring the reply to where it has just begun to gather."""
        await self.send(HEAD + word("One"), then_seconds=1)
        await self.send(word(" two"))
        assert self.pieces == ["One", " two"]


@pytest.fixture(params=["http", "https"])
def converse(request, connect, tmp_path):
    @asynccontextmanager
    async def converse(clock, **block):
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        block["baseUrl"] = f"{request.param}://127.0.0.1:{listener.socket.getsockname()[1]}"
        model = connect(block=block, environ={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
        talk = Conversation(clock)

        @asynccontextmanager
        async def next_call():
            async with await listener.accept() as tcp:
                is_tls = request.param == "https"
                server = trio.SSLStream(tcp, context, server_side=True) if is_tls else tcp
                await server.receive_some()
                yield server

        talk.model, talk.next_call = model, next_call
        async with listener, trio.open_nursery() as nursery:
            talk.scope = nursery.cancel_scope
            nursery.start_soon(talk.ask, model)
            async with next_call() as talk.server:
                talk.tcp = getattr(talk.server, "transport_stream", talk.server)
                yield talk
                nursery.cancel_scope.cancel()

    return converse


async def test_the_first_word_comes_at_once_and_later_ones_share_a_piece(converse, mock_clock):
    async with converse(mock_clock) as talk:
        await talk.send(HEAD + chunk(sse(choices=[{"delta": {"role": "assistant"}}])), 1)
        await talk.send(chunk(sse(choices=[{"delta": {"reasoning": "Hm."}}])), 1)
        await talk.send(word("One"))
        assert talk.pieces == ["One"]
        await talk.send(word(" two"), TICK_SECONDS)
        await talk.send(word(" three"), TICK_SECONDS)
        assert talk.pieces == ["One"]
        await talk.let_pass(2 * ROUND_SECONDS)
        assert talk.pieces == ["One", " two three"]


async def test_the_end_is_seen_at_the_next_tick(converse, mock_clock):
    async with converse(mock_clock) as talk:
        await talk.begin()
        await talk.send(word(".") + chunk(ENDING) + chunk(b""), 1.2 * TICK_SECONDS)
        assert talk.result == "One two."


async def test_a_reply_that_pauses_needs_no_timer_and_resumes_at_once(converse, mock_clock):
    async with converse(mock_clock, timeoutSeconds=100) as talk:
        await talk.begin()
        await talk.let_pass(1)
        assert trio.lowlevel.current_statistics().seconds_to_next_deadline > 90
        await talk.send(word(" three"))
        assert talk.pieces[-1] == " three"


async def test_silence_times_out_but_gathering_is_not_silence(converse, mock_clock):
    async with converse(mock_clock, timeoutSeconds=2) as talk:
        await talk.begin()
        for _ in range(3):
            await talk.send(word("."), 2.02)
        await talk.let_pass(1.9)
        assert talk.result is None
        await talk.let_pass(0.2)
        assert talk.result.kind == "timeout"


@pytest.mark.parametrize("ending", [ENDING, b""], ids=["whole", "cut short"])
async def test_what_gathered_is_read_before_a_broken_connection_is_reported(
    converse, mock_clock, ending
):
    async with converse(mock_clock) as talk:
        await talk.begin()
        await talk.send(word(".") + (chunk(ending) if ending else b""), 1.2 * TICK_SECONDS)
        await talk.tcp.send_all(b"neither a chunk nor a record\r\n")
        await talk.let_pass(1.2 * TICK_SECONDS)
        assert "".join(talk.pieces) == "One two."
        assert talk.result == "One two." if ending else talk.result.kind == "server_error"


async def test_little_gathers_however_fast_the_server_is(converse, mock_clock):
    async with converse(mock_clock) as talk:
        await talk.begin()
        await talk.send(word("a" * 40_000), 1.2 * TICK_SECONDS)
        await talk.send(word("b" * 40_000), 1.2 * TICK_SECONDS)
        assert len("".join(talk.pieces)) > 80_000


async def test_a_reply_that_comes_in_a_burst_is_read_without_a_pause(converse, mock_clock):
    async with converse(mock_clock) as talk:
        await talk.begin()
        await talk.send(word("a" * 40_000), 2 * ROUND_SECONDS)
        await talk.send(word("."))
        assert talk.pieces[-1] == "."
        await talk.send(word(" Slower"))
        assert talk.pieces[-1] == "."


async def test_a_server_that_hangs_up_before_the_handshake_is_reported_as_that():
    ours, theirs = socket.socketpair()
    theirs.close()
    with ours, pytest.raises(BrokenPipeError) as caught:
        await TlsChannel(ours, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "localhost").shake_hands()
    assert str(connection_failure(caught.value)) == "Broken pipe"


@pytest.mark.parametrize("converse", ["https"], indirect=True)
async def test_a_server_that_ends_tls_and_keeps_the_socket_has_ended_its_reply(
    converse, mock_clock
):
    async with converse(mock_clock) as talk:
        await talk.begin()
        await talk.send(word("."))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ended_tls, talk.server)
            await talk.let_pass(1.2 * TICK_SECONDS)
            await talk.let_pass(1)
        assert "before the reply was complete" in str(talk.result)


async def ended_tls(stream):
    with pytest.raises(trio.BrokenResourceError):  # The client hangs up without a goodbye.
        await stream.unwrap()


@pytest.fixture
def readable():
    """Makes descriptors that always have something to read."""
    with ExitStack() as files:
        yield lambda: files.enter_context(TemporaryFile()).fileno()


@pytest.mark.parametrize("cancelled", [(), (0,), (0, 3), (0, 2, 3)])
async def test_the_others_are_read_whichever_waiters_leave(cancelled, autojump_clock, readable):
    poller, left, scopes = Poller(), {}, [trio.CancelScope() for _ in range(4)]

    async def wait(number):
        with scopes[number]:
            await poller.poll(readable(), lambda: trio.current_time() >= 1 + number, int, 60)
            left[number] = trio.current_time()

    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(wait, number)
            await trio.sleep(0.1)
        for number in cancelled:
            scopes[number].cancel()
    assert set(left) == {0, 1, 2, 3} - set(cancelled)
    assert all(0 <= at - (1 + number) <= 1.01 * TICK_SECONDS for number, at in left.items())


async def test_waiters_leave_together_and_none_before_its_time(autojump_clock, readable):
    poller, times = Poller(), set()

    async def wait(start):
        await trio.sleep(start)
        await poller.poll(readable(), bool, int, 0.15)
        assert 0.15 <= trio.current_time() - start <= 0.15 + ROUND_SECONDS + TICK_SECONDS
        times.add(trio.current_time())

    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(wait, number / 200)
    assert len(times) <= 3


async def test_a_crowds_pieces_are_spread_over_ticks_and_none_is_passed_over(
    autojump_clock, readable
):
    poller, passed = Poller(), []

    def pass_on(number):
        passed.append((number, trio.current_time()))
        return 0.001

    with trio.move_on_after(1):
        async with trio.open_nursery() as nursery:
            for number in range(100):
                nursery.start_soon(poller.poll, readable(), bool, partial(pass_on, number), 0.001)
    by_stream, by_tick = (Counter(column) for column in zip(*passed, strict=True))
    assert len(by_stream) == 100
    assert min(by_stream.values()) > max(by_stream.values()) / 2
    assert max(by_tick.values()) <= 25


@pytest.mark.parametrize("others", [0, CROWD])
async def test_in_a_crowd_a_steady_reply_is_read_only_for_a_piece_or_once_it_stops(
    autojump_clock, others
):
    poller, unread, pieces, reads = Poller(), bytearray(), [], []

    def receive():
        reads.append(trio.current_time())
        unread.extend(ours.recv(1000))
        return unread.endswith(b".")

    def pass_on():
        pieces.append(bytes(unread))
        unread.clear()
        return 0.15

    async def write():
        for byte in b"a" * 99 + b".":
            await trio.sleep(0.01)
            theirs.send(bytes([byte]))

    with ExitStack() as sockets:
        (ours, theirs), *idle = (
            list(map(sockets.enter_context, socket.socketpair())) for _ in range(1 + others)
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(write)
            for silent, _ in idle:
                nursery.start_soon(poller.poll, silent.fileno(), bool, int, 60)
            await poller.poll(ours.fileno(), receive, pass_on, 0.15)
            nursery.cancel_scope.cancel()
    assert b"".join(pieces) + unread == b"a" * 99 + b"."
    assert all(len(piece) >= 15 for piece in pieces)
    assert reads[-1] - 1 <= (2 if others else 1) * TICK_SECONDS
    assert len(reads) <= STEADY_TICKS + len(pieces) + 1 if others else len(reads) > 60


async def test_a_reader_keeps_its_context_and_its_error_while_another_task_reads(
    converse, mock_clock
):
    name, seen = ContextVar("name"), []

    def on_text(text):
        seen.append((name.get(None), text))
        if text == " three":
            raise KeyError(text)

    async def follow(model):
        name.set("follower")
        with pytest.raises(KeyError):
            await ask(model, on_text=on_text)
        seen.append("raised")

    async with converse(mock_clock) as talk, trio.open_nursery() as nursery:
        await talk.begin()
        nursery.start_soon(follow, talk.model)
        async with talk.next_call() as other:
            await other.send_all(HEAD + word("One"))
            await talk.send(word("."), 2 * ROUND_SECONDS)
            for text in (" two", " three"):
                await other.send_all(word(text))
                await talk.send(word("."), 2 * ROUND_SECONDS)
            assert seen == [*(("follower", text) for text in ("One", " two", " three")), "raised"]
        await talk.send(chunk(ENDING) + chunk(b""), 1.2 * TICK_SECONDS)
        assert talk.result == "One two..."


def test_a_young_reply_gathers_less_and_a_crowd_more():
    def seconds(age, streams, has_text=True, reads=9):
        return gather_seconds(age, reads, streams, has_text=has_text)

    assert seconds(0.001, 500) == seconds(9, 1, False) == seconds(9, 500, False, reads=2) == 0
    assert seconds(0.01, 500) == 0.01 < seconds(9, 1) < seconds(9, 500) == 0.15
    assert seconds(9, 500, False) == 0.15


async def test_text_read_at_one_go_is_as_read_one_by_one(connect, provider, api, monkeypatch):
    say = Say("One two three.", [("find", {"n": 1})], thinking="Let me see.", signature="sealed")
    provider.script(say, say)
    model, usual, events = connect(api), Dialect.read_text, []

    def one_at_a_time(dialect, batch, reply):

        for event in batch:  # So that the text after other events is tried too.
            if rest := usual(dialect, [event], reply):
                dialect.read(*rest, reply)
            else:
                events.append(event)
        return []

    monkeypatch.setattr(Dialect, "read_text", one_at_a_time)
    fast = await ask(model)
    monkeypatch.setattr(Dialect, "read_text", lambda dialect, batch, reply: batch)
    slow = await ask(model)
    assert len(events) >= 3
    assert (fast.text, fast.stop_reason, fast.usage) == (slow.text, slow.stop_reason, slow.usage)
    assert list(map(type, fast.content)) == list(map(type, slow.content))
