"""Turns that nobody asked for: an agent looks whether anything needs saying, and mostly not."""

import logging
import re

import trio
from msgspec.structs import replace

from turnkeeper.config.schema import AgentConfig, HeartbeatConfig
from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.record import Request
from turnkeeper.runtime.actor.outcomes import SYSTEM_EVENT
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions import keys
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row
from turnkeeper.tasks import open_services
from turnkeeper.transcript.silence import TOKEN
from turnkeeper.transcript.tokens import shorten

logger = logging.getLogger(__name__)

CHECKLIST = "HEARTBEAT.md"
MAX_CHECKLIST_TOKENS = 4000
POLL_SECONDS = 30
"""How soon a jump of the wall clock is noticed."""

BEAT_PROMPT = (
    "[Automatic check-in, not from the user.] Go through your checklist, if you have one, and any "
    "new System notes above. Write to the user only about what needs their attention now."
)
WAKE_PROMPT = (
    "[Automatic wake-up, not from the user.] Act on the latest System note above. The user has not "
    "seen it: if it is a reminder or news for them, tell them."
)
SILENCE_RULE = (
    f"If there is nothing to tell the user, answer with {TOKEN} alone, and no other token."
)

# Comments, headings, and list items with nothing in them.
_SCAFFOLDING = re.compile(r"<!--.*?(?:-->|\Z)|^ *#[^\n]*|^ *[-*+] *(?:\[.?\])?", re.S | re.M)


class Heartbeats:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._services = supervisor, supervisor.services

    async def wake(self, text: str, *, now: bool, key: str | None = None) -> None:
        """Give a session, by default the main one, a note that people do not see.

        Its next turn reads the note. With `now` that turn is queued too. Durable on return.
        """
        key = keys.canonical_key(key or "main", self._services.config)
        session = Session(self._supervisor, key)
        await session.submit(Request(text=text, origin="system", respond=False))
        if now:
            await session.submit(wake_request(self._services, key))

    async def serve(self) -> None:
        """Beat, until cancelled, for each agent that has `heartbeat.every`."""
        async with open_services() as nursery:
            for agent in self._services.config.agents.values():
                if agent.heartbeat.every:
                    every_ms = max(round(agent.heartbeat.every * 1000), 1)
                    nursery.start_soon(self._keep_time, agent, every_ms)
            await trio.sleep_forever()

    async def _keep_time(self, agent: AgentConfig, every_ms: int) -> None:
        """Beats are numbered by the wall clock, so a restart neither delays nor repeats one."""
        clock = self._services.clock
        number = clock.now_ms() // every_ms
        while agent.id in self._services.config.agents:
            await trio.sleep(min((every_ms - clock.now_ms() % every_ms) / 1000, POLL_SECONDS))
            previous, number = number, clock.now_ms() // every_ms
            if number > previous and not self._services.stopping:
                try:
                    await self._beat(agent, f"heartbeat:{number * every_ms}")
                except Exception as error:  # An error that left this task would stop the runtime.
                    message = "Agent %s skips a heartbeat: %s"
                    unexpected = not isinstance(error, TurnkeeperError)
                    logger.warning(message, agent.id, error, exc_info=unexpected)

    async def _beat(self, agent: AgentConfig, run_id: str) -> None:
        services = self._services
        session = Session(self._supervisor, keys.main_key(agent.id, services.config))
        files = await services.storage.workspace_files(agent.workspace, [CHECKLIST])
        instructions = SILENCE_RULE
        if _SCAFFOLDING.sub("", checklist := files.get(CHECKLIST, "")).strip():
            checklist = shorten(checklist, MAX_CHECKLIST_TOKENS)
            instructions = f"Your checklist, from {CHECKLIST}:\n\n{checklist}\n\n{SILENCE_RULE}"
        elif CHECKLIST in files and not await self._has_news(session.key):
            return  # Emptying the file is how people pause heartbeats.
        if not session.active_runs():
            prompt = agent.heartbeat.prompt or BEAT_PROMPT
            await session.submit(_request(services, session.key, prompt, instructions), run_id)

    async def _has_news(self, key: str) -> bool:
        storage = self._services.storage
        row = storage.row(key)
        entries = (await storage.tail(key, row, bool)).entries if row else ()
        return bool(entries) and entries[-1].custom_type == SYSTEM_EVENT


def wake_request(services: Services, key: str) -> Request:
    return _request(services, key, WAKE_PROMPT, SILENCE_RULE)


def heartbeat_route(services: Services, key: str) -> Inbound | None:
    settings = _settings(services, key)
    if settings.target == "none":
        return None
    row = services.storage.row(key)
    if keys.is_main(key, services.config):
        return route_to(row, settings.target, settings.to, settings.account_id)
    return route_to(row)  # `to` is the operator's address, and this is someone else's chat.


def route_to(
    row: Row | None,
    channel: str | None = None,
    to: str | None = None,
    account: str | None = None,
    thread: str | int | None = None,
) -> Inbound | None:
    """What is not given is taken from the row's last route, unless that leads somewhere else."""
    row = row or Row()
    channel = (channel or "last").strip().lower()
    if channel in ("last", row.last_channel) and row.last_channel:
        channel, account = row.last_channel, account or row.last_account_id
        if not to:
            to, thread = row.last_to, thread or row.last_thread_id
    if channel == "last" or not to:
        return None
    is_last_chat = (channel, to) == (row.last_channel, row.last_to)
    chat_type = row.chat_type if is_last_chat else None
    route = Inbound(channel, to, account=account, thread=str(thread) if thread else None)
    return (
        replace(route, chat_type=chat_type) if chat_type in ("group", "channel", "room") else route
    )


def _request(services: Services, key: str, prompt: str, instructions: str) -> Request:
    return Request(
        text=prompt,
        origin="heartbeat",
        model=_settings(services, key).model,
        route=heartbeat_route(services, key),
        extra_instructions=instructions,
    )


def _settings(services: Services, key: str) -> HeartbeatConfig:
    agent = services.config.agents.get(keys.agent_of(key))
    return agent.heartbeat if agent else HeartbeatConfig()
