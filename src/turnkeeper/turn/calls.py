"""Running the tool calls of one message.

Invariants:

- Calls run in groups, in the model's order. A group is one call, or up to eight of tools that are
  marked `parallel`. It starts once every result of the group before it is stored.
  `transcript.replay` relies on that to tell, after a crash, which calls can have started.
- The groups, and each call's unique id, are fixed before the message is stored, and stored with it.
- A call is checked, then put to the hooks, then run. Its result is stored as soon as it has one.
- A call that needs an approval is not run here. It opens a wait, and its result says so.
- After a crash, a call that may have started is made again only if its tool is `idempotent`.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
import trio
from msgspec.structs import asdict, replace

from turnkeeper.clock import Clock
from turnkeeper.config.schema import ToolPolicy
from turnkeeper.errors import ToolError
from turnkeeper.plugins.registry import Plugins, ToolUse, ToolUseResult
from turnkeeper.runs.waits import (
    Approver,
    Kind,
    Wait,
    WaitingCall,
    in_doubt_text,
    outcome_text,
    pending_text,
    wait_id_of,
)
from turnkeeper.tools.approval import approver_of
from turnkeeper.tools.context import ToolContext, ToolProgress
from turnkeeper.tools.results import ToolResult
from turnkeeper.tools.tool import Arguments, Tool
from turnkeeper.transcript.messages import AssistantMessage, Text, ToolCall, ToolResultMessage
from turnkeeper.transcript.stand_ins import UNKNOWN_OUTCOME
from turnkeeper.turn.spans import tool_span

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_PARALLEL_CALLS = 8
_PROGRESS_SECONDS = 0.1
_REPORTS_AT_ONCE = 10
_CUT_OFF = ToolResult.failure(
    "Not run: your message reached the output limit before its end. Make smaller calls."
)


def planned(message: AssistantMessage, tools: Sequence[Tool], clock: Clock) -> AssistantMessage:
    """`message` as it is stored: each call has a unique id, and says if it joins the last group."""
    parallel = {tool.name for tool in tools if tool.options.parallel}
    group: set[str] = set()  # A result names its call by the provider's id, so those must differ.
    blocks = []
    for block in message.blocks:
        if isinstance(block, ToolCall):
            is_safe = block.name in parallel
            joins = is_safe and 0 < len(group) < MAX_PARALLEL_CALLS and block.id not in group
            group = {*(group if joins else ()), block.id} if is_safe else set()
            block = replace(block, with_previous=joins, unique_id=clock.new_id())
        blocks.append(block)
    return replace(message, content=tuple(blocks))


CountCall = Callable[[str, str, float], None]
"""Is told of each tool that ran: its name, `ok`, `error` or `cancelled`, and its seconds."""


def not_counted(tool: str, ending: str, seconds: float) -> None:
    return


class WaitHost:
    """Where a turn's waits are kept. A turn that has no session has none."""

    async def open_wait(self, call: WaitingCall) -> Wait:
        """Store the call's wait, or return the open one for the same thing. Raises `ToolError`."""
        raise ToolError("Not run: this call would have to wait, which it cannot do here.")

    async def find_wait(self, wait_id: str) -> Wait | None:
        return None

    async def fail_wait(self, wait: Wait, reason: str) -> None:
        """Settle the wait of a deferred function that has raised."""


class _Checked(NamedTuple):
    """A call that its tool and the hooks have accepted."""

    call: ToolCall
    tool: Tool
    arguments: Arguments
    context: ToolContext


_Store = Callable[[ToolResult], Awaitable[ToolResultMessage]]


