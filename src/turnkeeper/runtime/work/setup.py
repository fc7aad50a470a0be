"""What a turn is given: its models, its system prompt and its tools."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, tzinfo
from math import inf
from zoneinfo import ZoneInfo

import trio

from turnkeeper import jsontext
from turnkeeper.compaction.budget import Budget
from turnkeeper.compaction.fit import fit_results
from turnkeeper.compaction.notes import APPEND_TOOL, memory_tools
from turnkeeper.compaction.pruning import prune
from turnkeeper.config.schema import AgentConfig
from turnkeeper.errors import ConfigError
from turnkeeper.models.model import ModelInfo
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.services.model_hooks import metered
from turnkeeper.runtime.work.recall import history_tool
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.interface import Notes
from turnkeeper.tools.function import AnyTool, ToolContext, call_function, permits
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.messages import Message
from turnkeeper.transcript.recall import TOOL_NAME as RECALL_TOOL
from turnkeeper.turn.loop import Turn
from turnkeeper.turn.prompt import PRIVATE_FILES, PUBLIC_FILES, system_prompt, workspace_prompt

WORKSPACE_FRESH_SECONDS = 1
_NOTE_READERS = ("memory_read", "memory_search")


async def brief(state: SessionState, run: LiveRun, preview: Context | None = None) -> Turn:
    """The turn for `run`. `preview` is the context of a session whose transcript is not open."""

    def current() -> Context:
        return preview or state.transcript.context

    agent, request, row = state.agent, run.request, state.row_or_new()
    context = ToolContext(state.key, agent.id, run.id, request.sender, request.metadata or {})
    instructions, day = await _instructions(state, context), _date(state)
    models = state.services.catalog.chain(agent, request.model or row.chosen_model)
    own = [tool for tool in state.services.tools if allows(state, tool.name)]
    notes = _SessionNotes(state)
    built_in = _built_in_tools(state, notes, day)
    names = {tool.name for tool in built_in}
    if not names.isdisjoint(_NOTE_READERS):
        await notes.look(current())
    return Turn(
        models=metered(models, state.services.plugins, context, "reply"),
        system=system_prompt(
            instructions, request.extra_instructions, day if agent.date_in_prompt else None
        ),
        tools=[*own, *built_in],
        context=context,
        clock=state.clock,
        thinking_level=request.thinking_level or row.thinking_level,
        needs_tools=bool(own),
        withheld=lambda: names.intersection(_of_no_use_yet(state.row, current(), notes)),
    )


def budget_for(model: ModelInfo, agent: AgentConfig) -> Budget:
    window = min(model.context_window, agent.context_tokens or model.context_window)
    is_chosen = model.window_is_configured or agent.context_tokens is not None
    return Budget.of(window, agent.compaction, is_chosen=is_chosen)


def messages_for(context: Context, budget: Budget, agent: AgentConfig) -> Sequence[Message]:
    return prune(fit_results(context.messages, budget), agent.context_pruning, budget.window_tokens)


def notes_of(state: SessionState) -> Notes:
    return _SessionNotes(state)


def today(state: SessionState) -> str:
    return _date(state).isoformat()


def allows(state: SessionState, tool_name: str) -> bool:
    return permits((state.services.config.tools, state.agent.tools), tool_name)


async def workspace_files(state: SessionState) -> Mapping[str, str]:
    """Read at most once a second for an agent, however many of its sessions are busy."""
    agent, cache = state.agent, state.services.workspaces
    fresh_until, files = cache.get(agent.id, (0.0, None))
    if files is None or trio.current_time() >= fresh_until:
        files = await state.storage.workspace_files(agent.workspace, PUBLIC_FILES + PRIVATE_FILES)
        cache[agent.id] = (trio.current_time() + WORKSPACE_FRESH_SECONDS, files)
    return files


async def _instructions(state: SessionState, context: ToolContext) -> str:
    instructions = state.services.instructions or state.agent.instructions
    if callable(instructions):
        text = await call_function(instructions, context)
        if not isinstance(text, str):
            raise ConfigError(f"The instructions function returned {type(text).__name__}, not str.")
        return jsontext.well_formed(text)
    if instructions:
        return instructions
    private = keys.is_main(state.key, state.services.config)
    return workspace_prompt(await workspace_files(state), state.agent, private=private)


def _zone(state: SessionState) -> tzinfo | None:
    name = state.agent.user_timezone
    return ZoneInfo(name) if name else state.clock.zone


def _date(state: SessionState) -> date:
    return datetime.fromtimestamp(state.clock.now_ms() / 1000, _zone(state)).date()


def _built_in_tools(state: SessionState, notes: Notes, day: date) -> Sequence[AnyTool]:
    """Those that the config allows, unless the program has its own of the same name."""
    agent, access = state.agent, state.agent.sandbox.workspace_access
    tools = [history_tool(state.storage, state.key, _zone(state))]
    if agent.compaction.memory_flush.enabled and access != "none":
        tools += memory_tools(notes, day.isoformat(), writable=access == "rw")
    replaced = {tool.name for tool in state.services.tools}
    return [tool for tool in tools if tool.name not in replaced and allows(state, tool.name)]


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

    def __init__(self, state: SessionState) -> None:
        config, self._state = state.services.config, state
        shared = config.memory.shared or keys.is_main(state.key, config)
        self._shared_as = f"{state.agent.id}/memory" if shared else None
        self._stored = state.storage.notes(state.key, state.agent.workspace if shared else None)

    @property
    def exist(self) -> bool:
        """As far as is known since the last `look`."""
        if self._shared_as:
            return bool(self._state.services.workspaces.get(self._shared_as, (0, {}))[1])
        row = self._state.row
        return row is not None and self._state.notes_found == (row.session_id, True)

    async def look(self, context: Context) -> None:
        """Find out whether there are notes, if that may have changed."""
        state, row = self._state, self._state.row
        if self._shared_as:  # People write these by hand too.
            fresh_until, _ = state.services.workspaces.get(self._shared_as, (-inf, {}))
            if not self.exist and trio.current_time() >= fresh_until:
                await self.read()
        # Private notes come from a flush, or from a call that is in the context or in the past.
        elif row and (row.memory_flush_at or _has_past(row, context)):
            looked_in = state.notes_found and state.notes_found[0]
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
        state = self._state
        if self._shared_as:
            fresh_until = trio.current_time() + WORKSPACE_FRESH_SECONDS
            state.services.workspaces[self._shared_as] = (fresh_until, dict.fromkeys(names, ""))
        elif state.row:
            state.notes_found = (state.row.session_id, bool(names))
