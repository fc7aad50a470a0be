import gzip
import socket
import ssl
import sys
import threading
import zlib
from codecs import BOM_UTF8
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio
import trustme

from tests.mock_provider import Fail, MockProvider, Say, sse
from tests.models.setting import ask, catalog_of, failure
from turnkeeper.models.providers import endpoint_of
from turnkeeper.models.transport import Transports
from turnkeeper.models.transport.compression import decompressed
from turnkeeper.models.transport.direct import DirectTransport
from turnkeeper.models.transport.no_proxy import is_exempt
from turnkeeper.trust import client_context

REPLY = sse(choices=[{"delta": {"content": "Hi."}, "finish_reason": "stop"}]) + b"data: [DONE]\n\n"


@pytest.fixture
def secure(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with MockProvider(tls=context) as provider:
        yield provider


@asynccontextmanager
async def answering(data):
    """A server that writes `data` and hangs up, whatever it is asked."""

    async def serve(stream):
        await stream.receive_some()
        await stream.send_all(data)

    async with trio.open_nursery() as nursery:
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, serve, [listener])
        yield {"baseUrl": f"http://127.0.0.1:{listener.socket.getsockname()[1]}"}
        nursery.cancel_scope.cancel()


async def test_a_connection_is_used_again_even_after_an_error(connect, provider, mock_clock):
    provider.script("One.", Fail(500))
    model = connect()
    await ask(model)
    await failure(model)
    await ask(model)
    assert len(provider.connections) == 1
    mock_clock.jump(60)
    await ask(model)
    assert len(provider.connections) == 2


async def test_a_connection_that_the_server_closed_is_replaced_unseen(connect, provider):
    model = connect()
    await ask(model)
    provider.hang_up()
    assert (await ask(model, "again")).text == "re: again"
    assert len(provider.requests) == 2


async def test_many_streams_at_once_do_not_mix(connect):
    model, replies = connect(), {}

    async def talk(text):
        replies[text] = (await ask(model, text)).text

    async with trio.open_nursery() as nursery:
        for number in range(40):
            nursery.start_soon(talk, f"{number} " * 50)
    assert len(replies) == 40
    assert all(reply == f"re: {text}" for text, reply in replies.items())


async def test_a_closed_port_is_named(connect):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        port = closed.getsockname()[1]
    error = await failure(connect(block={"baseUrl": f"http://127.0.0.1:{port}/v1"}))
    assert error.kind == "unreachable"
    assert f"127.0.0.1:{port} is unreachable: the connection was refused" in str(error)


async def test_tls_streams_and_keeps_its_connection(connect, secure, tmp_path):
    environ = {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}  # As from the state directory's `.env`.
    model = connect(block={"baseUrl": secure.base_url}, environ=environ)
    for text in ("one", "two " * 20_000):
        assert (await ask(model, text)).text == f"re: {text}"
    assert len(secure.connections) == 1
    secure.hang_up()
    assert (await ask(model)).text == "re: hi"


async def test_an_unknown_certificate_is_refused_before_the_key_is_sent(connect, secure):
    error = await failure(connect(block={"baseUrl": secure.base_url}))
    assert (error.kind, error.waiting_helps, secure.requests) == ("unreachable", False, [])
    assert "SSL_CERT_FILE" in str(error)


@pytest.mark.parametrize(
    "head",
    [
        b"HTTP/1.0 200 OK\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n"
        % len(REPLY),
    ],
)
async def test_old_and_new_kinds_of_http_are_read(connect, head):
    async with answering(head + REPLY) as block:
        assert (await ask(connect(block=block))).text == "Hi."


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "closed the connection without answering"),
        (b"SSH-2.0-OpenSSH\r\n", "not valid HTTP"),
        (b"HTTP/1.1 200 OK\r\n\r\n" + REPLY[:30], "before the reply was complete"),
        (b"HTTP/1.1 200 OK\r\n\r\n", "before the reply was complete"),
        (b"HTTP/1.1 200 OK\r\nx: " + b"y" * 400_000, "headers are too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_broken_answer_is_named(connect, data, cause):
    async with answering(data) as block:
        assert cause in str(await failure(connect(block=block)))


async def test_a_remote_provider_is_reached_through_the_proxy(connect, provider):
    """The mock stands as the proxy, which is sent the whole URL."""
    provider.script(Say("Wait", hold=threading.Event()), Fail(429, headers={"Retry-After": "0"}))
    environ, block = {"HTTP_PROXY": provider.origin}, {"baseUrl": "http://models.invalid/v1"}
    model = connect(environ=environ, block=block)
    with trio.CancelScope() as scope:
        await ask(model, on_text=lambda text: scope.cancel())
    assert (await failure(model)).retry_after_seconds == 0
    assert [(await ask(model)).text for _ in range(2)] == ["re: hi"] * 2
    assert set(provider.paths) == {"http://models.invalid/v1/chat/completions"}
    assert len(provider.connections) == 2


async def test_a_proxy_that_refuses_a_tunnel_is_named_without_its_password(connect, provider):
    environ = {"https_proxy": f"http://me:secret@127.0.0.1:{provider.port}"}
    error = await failure(connect(environ=environ, block={"baseUrl": "https://models.invalid"}))
    assert f"through the proxy at 127.0.0.1:{provider.port}, 501" in str(error)
    assert "secret" not in str(error)


async def test_loopback_is_never_proxied(connect, provider):
    await ask(connect(environ={"ALL_PROXY": provider.origin}))
    assert provider.paths == ["/v1/chat/completions"]


def test_a_host_in_no_proxy_is_reached_directly():
    block = {"p": {"baseUrl": "https://api.models.invalid"}}
    endpoint = endpoint_of(catalog_of(block)[0]._config, "p")
    for hosts, is_direct in ("x, .models.invalid", True), ("*", True), ("dels.invalid", False):
        transports = Transports({"HTTPS_PROXY": "127.0.0.1:9", "NO_PROXY": hosts})
        assert isinstance(transports.to(endpoint), DirectTransport) == is_direct


@pytest.mark.parametrize(
    ("host", "covering", "others"),
    [
        ("llm.corp", "*.corp .corp CORP llm.corp. llm.corp:443 *", "orp *.llm llm.corp:80 . 1/8"),
        ("10.1.2.3", "10.0.0.0/8 10.1.2.3 10.1.2.9/24 10.1.2.3:443", "10.0.0.0/16 ::/0 10.1.2.30"),
        ("fd00::1", "fd00::/8 fd00:0::1 [fd00::1] [fd00::1]:443", "fe80::/10 [fd00::1]:80"),
    ],
)
def test_no_proxy_takes_domains_addresses_ranges_and_ports(host, covering, others):
    assert all(is_exempt(host, 443, f"x,,{entry} , y") for entry in covering.split())
    assert not is_exempt(host, 443, others)


async def test_the_systems_authorities_are_trusted(connect, secure, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))  # OpenSSL's default store.
    assert (await ask(connect(block={"baseUrl": secure.base_url}))).text == "re: hi"


