"""Running OpenClaw and Turnkeeper as processes, with nothing of the developer's environment."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

TOKEN = "test-token"
PATIENCE_SECONDS = 120
OLD, NEW = "oc7", "oc9"

_SWITCHES = (
    "OPENCLAW_DISABLE_BONJOUR",
    "OPENCLAW_NO_AUTO_UPDATE",
    "OPENCLAW_NO_RESPAWN",
    "OPENCLAW_OFFLINE",
    "OPENCLAW_SKIP_BROWSER_CONTROL_SERVER",
    "OPENCLAW_SKIP_CANVAS_HOST",
    "OPENCLAW_SKIP_CHANNELS",
    "OPENCLAW_SKIP_GMAIL_WATCHER",
    "DO_NOT_TRACK",
)


def require_loopback_only():
    links = json.loads(subprocess.check_output(["ip", "-json", "link", "show", "up"]))
    names = [link["ifname"] for link in links if link]
    if names != ["lo"]:
        pytest.fail(
            f"OpenClaw runs only where loopback is the one interface, and here there are {names}. "
            "tools/openclaw.sh has the command.",
            pytrace=False,
        )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, explain=str):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)
    return result


class Home:
    """A home folder with an OpenClaw state directory, whose gateway is on `port`."""

    def __init__(self, installed, path, port, release=OLD, config=None):
        self.installed, self.path, self.port, self.release = installed, path, port, release
        self.state = path / ".openclaw"
        self.url = f"ws://127.0.0.1:{port}"
        self._requests = path / "requests.jsonl"
        for folder in (self.state / "workspace", path / "tmp"):
            folder.mkdir(parents=True)
        settings = {
            "gateway": {"mode": "local", "port": port, "auth": {"mode": "token", "token": TOKEN}},
            "update": {"checkOnStart": False, "auto": {"enabled": False}},
            "discovery": {"mdns": {"mode": "off"}},
            "logging": {"file": str(path / "openclaw.log")},
            "plugins": {"enabled": False},
            **(config or {}),
        }
        lookups = "pricing" if release == OLD else "catalogRefresh"
        settings["models"] = {**settings.get("models", {}), lookups: {"enabled": False}}
        if release == NEW:
            settings["telemetry"] = {"enabled": False}
        (self.state / "openclaw.json").write_text(json.dumps(settings))
        self.environ = {
            "PATH": f"{installed}/node/bin:{os.defpath}",
            "HOME": str(path),
            "TMPDIR": str(path / "tmp"),
            "TZ": "UTC",
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "OPENCLAW_STATE_DIR": str(self.state),
            "OPENCLAW_TELEMETRY": "0",
            # `status` looks for a newer version whatever the config says.
            "OPENCLAW_UPDATE_PACKAGE_SPEC": "openclaw",
            "NPM_CONFIG_REGISTRY": f"http://127.0.0.1:{free_port()}/",
            "NODE_COMPILE_CACHE": str(installed / "compile-cache"),
            "REQUESTS": str(self._requests),
            **dict.fromkeys(_SWITCHES, "1"),
        }

    def node(self, *arguments):
        require_loopback_only()
        return [str(self.installed / "node/bin/node"), *map(str, arguments)]

    def openclaw(self, *arguments):
        script = self.installed / self.release / "node_modules/openclaw/openclaw.mjs"
        return self.node(script, *arguments)

    def turnkeeper(self, *arguments):
        return [sys.executable, str(Path(__file__).with_name("recording.py")), *arguments]

    def run(self, command):
        """What it printed. It must succeed."""
        done = subprocess.run(
            command,
            env=self.environ,
            cwd=self.path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def serving(self, command):
        """Yields the gateway's process, and stops it cleanly unless it was killed."""
        output = self.path / "gateway.out"
        with output.open("a") as file:
            process = subprocess.Popen(
                command,
                env=self.environ,
                cwd=self.path,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

        def is_ready():
            assert process.poll() is None, output.read_text()
            return self._answers("/readyz")

        try:
            wait_for(is_ready, output.read_text)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            finally:
                process.kill()

    def requests(self):
        """What Turnkeeper's gateway has answered so far."""
        text = self._requests.read_text() if self._requests.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def _answers(self, path):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        with closing(connection), suppress(OSError):
            connection.request("GET", path)
            return connection.getresponse().status == 200
        return False
