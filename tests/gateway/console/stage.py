"""A real gateway in a thread, and a real Chromium to point at it."""

import json
import os
import shutil
import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import trio

from tests.world import World, path_of
from turnkeeper import open_runtime
from turnkeeper.server.server import open_gateway
from turnkeeper.testing import ScriptedModel
from turnkeeper.transcript.entries import iso_time

TOKEN = "a token+with/odd=characters"
TOKEN_IN_LINK = "a+token%2Bwith%2Fodd%3Dcharacters"

SAID = "#messages article:not(.waiting, .live) > .text"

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

    def send(self, key, text, **options):
        """As `say`, without waiting for the reply."""
        return self.on(key, lambda session: session.send(text, **options))

    def row(self, key):
        info = self.on(key, lambda session: session.info())
        return info and info.row

    def call(self, method, **params):
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        request = Request(f"{self.url}rpc/{method}", json.dumps(params).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=20) as response:
            return json.load(response)["payload"]

    def end_user(self, name):
        """The secret and the id of a token for the sessions `web:<name>:*`."""
        made = self.call("tokens.create", sessions=f"web:{name}:*", sender={"id": name})
        return made["secret"], made["token"]["id"]

    def link_for(self, secret, key=""):
        return f"{self.url}#token={quote(secret)}&session={key}"

    def lock(self, key):
        """Take the session's write lock in the name of another live process."""
        lock = Path(f"{self.on(key, path_of)}.lock")
        now = iso_time(int(time.time() * 1000))
        lock.write_text(json.dumps({"pid": os.getppid(), "createdAt": now}))
        return lock

    def compacted(self, key="main", summary="They like trains."):
        for number in range(3):
            self.say(key, f"message {number} " + "word " * 200)
        self.model.script.append(summary)
        self.on(key, lambda session: session.compact())
        self.say(key, "afterwards")


def seed(state, *args, **row):
    """Write a session before its gateway starts, as `World.seed` does."""

    async def write():
        World(state).seed(*args, **row)

    trio.run(write)


def enter(page, link):
    page.goto(link)
    page.wait_for_selector("#draft")
    page.wait_for_selector("#blank:has-text('load')", state="hidden")


def send(page, text):
    page.fill("#draft", text)
    page.click("#send")


def choose(page, action):
    """Use the open chat's menu."""
    page.click("#more")
    page.locator("#menu").get_by_role("button", name=action, exact=True).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def item(page, title):
    """A session in the list."""
    return page.locator("#sessions a").filter(has=page.get_by_text(title, exact=True))
