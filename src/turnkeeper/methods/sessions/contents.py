"""The `sessions.*` methods that read a conversation. None changes anything."""

from msgspec import to_builtins

from turnkeeper import jsontext
from turnkeeper.compaction.budget import total_tokens
from turnkeeper.compaction.fullness import fullness_of
from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json, page_of, preview_of
from turnkeeper.protocol.params import sessions
from turnkeeper.protocol.rows import row_of
from turnkeeper.runtime.handles.inspection import TokenHistory
from turnkeeper.transcript.messages import Block, Document, Image, Message, Text, Thinking, ToolCall

_SESSIONS_FOUND = 20


async def sessions_get(call: Call, params: sessions.Get) -> Json:
    """Gives the newest `{messages}`."""
    history = await call.history(call.session(*params.target), params.limit)
    return {"messages": page_of(history.entries, last_seq=history.total)}


async def sessions_preview(call: Call, params: sessions.Preview) -> Json:
    """Gives `{previews: [{key, status, items: [{role, text}]}]}`."""
    previews = []
    for key in params.keys:
        session = call.session(key)
        entries = (await call.history(session, params.limit)).entries
        items = list(filter(None, (preview_of(entry, params.max_chars) for entry in entries)))
        status = "ok" if items else "empty" if await session.info() else "missing"
        previews.append({"key": key, "status": status, "items": items})
    return {"ts": call.now_ms(), "previews": previews}


async def sessions_search(call: Call, params: sessions.Search) -> Json:
    """Search one session's whole past, or read `around` a message id. With no `key`, find the
    sessions in which all the words were said.

    Gives `{results: [{messageId, role, text, timestamp}]}`. With no `key`, each result has its
    `sessionKey` and `sessionInfo`, and `indexing: {done, total}` marks a partial answer.
    """
    if not (params.query.strip() or params.around):
        raise InvalidRequestError("invalid sessions.search params: query or around is required")
    if params.key:
        session = call.session(params.key, params.agent_id)
        hits = await call.search(session, params.query, params.around)
        return {"key": session.key, "results": hits[: params.limit]}
    if params.around:
        raise InvalidRequestError("invalid sessions.search params: around needs a key")
    found = await call.search_all(params.query, params.agent_id, params.limit or _SESSIONS_FOUND)
    results = [
        to_builtins(hit) | {"sessionInfo": row_of(call.info(call.session(hit.session_key)))}
        for hit in found
    ]
    return {"results": results} | ({"indexing": found.indexing} if found.indexing else {})


async def sessions_context(call: Call, params: sessions.Context) -> Json:
    """Show what the model would be sent next, with the newest `limit` messages.

    Gives `{system, tools, summary, messages, tokens, windowTokens, used, resetDue?}`. `used` is the
    figure that `/status` gives. `offset` leaves out that many of the newest messages.
    """
    session = call.session(params.key, params.agent_id)
    request = await session.next_request()
    start = int(request.starts_with_summary)
    summary, recent = request.messages[:start], request.messages[start:]
    end = max(len(recent) - params.offset, 0)
    omitted = max(end - params.limit, 0)
    used = fullness_of(call.info(session).row, request.model, call.agent(session.agent_id))
    return {
        "key": session.key,
        "model": request.model.ref,
        "tokens": request.size.tokens,
        "counted": request.size.counted,
        "windowTokens": request.budget.window_tokens,
        "triggerTokens": request.budget.trigger_tokens,
        "used": used,
        "resetDue": request.reset_due,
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
        "messages": [_outline(message, params.max_chars) for message in recent[omitted:end]],
    }


async def sessions_tokens(call: Call, params: sessions.Tokens) -> TokenHistory:
    """Gives the size of each model call among the newest `limit` messages, and the compactions."""
    return await call.session(params.key, params.agent_id).token_history(params.limit)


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