class Caller(msgspec.Struct, frozen=True):
    """Answers a turn's tool calls."""

    tools: Sequence[Tool]
    context: ToolContext
    plugins: Plugins
    clock: Clock
    store: Callable[[ToolResultMessage], Awaitable[None]]
    on_progress: Callable[[ToolCall, ToolProgress], None]
    waits: WaitHost = WaitHost()
    policies: Sequence[ToolPolicy] = ()
    """The config may ask for approvals too."""
    count: CountCall = not_counted

    async def answer_all(self, message: AssistantMessage) -> list[ToolResultMessage]:
        """Store a result for each call of a `planned` message, and return them in its order."""
        if message.stop_reason == "length":
            return [await self.store_result(call, _CUT_OFF) for call in message.tool_calls]
        groups = _groups(message.tool_calls)
        return [result for group in groups for result in await _at_once(self.answer, group)]

    async def resume(self, message: AssistantMessage, unanswered: Collection[ToolCall]) -> None:
        """Carry on with the calls that a crash left with no result, as far as that is safe.

        Only the first such group can have started. If one of its calls cannot be made again, that
        call stays of unknown outcome, and the later groups are left for the model to reconsider.
        """
        left = [[call for call in g if call in unanswered] for g in _groups(message.tool_calls)]
        in_doubt, *unstarted = filter(None, left)
        if message.stop_reason != "length" and all(await _at_once(self._answer_again, in_doubt)):
            for group in unstarted:
                await _at_once(self.answer, group)

    async def answer(self, call: ToolCall) -> ToolResultMessage:
        """Check one call, run it unless it is refused or must wait, and store its result."""
        try:
            checked = await self._checked(call)
            tool = checked.tool
            approval = (tool.name, tool.options.approval, checked.arguments, checked.context)
            if approver := await approver_of(*approval, self.policies):
                wait = await self.waits.open_wait(_waiting("approval", checked, approver))
                return await self.store_result(call, ToolResult((Text(pending_text(wait)),)))
        except ToolError as error:
            return await self.store_result(call, ToolResult.failure(str(error)))
        return await self._run(checked, partial(self.store_result, call))

    async def answer_approved(
        self, outcome_call: ToolCall, wait: Wait, start: Callable[[bool], Awaitable[bool]]
    ) -> ToolResultMessage:
        """Run the call that `wait` shows, and store its result as that of `outcome_call`.

        `start` records whether the tool runs, and returns `False` if that was recorded before.
        """

        async def store(result: ToolResult) -> ToolResultMessage:
            content = (Text(outcome_text(wait)), *result.content)
            return await self.store_result(outcome_call, replace(result, content=content))

        call = ToolCall(outcome_call.id, wait.tool, wait.arguments, unique_id=wait.call_id)
        try:
            checked = await self._checked(call)
        except ToolError as error:  # The tool is gone, or has changed, since the wait was opened.
            await start(False)
            return await store(ToolResult.failure(UNKNOWN_OUTCOME if wait.ran else str(error)))
        if not (await start(True) or checked.tool.options.idempotent):
            return await store(ToolResult.failure(UNKNOWN_OUTCOME))
        return await self._run(checked, store)

    async def store_result(self, call: ToolCall, result: ToolResult) -> ToolResultMessage:
        now_ms = self.clock.now_ms()
        message = ToolResultMessage(result.content, call.id, call.name, result.is_error, now_ms)
        if result.usage:
            message = replace(message, usage=result.usage)
        await self.store(message)
        return message

    async def _answer_again(self, call: ToolCall) -> ToolResultMessage | None:
        """Answer a call that may have started, if its wait or its tool shows how."""
        call_id = call.unique_id or call.id
        if wait := await self.waits.find_wait(wait_id_of(call_id, "approval")):
            return await self.store_result(call, ToolResult((Text(pending_text(wait)),)))
        if any(tool.name == call.name and tool.options.idempotent for tool in self.tools):
            return await self.answer(call)
        if wait := await self.waits.find_wait(wait_id_of(call_id, "deferred")):
            return await self.store_result(call, ToolResult.failure(in_doubt_text(wait)))
        return None

    async def _checked(self, call: ToolCall) -> _Checked:
        """Raises `ToolError`, with what to tell the model, if the call may not run."""
        tool = next((tool for tool in self.tools if tool.name == call.name), None)
        if tool is None:
            raise ToolError(f"Not run: there is no tool named {call.name!r}.")
        context = replace(self.context, call_id=call.unique_id or call.id)
        checked = _Checked(call, tool, tool.arguments_of(call), context)
        if reason := await self.plugins.before_tool_call(_use_of(checked)):
            raise ToolError(f"Not run: the call was refused: {reason}")
        return checked

    async def _run(self, checked: _Checked, store: _Store) -> ToolResultMessage:
        """A deferred tool's wait is stored first, as its job may finish before it returns."""
        if not checked.tool.options.deferred:
            return await self._call(checked, store)
        try:
            wait = await self.waits.open_wait(_waiting("deferred", checked))
        except ToolError as error:
            return await store(ToolResult.failure(str(error)))
        if wait.call_id != checked.context.call_id:  # The same job is under way already.
            return await store(ToolResult((Text(pending_text(wait)),)))

        async def store_start(result: ToolResult) -> ToolResultMessage:
            if result.is_error:
                await self.waits.fail_wait(wait, result.text)
                return await store(result)
            return await store(ToolResult((*result.content, Text(f"\n{pending_text(wait)}"))))

        context = replace(checked.context, wait_id=wait.id)
        return await self._call(checked._replace(context=context), store_start)

    async def _call(self, checked: _Checked, store: _Store) -> ToolResultMessage:
        call, tool, arguments, context = checked
        use, began, result = _use_of(checked), trio.current_time(), None
        seconds = None  # Of the tool alone, without the storing of its result.
        try:
            with tool_span(tool, call, context) as end:
                reports = _Reports(partial(self.on_progress, call))
                try:
                    result = await tool.run(arguments, replace(context, on_progress=reports.add))
                finally:
                    reports.is_open = False
                reports.show_waiting()
                end(result)
            seconds = trio.current_time() - began
            return await store(result)
        finally:
            ending = "cancelled" if result is None else "error" if result.is_error else "ok"
            seconds = trio.current_time() - began if seconds is None else seconds
            self.count(tool.name, ending, seconds)
            if self.plugins.watches_tool_calls:
                ended = ToolUseResult(**asdict(use), result=result, seconds=seconds)
                with trio.CancelScope(shield=True):  # An audit must hear of an aborted call too.
                    await self.plugins.after_tool_call(ended)


