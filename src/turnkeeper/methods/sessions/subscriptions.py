"""The `sessions.*` methods that start and end a caller's events."""

from collections import deque
from functools import partial

import trio

from turnkeeper.errors import UnavailableError
from turnkeeper.methods.call import Call
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.messages import MAX_MESSAGE_BYTES, Json, bounded
from turnkeeper.protocol.params import Params, sessions
from turnkeeper.protocol.rows import in_flight
from turnkeeper.runtime.handles.session import Session
from turnkeeper.transcript.entries import Entry

PEER_POLL_SECONDS = 5
"""Other gateways' events can be lost. In a cluster, a feed also reads storage this often."""


async def sessions_subscribe(call: Call, params: Params) -> Json:
    """Start the `session*` events of every session."""
    call.hub.audience.subscribe(call.caller)
    return {"subscribed": True}


async def sessions_unsubscribe(call: Call, params: Params) -> Json:
    """End the events that `sessions.subscribe` started."""
    call.hub.audience.unsubscribe(call.caller)
    return {"subscribed": False}


async def messages_subscribe(call: Call, params: sessions.Subscribe) -> Json:
    """Start every event of one session, which need not exist yet.

    With `after`, the messages since that one are replayed first.
    """
    session, caller = call.session(params.key, params.agent_id), call.caller
    after = params.after
    missed = deque(() if after is None else await session.entries_after(after, attachments=False))
    if params.after is None:
        caller.stop_feed(session.key)
    else:
        call.start_feed(session.key, partial(_follow, call, session, params.after, missed))
    call.hub.audience.subscribe(caller, session.key)
    answer: Json = {"subscribed": True, "key": session.key}
    if runs := session.active_runs():
        answer["inFlightRun"] = in_flight(runs[0])
    return answer


async def messages_unsubscribe(call: Call, params: sessions.OfSession) -> Json:
    """End the events of one session."""
    key = call.session(params.key, params.agent_id).key
    call.hub.audience.unsubscribe(call.caller, key)
    call.caller.stop_feed(key)
    return {"subscribed": False, "key": key}


async def _follow(call: Call, session: Session, after: str, entries: deque[Entry]) -> None:
    """Send `entries`, then every later message. It reads storage, and so misses none."""
    caller, ownership = call.caller, call.runtime.storage.ownership
    await trio.lowlevel.checkpoint()  # In case it was stopped before it began.
    feed = caller.feeds[session.key]
    feed.wake()  # Something may have been stored since `entries` were read.
    while True:
        while entries:
            entry = entries.popleft()
            ids = {"sessionKey": session.key, "agentId": session.agent_id, "messageId": entry.id}
            payload = ids | {"message": bounded(entry, MAX_MESSAGE_BYTES)}
            await caller.tell_when_ready(Event("session.message", payload, entry, numbered=False))
            after = entry.id
        with trio.move_on_after(PEER_POLL_SECONDS if ownership.has_peers else float("inf")):
            await feed.wait()
        try:
            entries += await session.entries_after(after, attachments=False)
        except UnavailableError:
            await trio.sleep(PEER_POLL_SECONDS)
            feed.wake()
