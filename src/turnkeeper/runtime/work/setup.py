"""What a turn is given: its models, its system prompt and its tools."""

from collections.abc import Callable, Container, Mapping, Sequence
from datetime import date, datetime, tzinfo
from math import inf

import trio
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.clock import zone_named
from turnkeeper.compaction.budget import Budget
from turnkeeper.compaction.fit import fit_results
from turnkeeper.compaction.notes import APPEND_TOOL, memory_tools
from turnkeeper.compaction.pruning import prune
from turnkeeper.config.schema import AgentConfig, ToolPolicy
from turnkeeper.errors import ConfigError
from turnkeeper.models.model import Model
from turnkeeper.plugins.registry import Purpose
from turnkeeper.runs import waits
from turnkeeper.runs.record import Request
from turnkeeper.runs.settings import Settings
from turnkeeper.runs.usage import Account, sender_name
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.services.model_hooks import hooked
from turnkeeper.runtime.work.recall import history_tool
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.interface import Notes
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.policy import permits
from turnkeeper.tools.subagent import Subagent
from turnkeeper.tools.tool import Tool
from turnkeeper.tools.user_code import call_function
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.messages import Message
from turnkeeper.transcript.recall import TOOL_NAME as RECALL_TOOL
from turnkeeper.turn.loop import TurnSpec
from turnkeeper.turn.prompt import PRIVATE_FILES, PUBLIC_FILES, system_prompt, workspace_prompt

WORKSPACE_FRESH_SECONDS = 1
_NO_SETTINGS = Settings()
_NOTE_READERS = ("memory_read", "memory_search")
_OF_A_SESSION = (RECALL_TOOL, APPEND_TOOL, *_NOTE_READERS)


async def prepare_turn(
    session: SessionView, run_id: str, request: Request, current: Callable[[], Context]
) -> TurnSpec:
    """What a run's turn is given. `current` returns the session's context as it is by then."""
    agent, row = session.agent, session.row_or_new()
    context = ToolContext(session.key, agent.id, run_id, request.sender, request.metadata or {})
    if request.parents:
        context = replace(context, parent_keys=tuple(run.session_key for run in request.parents))
    zone = _zone(session)
    instructions, day = await _instructions(session, context, request), _date(session, zone)
    if request.model and request.origin in ("cron", "heartbeat"):
        models = session.services.catalog.chain(agent, primary=request.model)
    else:
        models = session.services.catalog.chain(agent, request.model or row.chosen_model)
    given = await session.services.tools.for_run(context)
    policies = (session.services.config.tools, agent.tools)
    own = [tool for tool in given if permits(policies, tool.name)]
    if depth := len(request.parents):
        own = [t for t in own if not isinstance(t, Subagent) or t.is_for(agent.id, depth)]
    notes = _SessionNotes(session)
    built_in = _built_in_tools(session, notes, day, zone, replaced={tool.name for tool in given})
    built_in = [tool for tool in built_in if permits(policies, tool.name)]
    if not models[0].info.keeps_notes:
        built_in = [tool for tool in built_in if tool.name != APPEND_TOOL]
    names = {tool.name for tool in built_in}
    if not names.isdisjoint(_NOTE_READERS):
        await notes.look(current())
    extra = request.extra_instructions
    if _may_wait(given, policies) and (note := await _note_of_closed_waits(session, current())):
        extra = f"{extra}\n\n{note}" if extra else note
    return TurnSpec(
        models=callable_models(session, request, models, context, "reply"),
        system=system_prompt(instructions, extra, day if agent.date_in_prompt else None),
        tools=[*own, *built_in],
        context=context,
        clock=session.clock,
        thinking_level=request.thinking_level or row.thinking_level,
        settings=request.settings or _NO_SETTINGS,
        plugins=session.services.plugins,
        policies=policies,
        count_tool=session.services.statistics.count_tool,
        needs_tools=bool(own),
        withheld=lambda: names.intersection(_of_no_use_yet(session.row, current(), notes)),
    )


def tools_without_a_session(turn: TurnSpec) -> list[Tool]:
    """Those of a turn's tools that need nothing stored: no past, notes, wait or child."""
    may_run = (
        t for t in turn.tools if not (t.options.deferred or t.options.approval in (True, "user"))
    )
    return [
        tool for tool in may_run if not (tool.name in _OF_A_SESSION or isinstance(tool, Subagent))
    ]


def callable_models(
    session: SessionView,
    request: Request,
    models: Sequence[Model],
    context: ToolContext,
    purpose: Purpose,
) -> Sequence[Model]:
    """The catalog's `models`, behind the plugins' hooks, their health checks and the meter."""
    services, key = session.services, session.key if session.is_stored else ""
    if request.parents:  # A sub-agent's calls count toward its chat.
        key = request.parents[0].session_key
    account = Account(key, session.agent_id, sender_name(request), purpose)
    return hooked(services.outages.guarded(models, account), services, context, account)


def messages_for(context: Context, budget: Budget, agent: AgentConfig) -> Sequence[Message]:
    return prune(fit_results(context.messages, budget), agent.context_pruning, budget.window_tokens)


def notes_of(session: SessionView) -> Notes:
    return _SessionNotes(session)


def today(session: SessionView) -> str:
    return _date(session, _zone(session)).isoformat()


def allows(session: SessionView, tool_name: str) -> bool:
    return permits((session.services.config.tools, session.agent.tools), tool_name)


