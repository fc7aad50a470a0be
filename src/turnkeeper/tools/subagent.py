"""The tool that gives a task to another agent. `runtime.work.subagents` carries out its calls."""

import math
from typing import Annotated, NoReturn

import msgspec

from turnkeeper.errors import ConfigError, ToolError
from turnkeeper.tools.approval import Approval
from turnkeeper.tools.tool import Tool

_TASK = {
    "type": "string",
    "minLength": 1,
    "description": "The whole task, with every fact that it needs. The agent cannot see this chat.",
}
_SCHEMA = {"type": "object", "properties": {"task": _TASK}, "required": ["task"]}


class Delegate(msgspec.Struct, frozen=True):
    """Which agent a sub-agent tool asks, and within what limits."""

    agent_id: str
    timeout_seconds: Annotated[float, msgspec.Meta(gt=0)]
    max_depth: Annotated[int, msgspec.Meta(ge=1, le=5)]
    max_calls: Annotated[int, msgspec.Meta(ge=1)]


class Subagent(Tool):
    """What `subagent` returns. Each turn gives it a `call` that knows the turn's session."""

    delegate: Delegate

    def is_for(self, agent_id: str, depth: int) -> bool:
        """Whether a child of that agent, so far below the chat, is offered this tool."""
        return depth < self.delegate.max_depth and agent_id != self.delegate.agent_id


def subagent(
    agent_id: str,
    *,
    name: str | None = None,
    description: str | None = None,
    timeout_seconds: float = 600,
    max_depth: int = 2,
    max_calls: int = 10,
    parallel: bool = True,
    approval: Approval = False,
) -> Tool:
    """Return a tool with one argument, `task`, which an agent answers in a session of its own.

    The child's tools see the sender and the metadata of the run that called it. Its reply is the
    call's result, and goes nowhere else. After a crash the call finds the same child again.

    Args:
        agent_id: An agent of the config. `open_runtime` raises `ConfigError` if it has none such.
        name: The tool's name. By default it is the agent's id.
        description: What the model is told that the agent is for.
        timeout_seconds: After this long the child is aborted. Time that it spends waiting for a
            model that is out does not count.
        max_depth: How far below the chat a child may be, from 1 to 5. With 1, no sub-agent is
            offered this tool.
        max_calls: How many times one run may call this tool.
        parallel: Whether up to eight calls of one message run at the same time.
        approval: As for any tool.

    Raises:
        ConfigError: The name or a limit is not valid.
    """
    try:
        given = Delegate(agent_id, timeout_seconds, max_depth, max_calls)
        delegate = msgspec.convert(msgspec.structs.asdict(given), Delegate)
    except msgspec.ValidationError as error:
        raise ConfigError(f"Sub-agent {agent_id!r}: {error}.") from None
    tool = Subagent(
        name or agent_id,
        description or f"Give a task to the {agent_id} agent, and get its answer.",
        _SCHEMA,
        _without_a_session,
        timeout_seconds=math.inf,  # The call keeps its own time, which stops during an outage.
        parallel=parallel,
        approval=approval,
        idempotent=True,
    )
    tool.delegate = msgspec.structs.replace(delegate, agent_id=agent_id.lower())
    return tool


def _without_a_session(*arguments: object) -> NoReturn:
    raise ToolError("Not run: a sub-agent can be asked only in a session.")
