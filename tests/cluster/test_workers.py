"""`uvicorn --workers 2` with the mounted app, as docs/http.md describes it."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

import httpx2
import pytest

from tests.examples.waiting import PATIENCE_SECONDS, is_listening, until
from tests.http.programs import Server
from tests.http.web import chat_post
from tests.mock_provider import MockProvider, Say

pytestmark = pytest.mark.postgres

APP = """
import asyncio
import os
from contextlib import asynccontextmanager
from fastapi import FastAPI
import turnkeeper

async def adapt(deliveries):
    async for delivery in deliveries:
        hangs = delivery.text == "re: stuck" and os.path.exists("stuck")
        with open("posted", "a") as posted:
            posted.write(f"{os.getpid()} {delivery.text}\\n")
        if hangs:
            await asyncio.sleep(3600)
        await deliveries.confirm(delivery)

@asynccontextmanager
async def lifespan(app):
    async with turnkeeper.open_runtime(
        database=os.environ.get("DATABASE_URL"), config={"agents": {"list": [{"id": "shop"}]}}
    ) as runtime:
        app.mount("/bot", turnkeeper.asgi_app(runtime, identify=lambda scope: "ann"))
        app.state.runtime = runtime
        adapter = asyncio.create_task(adapt(runtime.deliveries("sms")))
        yield
        adapter.cancel()

app = FastAPI(lifespan=lifespan)
app.get("/pid")(lambda: os.getpid())

@app.post("/sms")
async def receive(text: str):
    await (await app.state.runtime.route(turnkeeper.Inbound("sms", "ann")).send(text)).reply()
"""


@pytest.fixture
def provider():
    with MockProvider() as provider:
        (state := Path(os.environ["OPENCLAW_STATE_DIR"])).mkdir()
        (state / "openclaw.json").write_text(json.dumps(provider.config()))
        yield provider


@contextmanager
def uvicorn(folder, **environment):
    """Gives the process, its port and its log."""
    (folder / "app.py").write_text(APP)
    port, log = Server().port, folder / "log"
    words = ["app:app", "--workers", "2", "--port", str(port), "--no-access-log"]
    patient = ["--timeout-keep-alive", "600", "--timeout-worker-healthcheck", "15"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-B", "-m", "uvicorn", *words, *patient],
            cwd=folder,
            env=os.environ | environment,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process, port, log
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def connect_to_each_worker(stack, port):
    """A kept connection stays with the worker that accepted it."""
    clients, limits = {}, httpx2.Limits(keepalive_expiry=None)

    def have_both():
        url = f"http://127.0.0.1:{port}"
        client = stack.enter_context(
            httpx2.Client(base_url=url, timeout=PATIENCE_SECONDS, limits=limits, verify=False)
        )
        if clients.setdefault(client.get("/pid").json(), client) is not client:
            client.close()
        return len(clients) == 2

    until(lambda: is_listening(port))
    until(have_both)
    return clients


def test_workers_share_chats_and_replies_and_one_finishes_the_work_of_another_that_is_killed(
    provider, database, tmp_path
):
    def posted():
        return [line.split(" re: ") for line in (tmp_path / "posted").read_text().splitlines()]

    for name in ("posted", "stuck"):
        (tmp_path / name).touch()
    with uvicorn(tmp_path, DATABASE_URL=database) as (process, port, log), ExitStack() as stack:
        until(lambda: log.read_text().count("startup complete") == 2)
        clients = connect_to_each_worker(stack, port)
        for _ in range(2):
            for client in clients.values():
                stream = client.post("/bot/api/chat", json=chat_post("Hello")).text
                assert "".join(re.findall(r'"delta":"(.*?)"', stream)) == "re: Hello"
        assert len(provider.requests) == 1

        for text, client in zip(["one", "two", "stuck", "last"], cycle(clients.values())):
            client.post("/sms", params={"text": text}).raise_for_status()
        until(lambda: len(posted()) >= 3)
        (tmp_path / "stuck").unlink()
        first, (second,) = clients.pop(pid := int(posted()[2][0])), clients.values()

        provider.script(Say("Thinking", hold=threading.Event()), "It is done.")
        with first.stream("POST", "/bot/api/chat", json=chat_post("Slowly", "m2")) as response:
            assert any('"text-delta"' in line for line in response.iter_lines())
        with second.stream("GET", "/bot/api/chat/c1/stream") as resumed:
            os.kill(pid, signal.SIGKILL)
            assert '"finish"' in resumed.read().decode()
        messages = second.get("/bot/api/chat/c1").json()["messages"]
        texts = [part["text"] for each in messages for part in each["parts"] if "text" in part]
        assert texts == ["Hello", "re: Hello", "Slowly", "It is done."]
        until(lambda: len(posted()) >= 5)
        assert [text for _, text in posted()] == ["one", "two", "stuck", "stuck", "last"]

        until(lambda: log.read_text().count("startup complete") == 3)
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0
    assert [line for line in log.read_text().splitlines() if not line.startswith("INFO")] == []


def test_a_second_worker_on_a_state_directory_fails_and_says_what_to_do(provider, tmp_path):
    with uvicorn(tmp_path) as (_, _, log):
        until(lambda: "startup failed" in log.read_text())
    assert "run one worker, or give them all a PostgreSQL database" in log.read_text()
