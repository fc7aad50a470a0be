"""The `sessions.*` methods that list and find sessions. None changes anything."""

from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json, preview_of
from turnkeeper.protocol.params import sessions
from turnkeeper.protocol.params.chat import Route
from turnkeeper.protocol.rows import defaults_of, row_of
from turnkeeper.runtime.handles.info import SessionInfo
from turnkeeper.runtime.handles.session import Session
from turnkeeper.sessions.listing import Query

MAX_ROWS = 10_000

_PREVIEW_CHARS = 240
_PREVIEW_MESSAGES = 10  # How many messages are read for a preview, at most.


async def sessions_list(call: Call, params: sessions.List) -> Json:
    """List sessions, pinned first and then newest first, 10,000 at most.

    Gives `{sessions, totalCount, hasMore, nextOffset, defaults}`. A session's `state` is `waiting`
    if it has an open wait or a parked run, and `failed` if its last run did.
    """
    config, now, limit = call.config, call.now_ms(), min(params.limit, MAX_ROWS)
    agent_ids = [params.agent_id.lower()] if params.agent_id else list(config.agents)
    query = Query(
        agent_ids=agent_ids if params.agent_id or params.configured_agents_only else None,
        archived=params.archived,
        updated_since=params.active_minutes and now - params.active_minutes * 60_000,
        label=params.label,
        spawned_by=params.spawned_by and call.session(params.spawned_by).key,
        search=params.search.strip() or None,
        state=None if params.state == "waiting" else params.state,
        keys=await _waiting(call) if params.state == "waiting" else None,
        offset=params.offset,
        limit=limit,
    )
    page = await call.sessions(query)
    end = params.offset + len(page.sessions)
    agent = config.agents.get(agent_ids[0]) if params.agent_id else None
    return {
        "ts": now,
        "path": call.store_path(agent_ids),
        "count": len(page.sessions),
        "totalCount": page.total,
        "limitApplied": limit,
        "nextOffset": end if end < page.total else None,
        "hasMore": end < page.total,
        "defaults": defaults_of(call.runtime.models.describe(agent or call.agent())),
        "sessions": [await _described(call, info, params) for info in page.sessions],
    }


async def sessions_describe(call: Call, params: sessions.Describe) -> Json:
    """Gives `{session}`, which is null if there is no such session."""
    info = await call.session(params.key, params.agent_id).info()
    return {"session": info and await _described(call, info, params)}


async def sessions_resolve(call: Call, params: sessions.Resolve) -> Json:
    """Find a session by one of `key`, `sessionId` and `label`. Gives `{ok, key}`."""
    names = list(filter(None, (params.key, params.session_id, params.label)))
    if len(names) != 1:
        raise InvalidRequestError("Give exactly one of key, sessionId and label.")
    parent = params.spawned_by and call.session(params.spawned_by).key
    if params.key:
        info = await call.session(params.key, params.agent_id).info()
        is_match = info and parent in (None, info.row.spawned_by, info.row.parent_session_key)
        found = [info.key] if info and is_match else []
    else:
        agent_ids = [params.agent_id.lower()] if params.agent_id else None
        query = Query(
            agent_ids=agent_ids, label=params.label, session_id=params.session_id, spawned_by=parent
        )
        pages = [await call.sessions(replace(query, archived=each)) for each in (False, True)]
        found = [info.key for page in pages for info in page.sessions]
    if len(found) > 1:
        raise InvalidRequestError(f"Multiple sessions found: {', '.join(found)}")
    if not found and not params.allow_missing:
        raise InvalidRequestError(f"No session found: {names[0]}")
    return {"ok": True, "key": found[0]} if found else {"ok": False}


async def sessions_route(call: Call, params: Route) -> Json:
    """Gives the `{key}` of a chat. It makes no session."""
    return {"key": call.session(params.inbound()).key}


async def _waiting(call: Call) -> set[str]:
    busy = call.runtime.activity(MAX_ROWS).busiest
    parked = {actor.key for actor in busy if actor.doing == "waiting for model"}
    return parked | await call.runtime.storage.waits.sessions()


async def _described(call: Call, info: SessionInfo, wanted: sessions.Described) -> Json:
    view, title = row_of(info), call.caller.grant.view.title(info.row)
    if wanted.include_last_message and (last := await _last_words(call, call.session(info.key))):
        view["lastMessagePreview"] = last
    if wanted.include_derived_titles:
        title = title or await call.hub.titles.of(call.session(info.key), info.row)
        view |= {"derivedTitle": title} if title else {}
    return view


async def _last_words(call: Call, session: Session) -> str | None:
    for count in (1, _PREVIEW_MESSAGES):  # The very last message is nearly always enough.
        end = await call.history(session, count)
        for preview in filter(None, (preview_of(e, _PREVIEW_CHARS) for e in end.entries[::-1])):
            if preview["role"] in ("user", "assistant"):
                return str(preview["text"])
        if not end.has_more:
            break
    return None
