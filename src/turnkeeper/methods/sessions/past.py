"""The handlers of `sessions.past.*`. `chat.history` reads a past."""

from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import sessions


async def past_list(call: Call, params: sessions.OfSession) -> Json:
    """List the conversations that a session has left, newest first.

    Gives `{past: [{id, reason, endedAt, messages, preview}]}`.
    """
    session = call.session(*params.target)
    return {"key": session.key, "past": await session.pasts()}


async def past_restore(call: Call, params: sessions.OfPast) -> Json:
    """Abort all runs, and go on from the end of a past. Gives `{key, sessionId, entry}`."""
    session = await call.existing(params.target)
    row = await session.restore_past(params.past_id)
    place = {"key": session.key, "sessionId": row.session_id}
    return {"ok": True, **place, "entry": call.stored_row(session, row)}
