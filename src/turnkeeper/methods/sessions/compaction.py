"""The handlers of `sessions.compact` and `sessions.compaction.*`."""

from turnkeeper.errors import CompactionError, InvalidRequestError, RunFailedError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import sessions
from turnkeeper.runtime.actor.summaries import with_whole_summary
from turnkeeper.runtime.handles.session import Session
from turnkeeper.sessions.rows import Checkpoint


async def sessions_compact(call: Call, params: sessions.Compact) -> Json:
    """Summarise the context. Gives `{ok, compacted, result}`, or `ok: false` with a `reason`.

    `maxLines` keeps that many lines and writes no summary.
    """
    session = call.session(params.key, params.agent_id)
    answer = {"ok": True, "key": session.key, "compacted": False}
    if params.max_lines:
        kept = await session.trim(params.max_lines)
        return answer if kept is None else answer | {"compacted": True, "kept": kept}
    call.leave_place()  # A summary takes long, and an abort must be able to follow it.
    try:
        summary = await session.compact(params.focus)
    except (CompactionError, RunFailedError) as error:
        return answer | {"ok": False, "reason": str(error)}
    if summary is None:
        if call.info(session).row.session_id:
            return answer | {"ok": False, "reason": "There is nothing to compact."}
        return answer | {"reason": "There is no such session."}
    result = {
        "summary": summary.text,
        "firstKeptEntryId": summary.first_kept_entry_id,
        "tokensBefore": summary.tokens_before,
        "tokensAfter": summary.tokens_after,
        "details": summary.details,
    }
    return answer | {"compacted": True, "result": result}


async def compaction_list(call: Call, params: sessions.OfSession) -> Json:
    """Gives `{checkpoints}`, newest first, each with the start of its summary."""
    session = call.session(params.key, params.agent_id)
    return {"ok": True, "key": session.key, "checkpoints": await _checkpoints(session)}


async def compaction_get(call: Call, params: sessions.OfCheckpoint) -> Json:
    """Gives `{checkpoint}`, with its whole summary."""
    session, checkpoint = await _find(call, params)
    checkpoint = await with_whole_summary(call.runtime.storage, session.key, checkpoint)
    return {"ok": True, "key": session.key, "checkpoint": checkpoint}


async def compaction_branch(call: Call, params: sessions.FromCheckpoint) -> Json:
    """Make a new session with the context just after a compaction, or just `before` it.

    Gives `{key, sessionId, entry}`.
    """
    source, checkpoint = await _find(call, params)
    session = await source.branch(checkpoint.checkpoint_id, before=params.before)
    return _continued(call, session, checkpoint) | {"sourceKey": source.key}


async def compaction_restore(call: Call, params: sessions.FromCheckpoint) -> Json:
    """Do as `sessions.compaction.branch` does, but in this session."""
    session, checkpoint = await _find(call, params)
    await session.restore(checkpoint.checkpoint_id, before=params.before)
    return _continued(call, session, checkpoint)


async def _checkpoints(session: Session) -> list[Checkpoint]:
    """The session's checkpoints, newest first."""
    info = await session.info()
    stored = (info.row.compaction_checkpoints if info else None) or ()
    return sorted(stored, key=lambda each: each.created_at)[::-1]


async def _find(call: Call, params: sessions.OfCheckpoint) -> tuple[Session, Checkpoint]:
    session = await call.existing(params.target)
    for checkpoint in await _checkpoints(session):
        if checkpoint.checkpoint_id == params.checkpoint_id:
            return session, checkpoint
    raise InvalidRequestError(f"checkpoint not found: {params.checkpoint_id}")


def _continued(call: Call, session: Session, checkpoint: Checkpoint) -> Json:
    row = call.info(session).row
    place = {"key": session.key, "sessionId": row.session_id}
    return {"ok": True, **place, "checkpoint": checkpoint, "entry": call.stored_row(session, row)}
