"""The methods that read a conversation, and the one that adds a note to it."""

import msgspec

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.agents import agents_list, chat_metadata
from turnkeeper.methods.call import Call
from turnkeeper.protocol.frames import MAX_FRAME_BYTES
from turnkeeper.protocol.messages import Json, message_of, page_of, preview_of
from turnkeeper.protocol.params import Params, sessions
from turnkeeper.protocol.params.chat import ChatHistory, ChatInject, MessageGet
from turnkeeper.protocol.params.system import OfAgent
from turnkeeper.protocol.rows import defaults_of, row_of
from turnkeeper.transcript.history import is_shown

_ENVELOPE_BYTES = 8192


async def chat_history(call: Call, params: ChatHistory) -> Json:
    session = call.session(params.session_key, params.agent_id)
    history = await session.history(params.limit, params.offset)
    offset = params.offset or 0
    messages = page_of(history.entries, params.max_chars, history.total and history.total - offset)
    has_more = history.has_more or len(messages) < len(history.entries)
    info, agent = call.info(session), call.config.agents.get(session.agent_id)
    page: Json = {
        "sessionKey": session.key,
        "messages": messages,
        "offset": offset,
        "nextOffset": offset + len(messages) if has_more else None,
        "hasMore": has_more,
        "totalMessages": history.total,
        "sessionId": info.row.session_id or None,
        "defaults": defaults_of(call.runtime.models.describe(agent) if agent else None),
        "sessionInfo": row_of(info),
        "thinkingLevel": info.row.thinking_level or "off",
        "verboseLevel": info.row.verbose_level,
    }
    if runs := session.active_runs():
        page["inFlightRun"] = {"runId": runs[0].id, "text": jsontext.well_formed(runs[0].text)}
    return {name: value for name, value in page.items() if value is not None}


async def chat_startup(call: Call, params: ChatHistory) -> Json:
    return await chat_history(call, params) | {
        "agentsList": await agents_list(call, Params()),
        "metadata": await chat_metadata(call, OfAgent()),
    }


async def chat_message_get(call: Call, params: MessageGet) -> Json:
    entry = await call.session(params.session_key, params.agent_id).entry(params.message_id)
    if entry is None or not is_shown(entry):
        return {"ok": False, "unavailableReason": "not_visible" if entry else "not_found"}
    message = jsontext.encode(message_of(entry, params.max_chars))
    if len(message) > MAX_FRAME_BYTES - _ENVELOPE_BYTES:
        return {"ok": False, "unavailableReason": "oversized"}
    return {"ok": True, "message": msgspec.Raw(message)}


async def chat_inject(call: Call, params: ChatInject) -> Json:
    session = await call.existing(params.session_key, params.agent_id)
    entry = await session.inject(params.message, params.label)
    fields = {"message": entry.message, "messageId": entry.id}
    call.hub.relay.aside(session.key, f"inject-{entry.id}", fields)
    return {"ok": True, "messageId": entry.id}


async def sessions_get(call: Call, params: sessions.Get) -> Json:
    history = await call.session(params.key, params.agent_id).history(params.limit)
    return {"messages": page_of(history.entries, last_seq=history.total)}


async def sessions_search(call: Call, params: sessions.Search) -> Json:
    if not (params.query.strip() or params.around):
        raise InvalidRequestError("invalid sessions.search params: query or around is required")
    session = call.session(params.key, params.agent_id)
    return {"key": session.key, "results": await session.search(params.query, around=params.around)}


async def sessions_preview(call: Call, params: sessions.Preview) -> Json:
    previews = []
    for key in params.keys:
        session = call.session(key)
        entries = (await session.history(params.limit)).entries
        items = list(filter(None, (preview_of(entry, params.max_chars) for entry in entries)))
        status = "ok" if items else "empty" if await session.info() else "missing"
        previews.append({"key": key, "status": status, "items": items})
    return {"ts": call.now_ms(), "previews": previews}
