"""The session that `chat` talks to: on the state directory's gateway, or else in this process."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import msgspec

from turnkeeper.cli.approvals import Approvals
from turnkeeper.cli.apps import Program
from turnkeeper.cli.attaching import attach
from turnkeeper.client import Client, Event, Message
from turnkeeper.runtime.handles.pending import PendingRun
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.services import events
from turnkeeper.sessions.keys import agent_of
from turnkeeper.tasks import open_services

RECALLED_MESSAGES = 100
RECONNECT_SECONDS = 60
DRAIN_SECONDS = 1

COMPACTING = "Compacting the conversation…"

Remark = Callable[[str], None]


class Said(NamedTuple):
    role: str
    text: str


class OutageWatch:
    """Whether the session's first run is parked. Every run behind that one waits too."""

    def __init__(self, remark: Remark) -> None:
        self._remark = remark
        self._run_id: str | None = None
        self.cause = ""

    def park(self, run_id: str, cause: str) -> None:
        if self._run_id is None:
            self._remark(f"Waiting for the model. {cause}")
        self._run_id, self.cause = run_id, cause

    def clear(self, run_id: str) -> None:
        """The run has resumed or ended."""
        if self._run_id == run_id:
            self._run_id = None

    @property
    def is_parked(self) -> bool:
        return self._run_id is not None


class Conversation(NamedTuple):
    send: Callable[[str], Awaitable[Run]]
    pending: Callable[[], Awaitable[Sequence[PendingRun]]]
    """The session's runs that have not ended, with how each is getting on."""
    earlier: Sequence[Said]
    unfinished: Sequence[Run]
    """The runs that were under way, or were resumed, when it was opened."""
    outage: OutageWatch
    where: str
    approvals: Approvals


@asynccontextmanager
async def open_conversation(
    program: Program, key: str, remark: Remark
) -> AsyncIterator[Conversation]:
    """`remark` is told of notices, compactions and outages for as long as the block lasts."""
    async with attach(program.config, RECONNECT_SECONDS) as client:
        opening = _attached(client, key, remark) if client else _in_process(program, key, remark)
        async with opening as conversation:
            if conversation.unfinished and (parked := conversation.unfinished[0].parked):
                conversation.outage.park(parked.run_id, parked.reason)
            yield conversation


@asynccontextmanager
async def _in_process(program: Program, key: str, remark: Remark) -> AsyncIterator[Conversation]:
    from turnkeeper.runtime.opening import open_runtime

    outage = OutageWatch(remark)

    def listener(event: events.Event) -> None:
        if event.session_key == key:
            if isinstance(event, events.Notice):
                remark(event.text)
            elif isinstance(event, events.CompactionStarted):
                remark(COMPACTING)
            elif isinstance(event, events.RunParked):
                outage.park(event.run_id, event.reason)
            elif isinstance(event, events.RunResumed | events.RunEnded):
                outage.clear(event.run_id)

    # Other sessions' runs, and jobs, are for the program or the gateway that serves them.
    config, options = program.config, dict(program.options)
    options.update(resume=[key], drain_seconds=DRAIN_SECONDS)
    async with open_runtime(config=config, **options) as runtime:
        session, agent = runtime.session(key), config.agents[agent_of(key)]

        async def pending() -> Sequence[PendingRun]:
            return (await session.pending()).runs

        with runtime.listen(listener):
            unfinished = session.active_runs()
            run_ids = {run.id for run in unfinished}
            earlier = [
                Said(role, entry.message.text)
                for entry in (await session.history(RECALLED_MESSAGES)).entries
                if entry.message
                and (role := str(entry.message.__struct_config__.tag))
                and not (role == "assistant" and entry.run_id in run_ids)
            ]
            info = await session.info()
            if not (info and info.row.chosen_model):
                if notice := runtime.models.default_notice(agent):
                    remark(notice)
                await runtime.models.prepare(agent)
            yield Conversation(
                session.send,
                pending,
                earlier,
                unfinished,
                outage,
                "in this process",
                Approvals(runtime.waits, key),
            )


@asynccontextmanager
async def _attached(client: Client, key: str, remark: Remark) -> AsyncIterator[Conversation]:
    outage = OutageWatch(remark)

    async def listen(feed: AsyncIterator[Event]) -> None:
        async for event in feed:
            payload = event.payload
            if payload.get("notice"):
                remark(msgspec.convert(payload["message"], Message).text)
            elif payload.get("stream") == "compaction" and payload["data"]["phase"] == "start":
                remark(COMPACTING)
            elif parked := payload.get("parked"):
                outage.park(payload["runId"], parked["cause"])
            elif event.name != "agent" and payload.get("state") != "delta":
                outage.clear(payload["runId"])

    async def pending() -> Sequence[PendingRun]:
        runs = (await client.call("chat.pending", sessionKey=key))["runs"]
        return msgspec.convert([run for run in runs if "parked" not in run], list[PendingRun])

    with client.events("agent", "chat", "run.parked") as feed:
        history = await client.history(key, RECALLED_MESSAGES)
        earlier = [Said(message.role, message.text) for message in history.messages]
        unfinished = await client.active_runs(key)
        async with open_services() as nursery:
            nursery.start_soon(listen, feed)
            send, approvals = partial(client.send, key), Approvals(client.waits, key)
            yield Conversation(
                send, pending, earlier, unfinished, outage, "on the gateway", approvals
            )
