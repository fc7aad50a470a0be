"""A real gateway in a thread, and a real Chromium to point at it."""

import shutil
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

import trio

from turnkeeper import open_runtime
from turnkeeper.server.server import open_gateway
from turnkeeper.testing import ScriptedModel

TOKEN = "a token+with/odd=characters"
TOKEN_IN_LINK = "a+token%2Bwith%2Fodd%3Dcharacters"

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@contextmanager
def open_chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=_QUIET)
        yield browser
        browser.close()


class Stage:
    def __init__(self, state, model=None, config=None, **options):
        self.state, self.model, self.port = state, model or ScriptedModel(), 0
        self._options = {"config": {"gateway": {"auth": {"token": TOKEN}}, **(config or {})}}
        self._options |= {"models": [self.model], "drain_seconds": 0, **options}
        self._serving = ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    @property
    def link(self):
        return f"{self.url}#token={TOKEN_IN_LINK}"

    def start(self):
        started, stop = Future(), trio.Event()

        async def serve():
            async with (
                open_runtime(self.state, **self._options) as self.runtime,
                open_gateway(self.runtime, port=self.port) as gateway,
            ):
                self.port = gateway.port
                started.set_result(trio.lowlevel.current_trio_token())
                await stop.wait()

        served = self._serving.enter_context(ThreadPoolExecutor(1)).submit(trio.run, serve)
        wait([started, served], return_when=FIRST_COMPLETED)
        self._token = started.result() if started.done() else served.result()
        self._serving.callback(served.result)
        self._serving.callback(self._token.run_sync_soon, stop.set)

    def stop(self):
        self._serving.close()

    def on(self, key, step):
        """Await `step(session)` on the gateway's loop."""

        async def take():
            return await step(self.runtime.session(key))

        return trio.from_thread.run(take, trio_token=self._token)

    def say(self, key, text, **options):
        async def step(session):
            return await (await session.send(text, **options)).reply()

        return self.on(key, step)
