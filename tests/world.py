"""One state directory that tests open runtimes on, again and again."""

import json
import shutil
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path

import trio

import turnkeeper
from turnkeeper.testing import FakeClock, InlineDisk, ScriptedModel

MAIN = "agent:main:main"
in_a_thread = trio.to_thread.run_sync  # The real one, which mock time replaces.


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

    @asynccontextmanager
    async def open_and_kill(self, config=None, **options):
        """The files are left as they were at the end of the block, as by `kill -9`."""
        frozen = self.state.with_name("frozen")
        async with self.open(config, drain_seconds=0, **options) as runtime:
            yield runtime
            shutil.copytree(self.state, frozen, symlinks=True)
        shutil.rmtree(self.state)
        frozen.rename(self.state)

    def seed(self, entries, key=MAIN, **row):
        """Write a transcript, of entries or raw lines, and a store that names it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        header = {
            "type": "session",
            "version": 3,
            "id": "seeded",
            "timestamp": "2027-01-02T11:00:00Z",
        }
        raw = [
            e if isinstance(e, bytes) else json.dumps(e).encode() + b"\n"
            for e in [header, *entries]
        ]
        (path := self.folder / "seeded.jsonl").write_bytes(b"".join(raw))
        fields = {"sessionId": "seeded", "updatedAt": self.clock.now_ms(), **row}
        self.store.write_text(json.dumps({key: fields}))
        return path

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
    """Of a transcript in a database, this is a copy as it is now."""
    row, storage = await row_of(session), session._storage
    if (path := Path(row.session_file)).is_absolute():
        return path
    from tests.storage.postgres.databases import copy_out

    return await copy_out(storage, storage.layout.transcript(session.key, row))


async def hang(request):
    await trio.sleep_forever()


async def until(condition):
    with trio.fail_after(600):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


def lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n") if line]


def entry(entry_id, parent_id, role, content, **fields):
    message = {"role": role, "content": content, **fields}
    return {"type": "message", "id": entry_id, "parentId": parent_id, "message": message}


def exchange(count, pad=""):
    """`count` alternating messages, each of which says its own id."""
    return [
        entry(f"m{n}", f"m{n - 1}" if n else None, ("user", "assistant")[n % 2], f"m{n}{pad}")
        for n in range(count)
    ]


def defaults(**settings):
    return {"agents": {"defaults": settings}}
