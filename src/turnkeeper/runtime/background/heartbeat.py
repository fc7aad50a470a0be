"""Heartbeats and wake-ups: turns in which an agent checks whether anything needs saying."""

import logging
import re
from datetime import datetime, tzinfo

import trio

from turnkeeper.clock import zone_named
from turnkeeper.config.schema import AgentConfig, HeartbeatConfig
from turnkeeper.errors import TurnkeeperError
from turnkeeper.runs.record import Request
from turnkeeper.runtime.actor.outcomes import SYSTEM_EVENT
from turnkeeper.runtime.background.addresses import route_for
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions import keys
from turnkeeper.sessions.routing import Inbound, last_route
from turnkeeper.sessions.rows import is_paused
from turnkeeper.tasks import open_services
from turnkeeper.transcript.background import heartbeat_id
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

_NO_ROUTE = (
    'Heartbeats of %s are delivered nowhere: heartbeat.target is "%s", and there is no route. '
    "Name the operator in commands.ownerAllowFrom and write to the agent once, or set "
    "heartbeat.target to a channel and heartbeat.to to a recipient."
)
# Comments, headings, and list items with nothing in them.
_SCAFFOLDING = re.compile(r"<!--.*?(?:-->|\Z)|^ *#[^\n]*|^ *[-*+] *(?:\[.?\])?", re.S | re.M)


class Heartbeats:
    """Runs each agent's heartbeats, and gives `runtime.wake`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._without_route: set[str] = set()
        """The sessions whose lack of a route has been logged."""

    async def wake(self, text: str, *, now: bool, key: str | None = None) -> None:
        """Give a session a note that people do not see.

        The note is durable on return, and the session's next turn reads it.

        Args:
            text: The note.
            now: Queue that turn too. Its reply goes where `heartbeat.target` says.
            key: The session. By default it is the main one.

        Raises:
            InvalidRequestError: The text is empty, or the session takes no messages.
        """
        key = keys.canonical_key(key or "main", self._services.config)
        session = Session(self._supervisor, key)
        await session.submit(Request(text=text, origin="system", respond=False))
        if now:
            run_id = f"wake:{self._services.clock.new_id()}"
            await self._submit(session, await wake_request(self._services, key), run_id)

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
            is_due = number > previous and is_active(agent, clock.now_ms(), clock.zone)
            if is_due and not self._services.stopping:
                try:
                    await self._beat(agent, heartbeat_id(number * every_ms))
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
            request = await _request(services, session.key, prompt, instructions)
            await self._submit(session, request, run_id)

    async def _submit(self, session: Session, request: Request, run_id: str) -> None:
        key, target = session.key, _settings(self._services, session.key).target
        if is_paused(await self._services.storage.read_row(key)):
            return  # Its prompt would stay in the chat, unanswered.
        if request.route or target == "none":
            self._without_route.discard(key)
        elif key not in self._without_route:
            self._without_route.add(key)
            logger.warning(_NO_ROUTE, key, target, extra={"session_key": key})
        await session.submit(request, run_id)

    async def _has_news(self, key: str) -> bool:
        """Whether the session ends with a note that no turn has read."""
        storage = self._services.storage
        row = await storage.read_row(key)
        entries = (await storage.tail(key, row, bool)).entries if row else ()
        return bool(entries) and entries[-1].custom_type == SYSTEM_EVENT


async def wake_request(services: Services, key: str) -> Request:
    """The turn that acts on the note that session `key` was just given."""
    return await _request(services, key, WAKE_PROMPT, SILENCE_RULE)


async def heartbeat_route(services: Services, key: str) -> Inbound | None:
    """Where `heartbeat.target` sends the reply of a heartbeat or a wake-up in session `key`."""
    settings, config = _settings(services, key), services.config
    if settings.target == "none":
        return None
    if keys.is_main(key, config):
        address = (settings.target, settings.to, settings.account_id)
        return await route_for(services.storage, config, key, *address)
    return last_route(await services.storage.read_row(key))  # `to` is for the main session only.


def is_active(agent: AgentConfig, now_ms: int, host_zone: tzinfo | None) -> bool:
    """Whether this time is within the agent's `heartbeat.activeHours`."""
    hours = agent.heartbeat.active_hours
    name = {"user": agent.user_timezone, "local": None}.get(hours.timezone, hours.timezone)
    now = f"{datetime.fromtimestamp(now_ms / 1000, zone_named(name, host_zone)):%H:%M}"
    if hours.start < hours.end:
        return hours.start <= now < hours.end
    return not hours.end <= now < hours.start  # The span crosses midnight.


async def _request(services: Services, key: str, prompt: str, instructions: str) -> Request:
    return Request(
        text=prompt,
        origin="heartbeat",
        model=_settings(services, key).model,
        route=await heartbeat_route(services, key),
        extra_instructions=instructions,
    )


def _settings(services: Services, key: str) -> HeartbeatConfig:
    agent = services.config.agents.get(keys.agent_of(key))
    return agent.heartbeat if agent else HeartbeatConfig()
