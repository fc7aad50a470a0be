"""Runs the command in this process, beside a gateway in a thread if a test wants one."""

import json
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

import trio
from click.testing import CliRunner

from turnkeeper import open_runtime
from turnkeeper.cli import main
from turnkeeper.server.server import open_gateway

MAIN = "agent:main:main"


class Shell:
    def __init__(self, state, provider):
        self.state, self.provider = state, provider
        self.folder = state / "agents/main/sessions"
        self.store = self.folder / "sessions.json"
        state.mkdir()
        self.configure()

    def configure(self, **sections):
        config = self.provider.config()
        config["agents"]["list"] = [{"id": "main", "default": True}, {"id": "ops"}]
        config["session"] = {"reset": {"mode": "daily"}}
        (self.state / "openclaw.json").write_text(json.dumps(config | sections))

    def __call__(self, *words, code=0, stdin=None):
        words = ["--state-dir", *map(str, (self.state, *words))]
        result = CliRunner().invoke(main, words, input=stdin, catch_exceptions=False, color=True)
        assert result.exit_code == code, result.output
        return result

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options).stdout)

    def write_rows(self, rows, agent="main"):
        store = self.state / f"agents/{agent}/sessions/sessions.json"
        store.parent.mkdir(parents=True, exist_ok=True)
        rows = {key: {"sessionId": f"s{n}", **row} for n, (key, row) in enumerate(rows.items())}
        store.write_text(json.dumps(rows))

    def keys(self, *words):
        return [row["key"] for row in self.json("sessions", *words)["sessions"]]

    def files(self):
        return {path: path.read_bytes() for path in self.state.rglob("*") if path.is_file()}

    @contextmanager
    def gateway(self, port=0):
        """Yields its URL."""
        started, stop = Future(), trio.Event()

        async def serve():
            async with (
                open_runtime(self.state, drain_seconds=0) as runtime,
                open_gateway(runtime, port=port) as gateway,
            ):
                started.set_result((gateway.url, trio.lowlevel.current_trio_token()))
                await stop.wait()

        with ThreadPoolExecutor(1) as thread:
            serving = thread.submit(trio.run, serve)
            wait([started, serving], return_when=FIRST_COMPLETED)
            url, token = started.result() if started.done() else serving.result()
            try:
                yield url
            finally:
                token.run_sync_soon(stop.set)
                serving.result()
