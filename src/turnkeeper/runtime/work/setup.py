"""What a turn is given: its models, its system prompt and its tools."""

from collections.abc import Mapping, Sequence
from datetime import datetime, tzinfo
from zoneinfo import ZoneInfo

import trio

from turnkeeper import jsontext
from turnkeeper.compaction.budget import Budget
from turnkeeper.compaction.fit import fit_results
from turnkeeper.compaction.notes import memory_tools
from turnkeeper.compaction.pruning import prune
from turnkeeper.config.schema import AgentConfig
from turnkeeper.errors import ConfigError
from turnkeeper.models.model import ModelInfo
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.handles.run import LiveRun
from turnkeeper.runtime.services.model_hooks import metered
from turnkeeper.runtime.work.recall import history_tool
from turnkeeper.sessions import keys
from turnkeeper.storage.interface import Notes
from turnkeeper.tools.function import AnyTool, ToolContext, call_function, permits
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.messages import Message
from turnkeeper.turn.loop import Turn
from turnkeeper.turn.prompt import PRIVATE_FILES, PUBLIC_FILES, workspace_prompt

WORKSPACE_FRESH_SECONDS = 1


async def brief(state: SessionState, run: LiveRun) -> Turn:
    agent, request, row = state.agent, run.request, state.row_or_new()
    context = ToolContext(state.key, agent.id, run.id, request.sender, request.metadata or {})
    system = await _system_prompt(state, context)
    models = state.services.catalog.chain(agent, request.model or row.chosen_model)
    return Turn(
        models=metered(models, state.services.plugins, context, "reply"),
        system=f"{system}\n\n{request.extra_instructions}"
        if request.extra_instructions
        else system,
        tools=_tools(state),
        context=context,
        clock=state.clock,
        thinking_level=request.thinking_level or row.thinking_level,
    )


def budget_for(model: ModelInfo, agent: AgentConfig) -> Budget:
    window = min(model.context_window, agent.context_tokens or model.context_window)
    return Budget.of(window, agent.compaction)


def messages_for(context: Context, budget: Budget, agent: AgentConfig) -> Sequence[Message]:
    return prune(fit_results(context.messages, budget), agent.context_pruning, budget.window_tokens)


def notes_of(state: SessionState) -> Notes:
    config = state.services.config
    shared = config.memory.shared or keys.is_main(state.key, config)
    return state.storage.notes(state.key, state.agent.workspace if shared else None)


def today(state: SessionState) -> str:
    return datetime.fromtimestamp(state.clock.now_ms() / 1000, _zone(state)).date().isoformat()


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


async def _system_prompt(state: SessionState, context: ToolContext) -> str:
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


def _tools(state: SessionState) -> Sequence[AnyTool]:
    """The program's own come first, and replace built-in ones of the same name."""
    agent, own = state.agent, state.services.tools
    access = agent.sandbox.workspace_access
    built_in = [history_tool(state.storage, state.key, _zone(state))]
    if agent.compaction.memory_flush.enabled and access != "none":
        built_in += memory_tools(notes_of(state), today(state), writable=access == "rw")
    names = {tool.name for tool in own}
    tools = [*own, *(tool for tool in built_in if tool.name not in names)]
    return [tool for tool in tools if allows(state, tool.name)]