def _groups(calls: Sequence[ToolCall]) -> list[list[ToolCall]]:
    groups: list[list[ToolCall]] = []
    for call in calls:
        if not (call.with_previous and groups):
            groups.append([])
        groups[-1].append(call)
    return groups


async def _at_once(
    answer: Callable[[ToolCall], Awaitable[T]], calls: Sequence[ToolCall]
) -> list[T]:
    if len(calls) == 1:
        return [await answer(calls[0])]
    results: dict[str, T] = {}
    failures: list[Exception] = []

    async def answer_one(call: ToolCall) -> None:
        try:
            results[call.id] = await answer(call)
        except Exception as error:  # It could not be stored. The turn expects no group.
            failures.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for call in calls:
            nursery.start_soon(answer_one, call)
    if failures:
        raise failures[0]
    return [results[call.id] for call in calls]


def _waiting(kind: Kind, checked: _Checked, approver: Approver | None = None) -> WaitingCall:
    call, tool, _, context = checked
    seconds = tool.options.expires_seconds
    return WaitingCall(kind, context.call_id, tool.name, call.arguments, seconds, approver)


def _use_of(checked: _Checked) -> ToolUse:
    _, tool, arguments, context = checked
    return ToolUse(
        session_key=context.session_key,
        agent_id=context.agent_id,
        run_id=context.run_id,
        sender=context.sender,
        metadata=context.metadata,
        call_id=context.call_id,
        tool=tool.name,
        arguments=dict(arguments),
    )


class _Reports:
    """A tool's reports of progress, from any thread. A flood is thinned, and keeps its latest.

    Most tools never report, so there is no task until one has.
    """

    def __init__(self, show: Callable[[ToolProgress], None]) -> None:
        self._show, self._token = show, trio.lowlevel.current_trio_token()
        self._waiting = deque[ToolProgress](maxlen=_REPORTS_AT_ONCE)
        self._is_showing = False
        self.is_open = True

    def add(self, progress: ToolProgress) -> None:
        self._waiting.append(progress)
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._start_showing, idempotent=True)

    def show_waiting(self) -> None:
        for _ in range(len(self._waiting)):
            self._show(self._waiting.popleft())

    def _start_showing(self) -> None:
        if self.is_open and not self._is_showing:
            self._is_showing = True
            trio.lowlevel.spawn_system_task(self._keep_showing)

    async def _keep_showing(self) -> None:
        """This ends within `_PROGRESS_SECONDS` of the tool, and shows nothing after it."""
        try:
            while self.is_open and self._waiting:
                self.show_waiting()
                await trio.sleep(_PROGRESS_SECONDS)
        except Exception:  # Raised from a system task, it would end the loop.
            logger.exception("A tool's progress could not be shown")
        self._is_showing = False