async def workspace_files(session: SessionView) -> Mapping[str, str]:
    """Read at most once a second for an agent, however many of its sessions are busy."""
    agent, cache = session.agent, session.services.workspaces
    fresh_until, files = cache.get(agent.id, (0.0, None))
    if files is None or trio.current_time() >= fresh_until:
        files = await session.storage.workspace_files(agent.workspace, PUBLIC_FILES + PRIVATE_FILES)
        cache[agent.id] = (trio.current_time() + WORKSPACE_FRESH_SECONDS, files)
    return files


async def _instructions(session: SessionView, context: ToolContext, request: Request) -> str:
    instructions = session.services.instructions or session.agent.instructions
    if request.parents and not callable(instructions):  # The program's text is for the chat.
        instructions = session.agent.instructions or instructions
    if callable(instructions):
        text = await call_function(instructions, context)
        if not isinstance(text, str):
            raise ConfigError(f"The instructions function returned {type(text).__name__}, not str.")
        return jsontext.well_formed(text)
    if instructions:
        return instructions
    private = keys.is_main(session.key, session.services.config)
    return workspace_prompt(await workspace_files(session), session.agent, private=private)


def _may_wait(tools: Sequence[Tool], policies: Sequence[ToolPolicy]) -> bool:
    """Whether a call can open a wait. If none can, no turn pays for a look at the waits."""
    return any(policy.approval for policy in policies) or any(
        tool.options.approval or tool.options.deferred or isinstance(tool, Subagent)
        for tool in tools
    )


async def _note_of_closed_waits(session: SessionView, context: Context) -> str:
    """A wait whose follow-up is still to come is not named, as that will tell its outcome."""
    found = [await session.storage.waits.find(wait_id) for wait_id in waits.awaited_in(context)]
    closed = (each.wait for each in found if each and each.stage in ("done", "untold", "cancelled"))
    return waits.closed_note([wait for wait in closed if wait.session_key == session.key])


def _zone(session: SessionView) -> tzinfo | None:
    return zone_named(session.agent.user_timezone, session.clock.zone)


def _date(session: SessionView, zone: tzinfo | None) -> date:
    return datetime.fromtimestamp(session.clock.now_ms() / 1000, zone).date()


def _built_in_tools(
    session: SessionView, notes: Notes, day: date, zone: tzinfo | None, replaced: Container[str]
) -> Sequence[Tool]:
    """Those that the agent's settings call for, unless the program has one of the same name."""
    access = (agent := session.agent).sandbox.workspace_access
    tools = [history_tool(session.storage, session.key, zone)]
    if agent.compaction.memory_flush.enabled and access != "none":
        tools += memory_tools(notes, day.isoformat(), writable=access == "rw")
    return [tool for tool in tools if tool.name not in replaced]


def _of_no_use_yet(row: Row | None, context: Context, notes: "_SessionNotes") -> Sequence[str]:
    """The built-in tools that would find nothing. They only cost tokens, and tempt small models."""
    has_notes = notes.exist or APPEND_TOOL in context.tools_called
    return (
        *(() if _has_past(row, context) else (RECALL_TOOL,)),
        *(() if has_notes else _NOTE_READERS),
    )


def _has_past(row: Row | None, context: Context) -> bool:
    """Whether a compaction, a reset or a trim has left messages outside the context."""
    return bool(context.compaction or (row and len(row.usage_family_session_ids or ()) > 1))


class _SessionNotes:
    """A session's `Notes`, which also remember whether there are any, so a turn seldom reads."""

    def __init__(self, session: SessionView) -> None:
        config, self._session = session.services.config, session
        shared = config.memory.shared or keys.is_main(session.key, config)
        self._shared_as = f"{session.agent.id}/memory" if shared else None

    @property
    def _stored(self) -> Notes:
        session = self._session
        return session.storage.notes(
            session.key, session.agent.workspace if self._shared_as else None
        )

    @property
    def exist(self) -> bool:
        """As far as is known since the last `look`."""
        if self._shared_as:
            return bool(self._session.services.workspaces.get(self._shared_as, (0, {}))[1])
        session_id, found = self._session.notes_found or ("", False)
        return found and session_id == self._session.row_or_new().session_id

    async def look(self, context: Context) -> None:
        """Find out whether there are notes, if that may have changed."""
        session, row = self._session, self._session.row
        if self._shared_as:  # People write these by hand too.
            fresh_until, _ = session.services.workspaces.get(self._shared_as, (-inf, {}))
            if not self.exist and trio.current_time() >= fresh_until:
                await self.read()
        # Private notes come from a flush, or from a call that is in the context or in the past.
        elif row and (row.memory_flush_at or _has_past(row, context)):
            looked_in = session.notes_found and session.notes_found[0]
            if looked_in != row.session_id:
                await self.read()

    async def append(self, name: str, text: str) -> None:
        await self._stored.append(name, text)
        self._remember([name])

    async def read(self) -> Mapping[str, str]:
        notes = await self._stored.read()
        self._remember(list(notes))
        return notes

    def _remember(self, names: Sequence[str]) -> None:
        session = self._session
        if self._shared_as:
            fresh_until = trio.current_time() + WORKSPACE_FRESH_SECONDS
            session.services.workspaces[self._shared_as] = (fresh_until, dict.fromkeys(names, ""))
        elif session.row:
            session.notes_found = (session.row.session_id, bool(names))
