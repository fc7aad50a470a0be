"""One state directory that tests open runtimes on, again and again."""

import json
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path

import trio

import turnkeeper
from turnkeeper.testing import FakeClock, InlineDisk, ScriptedModel

MAIN = "agent:main:main"


class World:
    def __init__(self, state):
        self.state = state
        self.folder = state / "agents/main/sessions"
        self.store = self.folder / "sessions.json"
        self.model = ScriptedModel()
        self.events = []

    @cached_property
    def clock(self):
        return FakeClock()

    @asynccontextmanager
    async def open(self, config=None, **options):
        options = {"models": [self.model], "disk": InlineDisk(), "clock": self.clock, **options}
        async with turnkeeper.open_runtime(self.state, config=config, **options) as runtime:
            with runtime.listen(self.events.append):
                yield runtime

    def of_type(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def rows(self):
        return json.loads(self.store.read_bytes())

    def locks(self):
        return list(self.state.rglob("*.jsonl.lock"))

    def sent(self, number=-1):
        """The texts of one request."""
        return [message.text for message in self.model.requests[number].messages]


async def say(session, text, **options):
    return (await (await session.send(text, **options)).reply()).text


async def texts(session):
    return [message.text for message in (await session.history(limit=10_000)).messages]


async def row_of(session):
    return (await session.info()).row


async def path_of(session):
    return Path((await row_of(session)).session_file)


async def hang(request):
    await trio.sleep_forever()


async def until(condition):
    with trio.fail_after(600):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n") if line]


def defaults(**settings):
    return {"agents": {"defaults": settings}}
