"""`turnkeeper gateway`, as a process."""

import json
import resource
import signal
import socket
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest
import trio

from tests.gateway.peers import TOKEN, Peer, text_of
from tests.mock_provider import MockProvider, Say


def command(state, port=0):
    return [sys.executable, "-m", "turnkeeper", "gateway", f"--port={port}", f"--state-dir={state}"]


@asynccontextmanager
async def started(state, config):
    """Yields the process, and a client of it."""
    (state / "openclaw.json").write_text(
        json.dumps(config | {"gateway": {"auth": {"token": TOKEN}}})
    )
    process = await trio.lowlevel.open_process(command(state), stderr=subprocess.PIPE)
    try:
        with trio.fail_after(60):
            printed = b""
            while not printed.partition(b"Listening on ")[2].count(b"\n"):
                printed += await process.stderr.receive_some() or pytest.fail(printed.decode())
            url = json.loads((state / "turnkeeper/gateway.json").read_bytes())["url"]
            async with await trio.open_tcp_stream("127.0.0.1", int(url.split(":")[2])) as stream:
                peer = Peer(stream)
                await peer.open()
                await peer.log_in()
                yield process, peer
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stderr.aclose()


async def test_a_signal_lets_a_reply_finish_and_the_log_is_private_json(tmp_path):
    with MockProvider() as provider:
        provider.script(Say("All of it.", hold=(go_on := threading.Event())))
        async with started(tmp_path, provider.config()) as (process, peer):
            await peer.send("hi")
            process.send_signal(signal.SIGTERM)
            await peer.until(lambda frame: frame.get("event") == "shutdown")
            params = {"sessionKey": "main", "message": "late", "idempotencyKey": "2"}
            assert (await peer.ask("chat.send", **params))["error"]["retryable"]
            go_on.set()
            assert text_of((await peer.ended())["message"]) == "All of it."
            assert await peer.close_code() == 1012
            await peer.stream.aclose()
            assert await process.wait() == 0
    log = tmp_path / "turnkeeper/gateway.log"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert {"event", "level", "logger", "timestamp"} == set(records[-1])
    assert "SIGTERM" in records[-1]["event"]
    assert log.stat().st_mode & 0o777 == 0o600
    assert TOKEN not in log.read_text()
    assert not (tmp_path / "turnkeeper/gateway.json").exists()


async def test_hanging_up_drains_even_when_it_comes_twice(tmp_path):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    try:
        with MockProvider() as provider:
            provider.script(Say("All of it.", hold=(go_on := threading.Event())))
            async with started(tmp_path, provider.config()) as (process, peer):
                await peer.send("hi")
                process.send_signal(signal.SIGHUP)
                await peer.until(lambda frame: frame.get("event") == "shutdown")
                process.send_signal(signal.SIGHUP)
                await peer.call("health")
                go_on.set()
                assert text_of((await peer.ended())["message"]) == "All of it."
                assert await peer.close_code() == 1012
                await peer.stream.aclose()
                assert await process.wait() == 0
    finally:
        signal.signal(signal.SIGHUP, inherited)


async def test_a_second_signal_does_not_wait_for_the_reply(tmp_path):
    with MockProvider() as provider:
        provider.script(Say("Never all.", hold=threading.Event()))
        async with started(tmp_path, provider.config()) as (process, peer):
            await peer.send("hi")
            process.send_signal(signal.SIGINT)
            await peer.until(lambda frame: frame.get("event") == "shutdown")
            process.send_signal(signal.SIGINT)
            assert await peer.close_code() == 1006  # A drain that ran out would say goodbye.
            assert await process.wait() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the table's size")
async def test_its_table_of_descriptors_has_room_for_a_crowd_from_the_start(tmp_path):
    async with started(tmp_path, {"agents": {"defaults": {"model": "nope/x"}}}) as (process, _):
        status = await trio.Path(f"/proc/{process.pid}/status").read_text()
        limit, _ = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
    assert int(status.partition("FDSize:")[2].split()[0]) >= min(limit, 65_536)


async def test_it_serves_without_a_model_that_can_be_called(tmp_path):
    async with started(tmp_path, {"agents": {"defaults": {"model": "nope/x"}}}) as (_, peer):
        assert "unknown provider" in (await peer.turn("hi"))["errorMessage"]
        assert (await peer.call("sessions.list"))["count"] == 1


def test_a_port_in_use_is_one_line_and_touches_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = command(tmp_path / "state", taken.getsockname()[1])
        done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert "already in use" in done.stderr
    assert done.stderr.count("\n") == 1
    assert not (tmp_path / "state").exists()
