"""Clients that pick a gateway at random for every request, and the model that answers them."""

import json
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

import trio
from trio_websocket import ConnectionClosed

from tests.cluster.machines import TOKEN
from tests.mock_provider import Say, last_user_text
from turnkeeper import UnavailableError, jsontext
from turnkeeper.client.link import Dialling, open_link
from turnkeeper.protocol.frames import request
from turnkeeper.testing.chaos.checker.transcripts import text_of

PATIENCE_SECONDS = 2
"""Then a client takes its request to another gateway, though the first may yet act on it."""


@dataclass
class Sent:
    key: str
    run_id: str
    text: str
    endings: set = field(default_factory=set)
    """The state and the text of each last event, from any gateway."""
    ended: trio.Event = field(default_factory=trio.Event)


class Model:
    """It streams, pauses and ends. It does not end a reply to the gateway that is `held`."""

    def __init__(self):
        self.held = None
        self.calls = []
        """The gateway and the message of each."""

    def __call__(self, body):
        gateway, text, due = body["model"], last_user_text(body), time.monotonic() + 0.3
        self.calls.append((gateway, text))
        model = self

        class Hold:
            def wait(self, seconds):
                time.sleep(seconds)
                return time.monotonic() > due and model.held != gateway

        return Say(f"{gateway} call {len(self.calls)} answers {text}", hold=Hold())


class Line:
    """A connection to one gateway, made again whenever it is lost. It repeats no request."""

    def __init__(self, gateway, on_chat):
        self.gateway, self._on_chat = gateway, on_chat
        self._link, self._ids, self._waiting = None, count(), {}

    async def serve(self):
        dialling = Dialling(
            url=f"ws://127.0.0.1:{self.gateway.port}",
            auth={"token": TOKEN},
            scopes=["operator.admin"],
            caps=[],
            tls=None,
            timeout_seconds=30,
            reconnect_seconds=0,
        )
        while True:
            with suppress(UnavailableError):
                async with open_link(dialling) as self._link:
                    await self._read()
            self._link = None
            await trio.sleep(0.2)

    async def ask(self, method, params, seconds=PATIENCE_SECONDS):
        """The response, or `None` if there is none in time."""
        answered, answers, request_id = trio.Event(), [None], str(next(self._ids))
        self._waiting[request_id] = lambda frame: (answers.append(frame), answered.set())
        with trio.move_on_after(seconds):
            try:
                if self._link:
                    await self._link.send(request(request_id, method, params))
                    await answered.wait()
            except ConnectionClosed:
                pass
        del self._waiting[request_id]
        return answers[-1]

    async def _read(self):
        while True:
            frame = json.loads(jsontext.encode(await self._link.receive()))
            if frame.get("id") in self._waiting:
                self._waiting[frame["id"]](frame)
            elif frame.get("event") == "chat":
                self._on_chat(self.gateway, frame["payload"])


class Clients:
    def __init__(self, gateways, seed):
        self.lines = {gateway: Line(gateway, self._hear) for gateway in gateways}
        self.random = random.Random(seed)
        self.sent = {}
        """By run id, in the order of sending. A session's next waits for the last one's answer."""
        self.categories = defaultdict(lambda: {None})
        """What each session's category may be by now."""
        self.refusals = []
        self.counts = Counter()
        self.stopping = False

    async def converse(self, key):
        unanswered = set()
        while not self.stopping:
            burst = [await self.send(key) for _ in range(self.random.randint(1, 3))]
            if self.random.random() < 0.5:
                category = f"c{len(self.sent)}"
                answer = await self._ask("sessions.patch", {"key": key, "category": category})
                if answer and answer["ok"]:
                    self.categories[key] = {category, *unanswered}
                else:
                    unanswered.add(category)
                    self.categories[key].add(category)
            for sent in burst:
                await self.see_out(sent)

    async def send(self, key):
        sent = self.new_message(key)
        await self.until_acknowledged(sent)
        return sent

    def new_message(self, key):
        run_id = f"m{len(self.sent)}"
        return self.sent.setdefault(run_id, Sent(key, run_id, f"[{run_id}]"))

    async def until_acknowledged(self, sent):
        while not ((answer := await self._ask("chat.send", params_of(sent))) and answer["ok"]):
            self.counts["sends repeated"] += 1
            await trio.sleep(0.1)

    async def see_out(self, sent):
        """Sending it again is how a client that has lost its connection learns the outcome."""
        while not sent.ended.is_set():
            with trio.move_on_after(2 * PATIENCE_SECONDS):
                return await sent.ended.wait()
            await self.until_acknowledged(sent)
        return None

    async def _ask(self, method, params):
        answer = await self.random.choice([*self.lines.values()]).ask(method, params)
        if answer and not answer["ok"]:
            self.refusals.append(answer["error"])
        return answer

    def _hear(self, gateway, event):
        if not (sent := self.sent.get(event["runId"])):
            return
        text = text_of(event.get("message") or {})
        if event["state"] != "delta":
            sent.endings.add((event["state"], text))
            sent.ended.set()
        elif not text.startswith(gateway.name):
            self.counts["deltas that crossed nodes"] += 1


def params_of(sent):
    return {"sessionKey": sent.key, "message": sent.text, "idempotencyKey": sent.run_id}
