"""The spans of a run, a model call, a tool call and a compaction, by the GenAI conventions.

Without tracing, each function here gives a block or a callback that does nothing. No span holds
what anyone said, unless `CAPTURE_CONTENT` asks for that.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import trio

from turnkeeper import jsontext, tracing
from turnkeeper.models.model import Completion, Model, ModelRequest
from turnkeeper.models.wrapper import ModelWrapper
from turnkeeper.runs.record import Outcome, Request
from turnkeeper.runs.usage import Account
from turnkeeper.tools.context import ToolContext
from turnkeeper.tools.results import ToolResult
from turnkeeper.tools.tool import Tool
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    Usage,
)

P = ParamSpec("P")
T = TypeVar("T")

CAPTURE_CONTENT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_PROVIDERS = {"google": "gcp.gemini", "mistral": "mistral_ai", "xai": "x_ai"}
_FINISH_REASONS = {"toolUse": "tool_call", "filtered": "content_filter", "interrupted": "error"}
_UNTRACED = nullcontext(lambda ending: None)


def _if_tracing(
    function: Callable[P, Iterator[Callable[[T], None]]],
) -> Callable[P, AbstractContextManager[Callable[[T], None]]]:
    """`contextmanager`, for a block that gives a function to report its ending to."""
    block = contextmanager(function)

    @wraps(function)
    def opened(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[Callable[[T], None]]:
        return block(*args, **kwargs) if tracing.is_on() else _UNTRACED

    return opened


@_if_tracing
def run_span(
    key: str, agent_id: str, run_id: str, request: Request
) -> Iterator[Callable[[Outcome], None]]:
    """One attempt at a run, under the span of whoever sent `request`."""
    attributes = _named("invoke_agent", key, agent_id) | {
        "gen_ai.request.model": request.model,
        "turnkeeper.run.id": run_id,
        "turnkeeper.run.origin": request.origin,
    }
    with tracing.open_span(f"invoke_agent {agent_id}", attributes, request.traceparent) as span:

        def end(outcome: Outcome) -> None:
            span.set_attributes({"turnkeeper.run.status": outcome.status, **_used(outcome.usage)})
            if outcome.model:
                span.set_attribute("gen_ai.response.model", outcome.model.partition("/")[2])
            if outcome.status == "error":
                tracing.mark_failed(span, outcome.error_kind or "unknown")

        yield end


@_if_tracing
def tool_span(
    tool: Tool, call: ToolCall, context: ToolContext
) -> Iterator[Callable[[ToolResult], None]]:
    """A tool's function, from its start to its result."""
    attributes = _named("execute_tool", context.session_key, context.agent_id) | {
        "gen_ai.tool.name": tool.name,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.description": tool.description,
    }
    with tracing.open_span(f"execute_tool {tool.name}", attributes, tracing.traceparent()) as span:
        captures = span.is_recording() and _captures_content()
        if captures:
            span.set_attribute("gen_ai.tool.call.arguments", _json(call.arguments))

        def end(result: ToolResult) -> None:
            if result.is_error:
                tracing.mark_failed(span, "tool_error")
            if captures:
                span.set_attribute("gen_ai.tool.call.result", _text(result.content))

        yield end


@_if_tracing
def compaction_span(
    context: ToolContext, reason: str | None, tokens: int, parent: str | None
) -> Iterator[Callable[[int], None]]:
    """A memory flush, a summary, or both. It ends with the size of the context after a summary."""
    attributes = _named("compact", context.session_key, context.agent_id) | {
        "turnkeeper.compaction.reason": reason or "flush",
        "turnkeeper.compaction.tokens_before": tokens,
    }
    with tracing.open_span(f"compact {context.agent_id}", attributes, parent) as span:
        yield lambda after: span.set_attribute("turnkeeper.compaction.tokens_after", after)


def traced(model: Model, account: Account) -> Model:
    """`model`, with a span for each of its calls."""
    return _TracedModel(model, account) if tracing.is_on() else model


class _TracedModel(ModelWrapper):
    def __init__(self, inner: Model, account: Account) -> None:
        super().__init__(inner)
        self._account = account

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        info, account = self.info, self._account
        attributes = _named("chat", account.session_key, account.agent_id) | {
            "gen_ai.provider.name": _PROVIDERS.get(info.provider, info.provider),
            "gen_ai.request.model": info.id,
            "gen_ai.request.stream": True,
            "gen_ai.request.max_tokens": request.max_output_tokens,
            "gen_ai.request.temperature": request.temperature,
            "turnkeeper.call.purpose": account.purpose,
        }
        parent, began = tracing.traceparent(), trio.current_time()
        first_text_seconds: float | None = None

        def show(piece: str) -> None:
            nonlocal first_text_seconds
            if first_text_seconds is None:
                first_text_seconds = trio.current_time() - began
            on_text(piece)

        with tracing.open_span(f"chat {info.id}", attributes, parent, is_client=True) as span:
            captures = span.is_recording() and _captures_content()
            if captures:
                system = _json(_parts([Text(request.system)]))
                span.set_attribute("gen_ai.system_instructions", system)
                span.set_attribute("gen_ai.input.messages", _json([*map(_said, request.messages)]))
            completion = await self.inner.complete(request, show)
            reason = _FINISH_REASONS.get(completion.stop_reason, completion.stop_reason)
            answered = _used(completion.usage) | {
                "gen_ai.response.model": info.id,
                "gen_ai.response.id": completion.response_id,
                "gen_ai.response.finish_reasons": [reason],
                "gen_ai.response.time_to_first_chunk": first_text_seconds,
            }
            if captures:
                said = _said(AssistantMessage(completion.content)) | {"finish_reason": reason}
                answered["gen_ai.output.messages"] = _json([said])
            span.set_attributes(tracing.present(answered))
            return completion


def _named(operation: str, key: str, agent_id: str) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.conversation.id": key or None,
        "gen_ai.agent.name": agent_id,
    }


def _used(usage: Usage | None) -> dict[str, Any]:
    """In the conventions, input tokens include the cached ones."""
    if usage is None:
        return {}
    return {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write,
    }


def _captures_content() -> bool:
    return os.environ.get(CAPTURE_CONTENT, "").lower() in ("true", "span_only", "span_and_event")


def _said(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolResultMessage):
        part = {"type": "tool_call_response", "id": message.tool_call_id, "response": message.text}
        return {"role": "tool", "parts": [part]}
    role = "assistant" if isinstance(message, AssistantMessage) else "user"
    return {"role": role, "parts": _parts(message.blocks)}


def _parts(blocks: Sequence[Block]) -> list[dict[str, Any]]:
    """A picture or a document is only named: its bytes would swamp a collector."""

    def part(block: Block) -> dict[str, Any]:
        match block:
            case Text():
                return {"type": "text", "content": block.text}
            case Thinking():
                return {"type": "reasoning", "content": block.thinking}
            case ToolCall():
                call = {"id": block.id, "name": block.name, "arguments": block.arguments}
                return {"type": "tool_call", **call}
            case _:
                return {"type": "attachment", "mime_type": block.mime_type}

    return [part(block) for block in blocks]


def _text(blocks: Sequence[Block]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, Text))


def _json(value: object) -> str:
    return jsontext.encode(value).decode()
