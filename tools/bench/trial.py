"""One workload on one target: its scratch folder, its processes and its figures."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from websockets.exceptions import WebSocketException

from tools.bench import realistic
from tools.bench.client import Client
from tools.bench.model import AUTHORITY
from tools.bench.script import Script, WrongAnswerError
from tools.bench.state import Past, seed, write_config

ROOT = Path(__file__).parents[2]
QUICK_DIVISOR = 50

_OPENCLAW_SWITCHES = (
    *("DISABLE_BONJOUR", "NO_AUTO_UPDATE", "NO_RESPAWN", "OFFLINE", "SKIP_BROWSER_CONTROL_SERVER"),
    *("SKIP_CANVAS_HOST", "SKIP_CHANNELS", "SKIP_CRON", "SKIP_GMAIL_WATCHER"),
)


def openclaw_package(folder: Path, target: str) -> Path:
    return folder / f"oc{target[-1]}/node_modules/openclaw"


def python_module(name: str, python: object = sys.executable) -> list[str]:
    return [str(python), "-m", f"tools.bench.{name}"]


@dataclass(frozen=True)
class Bench:
    """What all trials of a run share."""

    scratch: Path
    openclaw: Path
    model_url: str
    model_tls_url: str
    seconds: float
    quick: bool
    realistic_sessions: int = realistic.SESSIONS


@dataclass
class Trial:
    bench: Bench
    target: str
    folder: Path
    app: str = ""
    """The name in `app.py` that Turnkeeper's gateway loads. OpenClaw has its own tools."""
    figures: list[tuple[str, str, float]] = field(default_factory=list)
    start_seconds: float = 0
    """From the last gateway's launch to its `hello-ok`."""
    _processes: list[subprocess.Popen[bytes]] = field(default_factory=list)
    clients: list[Client] = field(default_factory=list)
    port: int = 0
    gateway_pid: int = 0
    _states: int = 0

    @property
    def state(self) -> Path:
        return self.folder / f"state-{self._states}"

    @property
    def is_ours(self) -> bool:
        return self.target.startswith("turnkeeper")

    def size(self, full: int) -> int:
        return max(full // QUICK_DIVISOR, 1) if self.bench.quick else full

    def record(self, name: str, value: float, unit: str) -> None:
        self.figures.append((name, unit, value))

    async def prepare(self, pasts: Iterable[Past] = (), url: str = "", **config: Any) -> None:
        """Stop whatever runs, and make a new state directory."""
        self.kill()
        self._states += 1
        write_config(self.state, self.target, url or self.bench.model_url, **config)
        if pasts:
            seed(self.state, pasts)
            if self.target == "openclaw-9":  # It keeps sessions in SQLite.
                flags = ("--session-sqlite", "import", "--session-sqlite-all-agents")
                await self.run(*self.command, "doctor", *flags)

    @property
    def command(self) -> list[str]:
        if self.is_ours:
            return [str(Path(sys.executable).with_name("turnkeeper"))]
        package = openclaw_package(self.bench.openclaw, self.target)
        return [str(self.bench.openclaw / "node/bin/node"), str(package / "openclaw.mjs")]

    async def run(self, *command: str) -> bytes:
        """Run a program to its end, and return its output."""
        process = self._spawn(command, capture=True)
        output, _ = await asyncio.to_thread(process.communicate)
        if process.returncode:
            raise RuntimeError(f"Exit code {process.returncode}: {output[:800]!r}")
        return output

    async def start(self, command: Sequence[str] = ()) -> Client:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]
        began, refusal = time.monotonic(), None
        options = ["--port", str(self.port)]
        if self.app and self.is_ours:
            options += ["--app", f"tools.bench.app:{self.app}"]
        process = self._spawn([*(command or self.command), "gateway", *options])
        self.gateway_pid = process.pid
        while process.poll() is None and time.monotonic() - began < 180:
            try:
                client = await self.connect()
            except (OSError, WebSocketException, WrongAnswerError) as error:
                refusal = error
                await asyncio.sleep(max(0.005, (time.monotonic() - began) / 100))
            else:
                self.start_seconds = time.monotonic() - began
                return client
        raise RuntimeError(f"The gateway did not start: {refusal!r}")

    async def start_warm(self, command: Sequence[str] = ()) -> Client:
        """Start, and get lazy imports and other first-time work out of the way."""
        client = await self.start(command)
        for number in range(3):
            await client.turn("warm", Script(f"warm.{number}", number))
        await self.settle()
        return client

    async def connect(self, *, scoped: bool = False) -> Client:
        client = await Client.open(self.port, scoped=scoped)
        client.waits_for_runs = self.target == "openclaw-7"
        self.clients.append(client)
        return client

    async def settle(self) -> None:
        """Wait, at most ten seconds, for the gateway to fall idle."""
        for _ in range(1 if self.bench.quick else 20):
            before = self.cpu_seconds()
            await asyncio.sleep(0.5)
            if self.cpu_seconds() - before < 0.05:
                return

    def cpu_seconds(self) -> float:
        return sum(sum(times[:4]) for times in self._ask_tree("cpu_times"))

    def memory_mb(self) -> float:
        return float(sum(info.rss for info in self._ask_tree("memory_info"))) / 1e6

    async def stop(self) -> None:
        """Let the gateway shut down by itself, as it would before a restart."""
        self._processes[-1].terminate()
        await asyncio.to_thread(self._processes[-1].wait)
        self.kill()

    def kill(self) -> None:
        self._ask_tree("kill")
        while self._processes:
            self._processes.pop().wait()
        while self.clients:
            self.clients.pop().close()

    def log_tail(self) -> str:
        log = self.folder / "output.log"
        return log.read_text(errors="replace")[-1500:] if log.exists() else ""

    def _ask_tree(self, method: str) -> list[Any]:
        """Call a method of psutil's on each process that we started, and on their children."""
        answers = []
        for root in (psutil.Process(p.pid) for p in self._processes if p.poll() is None):
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    answers.append(getattr(process, method)())
        return answers

    def _spawn(self, command: Sequence[str], capture: bool = False) -> subprocess.Popen[bytes]:
        temporary = self.bench.scratch / self.target  # Node's compile cache outlives a trial.
        temporary.mkdir(exist_ok=True)
        environ = {
            "PATH": f"{self.bench.openclaw}/node/bin:{os.defpath}",
            "HOME": str(self.folder),
            "TMPDIR": str(temporary),
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(ROOT),
            "SSL_CERT_FILE": str(self.bench.scratch / AUTHORITY),
            "DO_NOT_TRACK": "1",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
            "PYDANTIC_AI_NO_BANNER": "1",
            "PYDANTIC_AI_NO_VERSION_CHECK": "1",
            "OPENCLAW_STATE_DIR": str(self.state),
            "OPENCLAW_TELEMETRY": "0",
            "OPENCLAW_TRAJECTORY": "0",
        } | {f"OPENCLAW_{switch}": "1" for switch in _OPENCLAW_SWITCHES}
        with open(self.folder / "output.log", "ab") as log:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE if capture else log,
                stderr=log,
            )
        self._processes.append(process)
        return process
