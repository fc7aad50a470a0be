"""The processes of a trial, and the wire between each gateway and the database."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import trio

TOKEN = "cluster-trial"
PASSWORD = "in-no-log"
SCRIPT = Path(__file__).parents[2] / "tools/postgres.sh"


class Server:
    def __init__(self, folder):
        self._folder = folder
        self.url = None

    async def start(self):
        done = await trio.run_process([SCRIPT, "start", self._folder], capture_stdout=True)
        self.url = done.stdout.decode().strip()

    async def crash(self):
        if await trio.Path(self._folder, "postmaster.pid").exists():
            await trio.run_process([SCRIPT, "stop", self._folder, "immediate"])


class Pooler:
    """PgBouncer in transaction mode."""

    def __init__(self, folder, server):
        self._folder, self._server = folder, server
        self.url = None

    async def start(self):
        words = [SCRIPT, "pool", self._folder, self._server.url]
        self.url = (await trio.run_process(words, capture_stdout=True)).stdout.decode().strip()

    async def kill(self):
        await trio.run_process([SCRIPT, "unpool", self._folder])


class Proxy:
    """While it is cut it passes nothing and closes nothing. What waited arrives late."""

    def __init__(self, url):
        self._target = urlsplit(url).port
        self._open = trio.Event()
        self._open.set()

    async def serve(self, task_status):
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        port = listener.socket.getsockname()[1]
        self.url = f"postgresql://turnkeeper:{PASSWORD}@127.0.0.1:{port}/postgres"
        await trio.serve_listeners(self._pass_on, [listener], task_status=task_status)

    def cut(self):
        self._open = trio.Event()

    def mend(self):
        self._open.set()

    async def _pass_on(self, near):
        async def pump(source, target):
            with suppress(trio.BrokenResourceError):
                async for data in source:
                    await self._open.wait()
                    await target.send_all(data)
            await self._open.wait()
            nursery.cancel_scope.cancel()

        await self._open.wait()
        try:
            far = await trio.open_tcp_stream("127.0.0.1", self._target)
        except OSError:
            return
        async with far, trio.open_nursery() as nursery:
            nursery.start_soon(pump, near, far)
            nursery.start_soon(pump, far, near)


class Gateway:
    """Its model has its name, so every reply says which gateway asked for it.

    `proxy` leads to its `storage.url`, and `direct_proxy` to its `storage.directUrl`.
    """

    def __init__(self, name, folder, provider, proxy, direct_proxy=None):
        self.name, self.proxy, self._state = name, proxy, folder / name
        self.proxies = [proxy, direct_proxy] if direct_proxy else [proxy]
        self.log = folder / f"{name}.log"
        self.process = None
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._state.mkdir()
        (self._state / "openclaw.json").write_text(json.dumps(provider.config(id=name)))
        storage = {"directUrl": direct_proxy.url} if direct_proxy else {}
        settings = {"session": {"reset": {"mode": "off"}}, "storage": storage}
        (self._state / "turnkeeper.json").write_text(json.dumps(settings))

    async def start(self):
        words = ["gateway", "--port", str(self.port), "--database", self.proxy.url]
        environment = {
            "PATH": os.defpath,
            "HOME": str(self._state),
            "OPENCLAW_STATE_DIR": str(self._state),
            "OPENCLAW_GATEWAY_TOKEN": TOKEN,
        }
        with self.log.open("ab") as log:
            self.process = await trio.lowlevel.open_process(
                [sys.executable, "-m", "turnkeeper", *words],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        await self.until_readyz(200)

    async def stop(self, number=signal.SIGKILL):
        if self.process:
            self.process.send_signal(number)
            return await self.process.wait()
        return None

    async def until_readyz(self, status):
        with trio.move_on_after(60):
            while self.process.returncode is None:
                with suppress(OSError, trio.BrokenResourceError):
                    async with await trio.open_tcp_stream("127.0.0.1", self.port) as stream:
                        await stream.send_all(b"GET /readyz HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
                        if (await stream.receive_some()).startswith(b"HTTP/1.1 %d" % status):
                            return
                await trio.sleep(0.1)
        raise AssertionError(f"/readyz of {self.name} never said {status}:\n{self.log.read_text()}")