async def test_a_trusted_certificate_for_another_name_is_refused(connect, secure, tmp_path):
    block = {"baseUrl": secure.base_url.replace("127.0.0.1", "localhost")}
    model = connect(block=block, environ={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    assert "mismatch" in str(await failure(model))
    assert secure.requests == []


@pytest.mark.parametrize(("name", "cause"), [("absent", "No such file"), ("text", "not PEM")])
async def test_an_unusable_certificate_file_is_named(connect, secure, tmp_path, name, cause):
    (tmp_path / "text").write_text("hello")
    environ = {"SSL_CERT_FILE": str(tmp_path / name)}
    error = await failure(connect(block={"baseUrl": secure.base_url}, environ=environ))
    assert not error.waiting_helps
    assert f"SSL_CERT_FILE names {tmp_path / name}" in str(error)
    assert cause in str(error)


def test_certificates_are_read_once_and_an_authority_needs_no_key_usage(monkeypatch):
    context = client_context({})
    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", None)
    if sys.platform == "linux":
        context.wrap_bio(ssl.MemoryBIO(), ssl.MemoryBIO(), server_hostname="localhost")
    assert not context.verify_flags & ssl.VERIFY_X509_STRICT


@pytest.mark.parametrize(
    ("encoding", "body"),
    [
        (b"identity", BOM_UTF8 + REPLY),
        (b"identity", REPLY.replace(b"\n", b"\r")),
        (b"gzip", gzip.compress(BOM_UTF8 + REPLY)),
        (b"GZIP", gzip.compress(REPLY[:9]) + gzip.compress(REPLY[9:])),
        (b"deflate", zlib.compress(REPLY)),
    ],
    ids=["byte-order mark", "CR alone", "gzip", "gzip in parts", "deflate"],
)
async def test_a_body_is_read_however_a_proxy_has_recoded_it(connect, encoding, body):
    head = b"HTTP/1.1 200 OK\r\nContent-Encoding: %b\r\n\r\n" % encoding
    async with answering(head + body) as block:
        assert (await ask(connect(block=block))).text == "Hi."


async def test_a_compressed_error_is_read_and_an_unknown_compression_is_named(connect):
    head = b"HTTP/1.1 %d X\r\ncontent-encoding: %b\r\n\r\n"
    said = gzip.compress(b'{"error": {"message": "No such key."}}')
    async with answering(head % (401, b"gzip") + said) as block:
        assert "No such key" in str(await failure(connect(block=block)))
    async with answering(head % (200, b"br") + b"\x8b\x02\x80Hi\x03") as block:
        assert "compressed as 'br'" in str(await failure(connect(block=block)))


@pytest.mark.parametrize("size", [1, 1_000_000])
async def test_a_body_that_expands_greatly_comes_whole_in_small_reads(size):
    body = gzip.compress(bytes(3_000_000)) + gzip.compress(b"end")
    pieces = (body[at : at + size] for at in range(0, len(body), size))

    async def read():
        return next(pieces, b"")

    sent = SimpleNamespace(status=200, headers={"content-encoding": "gzip"}, read=read)
    response, reads = decompressed(sent), []
    while data := await response.read():
        reads.append(data)
    assert b"".join(reads) == bytes(3_000_000) + b"end"
    assert max(map(len, reads)) < 300_000
