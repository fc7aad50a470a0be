"""Running the tool calls of one message.

Invariants:

- Calls run in groups, in the model's order. A group is one call, or up to eight of tools that are
  marked `parallel`. It starts once every result of the group before it is stored.
  `transcript.replay` relies on that to tell, after a crash, which calls can have started.
- The groups, and each call's unique id, are fixed before the message is stored, and stored with it.
- A call is checked, then put to the hooks, then run. Its result is stored as soon as it has one.
"""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import msgspec
import trio
from msgspec.structs import asdict, replace

from turnkeeper.clock import Clock
from turnkeeper.errors import ToolError
from turnkeeper.plugins.registry import Plugins, ToolUse, ToolUseResult
from turnkeeper.tasks import open_services
from turnkeeper.tools.context import ToolContext, ToolProgress
from turnkeeper.tools.results import ToolResult
from turnkeeper.tools.tool import Arguments, Tool
from turnkeeper.transcript.messages import AssistantMessage, ToolCall, ToolResultMessage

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


class Caller(msgspec.Struct, frozen=True):
    """Answers a turn's tool calls."""

    tools: Sequence[Tool]
    context: ToolContext
    plugins: Plugins
    clock: Clock
    store: Callable[[ToolResultMessage], Awaitable[None]]
    on_progress: Callable[[ToolCall, ToolProgress], None]

    async def answer_all(self, message: AssistantMessage) -> list[ToolResultMessage]:
        """Store a result for each call of a `planned` message, and return them in its order."""
        if message.stop_reason == "length":
            return [await self._store(call, _CUT_OFF) for call in message.tool_calls]
        groups: list[list[ToolCall]] = []
        for call in message.tool_calls:
            if not call.with_previous:
                groups.append([])
            groups[-1].append(call)
        return [result for group in groups for result in await self._answer_group(group)]

    async def answer(self, call: ToolCall) -> ToolResultMessage:
        """Check one call, run it unless it is refused, and store its result."""
        context = replace(self.context, call_id=call.unique_id or call.id)
        try:
            tool = self._tool(call.name)
            arguments = tool.arguments_of(call)
            use = _use_of(tool, arguments, context)
            if reason := await self.plugins.before_tool_call(use):
                raise ToolError(f"Not run: the call was refused: {reason}")
        except ToolError as error:
            return await self._store(call, ToolResult.failure(str(error)))
        began, result = trio.current_time(), None
        try:
            async with _open_reports(partial(self.on_progress, call)) as report:
                result = await tool.run(arguments, replace(context, on_progress=report))
            return await self._store(call, result)
        finally:
            if self.plugins.watches_tool_calls:
                ended = ToolUseResult(
                    **asdict(use), result=result, seconds=trio.current_time() - began
                )
                with trio.CancelScope(shield=True):  # An audit must hear of an aborted call too.
                    await self.plugins.after_tool_call(ended)

    async def _answer_group(self, calls: Sequence[ToolCall]) -> list[ToolResultMessage]:
        if len(calls) == 1:
            return [await self.answer(calls[0])]
        results: dict[str, ToolResultMessage] = {}
        failures: list[Exception] = []

        async def answer(call: ToolCall) -> None:
            try:
                results[call.id] = await self.answer(call)
            except Exception as error:  # It could not be stored. The turn expects no group.
                failures.append(error)
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for call in calls:
                nursery.start_soon(answer, call)
        if failures:
            raise failures[0]
        return [results[call.id] for call in calls]

    def _tool(self, name: str) -> Tool:
        for tool in self.tools:
            if tool.name == name:
                return tool
        raise ToolError(f"Not run: there is no tool named {name!r}.")

    async def _store(self, call: ToolCall, result: ToolResult) -> ToolResultMessage:
        now_ms = self.clock.now_ms()
        message = ToolResultMessage(result.content, call.id, call.name, result.is_error, now_ms)
        await self.store(message)
        return message


def _use_of(tool: Tool, arguments: Arguments, context: ToolContext) -> ToolUse:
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


@asynccontextmanager
async def _open_reports(
    show: Callable[[ToolProgress], None],
) -> AsyncIterator[Callable[[ToolProgress], None]]:
    """A function that any thread may report to. A flood is thinned, and keeps its latest report."""
    waiting = deque[ToolProgress](maxlen=_REPORTS_AT_ONCE)
    token, (waker, woken) = trio.lowlevel.current_trio_token(), trio.open_memory_channel[None](1)

    def wake() -> None:
        with suppress(trio.WouldBlock):
            waker.send_nowait(None)

    def report(progress: ToolProgress) -> None:
        waiting.append(progress)
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(wake, idempotent=True)

    def show_waiting() -> None:
        for _ in range(len(waiting)):
            show(waiting.popleft())

    async def pass_on() -> None:
        async for _ in woken:
            show_waiting()
            await trio.sleep(_PROGRESS_SECONDS)

    async with open_services() as nursery:
        nursery.start_soon(pass_on)
        yield report
    show_waiting()
