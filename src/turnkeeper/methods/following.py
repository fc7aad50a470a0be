"""Subscriptions that read from storage, and so miss nothing: messages, and replies to deliver."""

from collections import deque
from functools import partial

import trio

from turnkeeper.errors import UnavailableError
from turnkeeper.gateway.subscriptions import Client
from turnkeeper.methods.call import Call
from turnkeeper.protocol import frames
from turnkeeper.protocol.messages import MAX_MESSAGE_BYTES, Json, bounded
from turnkeeper.protocol.params import Name, Params, sessions
from turnkeeper.runtime.handles.deliveries import Deliveries
from turnkeeper.runtime.handles.session import Session
from turnkeeper.transcript.entries import Entry

PEER_POLL_SECONDS = 5
"""Other gateways' events can be lost, so where there are any, a follower also looks by itself."""


class Subscribe(sessions.OfSession, frozen=True, kw_only=True):
    after: str | None = None
    """The last `messageId` seen, or `""` for none. Later messages are replayed first."""


class OfChannel(Params, frozen=True):
    channel: Name | None = None
    account: Name | None = None


class Confirm(Params, frozen=True):
    id: Name


async def messages_subscribe(call: Call, params: Subscribe) -> Json:
    session, client = call.session(params.key, params.agent_id), call.client
    missed = deque(() if params.after is None else await session.entries_after(params.after))
    if params.after is None:
        client.stop_feed(session.key)
    else:
        call.start_feed(session.key, partial(_follow, call, session, params.after, missed))
    call.hub.audience.subscribe(client, session.key)
    answer: Json = {"subscribed": True, "key": session.key}
    if runs := session.active_runs():
        answer["inFlightRun"] = {"runId": runs[0].id, "text": runs[0].text}
    return answer


async def messages_unsubscribe(call: Call, params: sessions.OfSession) -> Json:
    key = call.session(params.key, params.agent_id).key
    call.hub.audience.unsubscribe(call.client, key)
    call.client.stop_feed(key)
    return {"subscribed": False, "key": key}


async def deliveries_subscribe(call: Call, params: OfChannel) -> Json:
    reader = call.runtime.deliveries(params.channel, params.account)
    call.start_feed(params, partial(_deliver, call.client, reader))
    return {"subscribed": True}


async def deliveries_confirm(call: Call, params: Confirm) -> Json:
    return {"ok": True, "confirmed": await call.runtime.deliveries().confirm(params.id)}


async def _follow(call: Call, session: Session, after: str, entries: deque[Entry]) -> None:
    client, ownership = call.client, call.runtime.storage.ownership
    await trio.lowlevel.checkpoint()  # In case it was stopped before it began.
    feed = client.feeds[session.key]
    feed.wake()  # Something may have been stored since `entries` were read.
    while True:
        while entries:
            entry = entries.popleft()
            ids = {"sessionKey": session.key, "agentId": session.agent_id, "messageId": entry.id}
            await client.tell_in_time(
                frames.event(
                    "session.message", ids | {"message": bounded(entry, MAX_MESSAGE_BYTES)}
                )
            )
            after = entry.id
        with trio.move_on_after(PEER_POLL_SECONDS if ownership.has_peers else float("inf")):
            await feed.wait()
        try:
            entries += await session.entries_after(after)
        except UnavailableError:
            await trio.sleep(PEER_POLL_SECONDS)
            feed.wake()


async def _deliver(client: Client, reader: Deliveries) -> None:
    async for delivery in reader:
        await client.tell_in_time(frames.event("delivery", delivery))
