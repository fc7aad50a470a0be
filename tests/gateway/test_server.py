"""On real loopback sockets, in real time."""

import resource
import socket

import pytest
import trio

from tests.gateway.peers import Peer
from tests.world import until
from turnkeeper import ConfigError, open_runtime
from turnkeeper.config.schema import GatewayConfig
from turnkeeper.protocol.discovery import find_gateway
from turnkeeper.server.listener import listen
from turnkeeper.server.server import open_gateway
from turnkeeper.tasks import Answer
from turnkeeper.testing import InlineDisk, ScriptedModel


def running(state, config=None, **options):
    return open_runtime(state, config=config, models=[ScriptedModel(**options)], disk=InlineDisk())


async def attach(stream, config):
    peer = Peer(stream)
    await peer.open()
    assert (await peer.log_in(auth={"token": find_gateway(config).credential.secret}))["ok"]
    return peer


async def test_it_is_found_while_it_serves_and_keeps_its_generated_token(tmp_path):
    own, found = tmp_path / "turnkeeper", []
    async with running(tmp_path) as runtime:
        for _ in range(2):
            async with open_gateway(runtime, port=0) as gateway:
                found.append(find_gateway(runtime.config))
                assert found[-1].url == gateway.url == f"ws://127.0.0.1:{gateway.port}"
                assert [file.stat().st_mode & 0o777 for file in own.glob("gateway.*")] == [
                    0o600
                ] * 2
            assert find_gateway(runtime.config) is None
    assert found[0].credential == found[1].credential
    assert len(found[0].credential.secret) >= 32


async def test_a_configured_secret_is_written_nowhere(tmp_path):
    config = {"gateway": {"auth": {"token": "configured"}}}
    async with running(tmp_path, config) as runtime, open_gateway(runtime, port=0):
        assert [file.name for file in tmp_path.rglob("gateway.*")] == ["gateway.json"]
        assert "configured" not in (tmp_path / "turnkeeper/gateway.json").read_text()


async def test_password_mode_needs_a_password(tmp_path):
    async with running(tmp_path, {"gateway": {"auth": {"mode": "password"}}}) as runtime:
        with pytest.raises(ConfigError, match="OPENCLAW_GATEWAY_PASSWORD"):
            async with open_gateway(runtime, port=0):
                pass


def test_a_port_in_use_is_one_clear_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"Port {port} on 127.0.0.1 is already in use"):
            listen(GatewayConfig(port=port))


async def test_draining_gives_clients_their_answers_and_then_says_goodbye(tmp_path, nursery):
    goodbye = Answer()

    async def listen_to_the_end(peer):
        async with peer.stream:
            goodbye.give(await peer.close_code())

    async with running(tmp_path, seconds=0.05) as runtime, open_gateway(runtime, port=0) as gateway:
        stream = await trio.open_tcp_stream("127.0.0.1", gateway.port)
        peer = await attach(stream, runtime.config)
        await peer.call("agent", message="hi", idempotencyKey="r")
        nursery.start_soon(listen_to_the_end, peer)
        await gateway.drain(5)
    assert await goodbye.wait() == 1012
    told = [frame.get("event") or frame["payload"].get("status") for frame in peer.seen]
    assert told.index("shutdown") < told.index("ok")
    assert (await peer.ended())["state"] == "final"


async def test_running_out_of_descriptors_only_delays_connections(tmp_path, caplog):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    async with running(tmp_path) as runtime, open_gateway(runtime, port=0) as gateway:
        with trio.socket.socket() as early:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
            try:
                await early.connect(("127.0.0.1", gateway.port))
                await until(lambda: "Cannot accept connections" in caplog.text)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        async with await trio.open_tcp_stream("127.0.0.1", gateway.port) as stream:
            assert (await (await attach(stream, runtime.config)).turn("hi"))["state"] == "final"


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has the option")
def test_the_kernel_drops_a_client_that_acknowledges_nothing_for_a_minute():
    with (
        listen(GatewayConfig(), port=0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 60_000
