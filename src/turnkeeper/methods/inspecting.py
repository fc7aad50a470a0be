"""The methods that look inside a session and the runtime. None of them changes anything."""

from typing import Annotated

from msgspec import Meta, to_builtins

from turnkeeper import jsontext
from turnkeeper.compaction.budget import total_tokens
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import MAX_TEXT_CHARS, Json
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.params.sessions import OfSession
from turnkeeper.runtime.handles.inspection import TokenHistory
from turnkeeper.transcript.messages import Block, Document, Image, Message, Text, Thinking, ToolCall


class Context(OfSession, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=0, le=1000)] = 200
    max_chars: Annotated[int, Meta(ge=1, le=500_000)] = MAX_TEXT_CHARS


class Tokens(OfSession, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 1000


class Activity(Params, frozen=True):
    limit: Annotated[int, Meta(ge=0, le=1000)] = 50


async def sessions_context(call: Call, params: Context) -> Json:
    """What the model would be sent next. The summary, and the newest `limit` other messages."""
    session = call.session(params.key, params.agent_id)
    request = await session.next_request()
    start = int(request.starts_with_summary)
    summary, recent = request.messages[:start], request.messages[start:]
    omitted = max(len(recent) - params.limit, 0)
    return {
        "key": session.key,
        "model": request.model.ref,
        "tokens": request.size.tokens,
        "counted": request.size.counted,
        "windowTokens": request.budget.window_tokens,
        "triggerTokens": request.budget.trigger_tokens,
        "estimates": {
            "system": request.system_tokens,
            "tools": request.tool_tokens,
            "summary": total_tokens(summary),
            "messages": total_tokens(recent),
        },
        "system": request.system,
        "tools": request.tools,
        "summary": summary[0].text if summary else None,
        "omittedMessages": omitted,
        "messages": [_outline(message, params.max_chars) for message in recent[omitted:]],
    }


async def sessions_tokens(call: Call, params: Tokens) -> TokenHistory:
    """The size of each model call among the newest `limit` messages, and the compactions."""
    return await call.session(params.key, params.agent_id).token_history(params.limit)


async def runtime_activity(call: Call, params: Activity) -> Json:
    """Busy actors, their queues and their locks."""
    return {
        **to_builtins(call.runtime.activity(params.limit)),
        "connections": len(call.hub.audience.clients),
        "loopLagMs": round(call.runtime.statistics.loop_lag.last_seconds * 1000, 1),
    }


def _outline(message: Message, max_chars: int) -> Json:
    text = "\n".join(map(_as_text, message.blocks))
    return {
        "role": message.__struct_config__.tag,
        "tokens": message.tokens,
        "text": text[:max_chars],
        "truncated": len(text) > max_chars,
    }


def _as_text(block: Block) -> str:
    match block:
        case Text():
            return block.text
        case Thinking():
            return f"[thinking] {block.thinking}"
        case Image() | Document():
            return f"[{block.mime_type}]"
        case ToolCall():
            return f"{block.name}({jsontext.encode(block.arguments).decode()})"
