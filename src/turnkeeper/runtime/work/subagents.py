"""A turn's side of sub-agents: calling a child, and ending with a parent. See `runs.subagents`."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TypeVar

import trio
from msgspec.structs import replace

from turnkeeper import tracing
from turnkeeper.errors import InvalidRequestError, ToolError, UnavailableError
from turnkeeper.runs import subagents
from turnkeeper.runs.queue_policy import parking_deadline
from turnkeeper.runs.record import Outcome, ParentRun, Request
from turnkeeper.runs.waits import pending_text
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.ports import TurnPort
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.rows import is_paused
from turnkeeper.tasks import open_services, time_stopped
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.results import ToolResult
from turnkeeper.tools.subagent import Delegate, Subagent
from turnkeeper.tools.tool import Arguments
from turnkeeper.transcript.messages import Text
from turnkeeper.turn.loop import TurnSpec

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 1
STOP_SECONDS = 10
"""How long a call waits for the outcome of a child that it has aborted."""


async def while_parent_runs(port: TurnPort, work: Callable[[], Awaitable[T]]) -> T:
    """Return what a child's `work` returns. Its run is aborted as soon as its parent's ends."""
    parent = await _patiently(port.relatives.find_parent)

    async def follow() -> None:
        while parent and not parent.ended.given:
            await parent.changed.park()
        port.relatives.abort_own_run()

    if parent is None:
        await follow()
        await trio.sleep_forever()
    async with open_services() as nursery:
        nursery.start_soon(follow)
        return await work()


class Delegation:
    """The sub-agent calls of one turn. While any child is parked, so is the turn's own run."""

    def __init__(self, port: TurnPort) -> None:
        self._port = port
        self._parked: dict[str, RunParked] = {}
        """By the key of each child that waits for a model."""

    @cached_property
    def _time_stopped(self) -> ExitStack:
        return ExitStack()

    def bind(self, turn: TurnSpec) -> TurnSpec:
        """`turn`, with each sub-agent's tool made to call a child of this run."""
        tools = [
            tool.with_call(partial(self._call, tool)) if isinstance(tool, Subagent) else tool
            for tool in turn.tools
        ]
        return replace(turn, tools=tools)

    async def _call(self, tool: Subagent, arguments: Arguments, context: ToolContext) -> ToolResult:
        port, delegate = self._port, tool.delegate
        self._check_fan_out(tool, context.call_id)
        if not (task := arguments["task"].replace("\0", "").strip()):
            raise ToolError("Not run: the task is blank.")
        if is_paused(port.session.row):
            raise ToolError("Not run: a colleague has taken this chat over.")
        key, run_id = subagents.child_of(port.session.key, context.call_id, delegate.agent_id)
        request = subagents.child_request(port.session.key, port.run.id, port.run.request, task)
        request = replace(request, traceparent=tracing.traceparent())
        port.give_up_slot()  # The child needs one.
        outcome = None
        with port.turn.unless_paused() as pause:
            outcome = await self._outcome(key, run_id, request, delegate)
        await self._note_parked(key, None)
        if outcome:
            text = subagents.answer_of(outcome)
        else:
            outcome = await self._stop(key, run_id)
            timed_out = subagents.TIMED_OUT.format(delegate.timeout_seconds)
            why = subagents.TAKEN_OVER if pause.cancelled_caught else timed_out
            text = why if outcome.status == "aborted" else subagents.answer_of(outcome)
        text = "\n\n".join([text, *await self._waits_of(key)])
        return ToolResult((Text(text),), outcome.status in ("error", "aborted"), outcome.usage)

    def _check_fan_out(self, tool: Subagent, call_id: str) -> None:
        """Calls are counted in the stored messages, so a crash does not reset the count."""
        messages = self._port.turn.progress.messages
        ids = [c.unique_id for each in messages for c in each.tool_calls if c.name == tool.name]
        if call_id in ids[(limit := tool.delegate.max_calls) :]:
            raise ToolError(f"Not run: one reply may call {tool.name} at most {limit} times.")

    async def _outcome(
        self, key: str, run_id: str, request: Request, delegate: Delegate
    ) -> Outcome | None:
        """The child's outcome, or `None` if its time is up."""
        with trio.move_on_after(delegate.timeout_seconds) as time_limit:
            try:
                child = await _patiently(
                    partial(self._port.relatives.start_child, key, request, run_id)
                )
            except InvalidRequestError as error:
                logger.warning("Sub-agent %s could not be started: %s", key, error)
                raise ToolError("Not run: the agent is not available.") from None
            self._port.run.children += (child,)
            time_limit.deadline += self._seconds_parked_unseen(child)
            while not child.ended.given:
                if not child.parked:
                    await child.changed.park()
                    continue
                with time_stopped(time_limit):
                    await self._note_parked(key, child.parked)
                    while child.parked:
                        await child.changed.park()
                    await self._note_parked(key, None)
            return await child.ended.wait()
        return None

    def _seconds_parked_unseen(self, child: LiveRun) -> float:
        """How long a child may yet be parked, if another runtime parked it before this one looked.

        Storage tells only that it was parked, and not whether it still is.
        """
        session, key = self._port.session, child.session_key
        agent = session.services.config.agents.get(agent_of(key))
        if child.parked or session.ownership.owns(key) or not (agent and child.record.parked_by):
            return 0
        until_ms = parking_deadline(child.record, agent.outage_seconds) or 0
        return max(until_ms - session.clock.now_ms(), 0) / 1000

    async def _note_parked(self, key: str, parked: RunParked | None) -> None:
        port, was_parked = self._port, bool(self._parked)
        if parked:
            self._parked[key] = parked
        elif self._parked.pop(key, None) is None:
            return
        if not self._parked:
            self._time_stopped.close()
        elif not was_parked and port.run.request.timeout_seconds is None:
            self._time_stopped.enter_context(time_stopped(port.scope))
        await port.park_with(next(iter(self._parked.values()), None))

    async def _stop(self, key: str, run_id: str) -> Outcome:
        """If this fails to abort the child, the end of this run does."""
        with trio.move_on_after(STOP_SECONDS):
            if child := await _patiently(partial(self._port.relatives.stop_child, key, run_id)):
                return await child.ended.wait()
        return Outcome("aborted")

    async def _waits_of(self, key: str) -> list[str]:
        """The waits that the child opened are the chat's, so each model above it is told."""
        port, parents = self._port, self._port.run.request.parents
        chat = parents[0] if parents else ParentRun(port.session.key, port.run.id)
        find = partial(port.session.storage.waits.opened_by, chat.session_key, chat.run_id)
        waits = [w for w in await _patiently(find) if key in w.subagents and w.status != "failed"]
        for wait in waits:
            await port.note_wait(wait.id)
        return [f"The agent called {wait.tool}. {pending_text(wait)}" for wait in waits]


async def _patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Repeat `attempt` while storage or the other session refuses for now."""
    while True:
        try:
            return await attempt()
        except UnavailableError as error:
            logger.debug("A sub-agent's call waits: %s", error)
        await trio.sleep(RETRY_SECONDS)
