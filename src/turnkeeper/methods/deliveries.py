"""The handlers of `deliveries.*`: the replies that a channel adapter passes on."""

from functools import partial

from turnkeeper.methods.call import Call
from turnkeeper.methods.caller import Caller
from turnkeeper.protocol.events import Event
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Name, Params
from turnkeeper.runtime.handles.deliveries import Deliveries


class OfChannel(Params, frozen=True):
    channel: Name | None = None
    account: Name | None = None


class Confirm(Params, frozen=True):
    id: Name


async def deliveries_subscribe(call: Call, params: OfChannel) -> Json:
    """Start `delivery` events, the unconfirmed ones first."""
    reader = call.runtime.deliveries(params.channel, params.account)
    call.start_feed(params, partial(_deliver, call.caller, reader))
    return {"subscribed": True}


async def deliveries_confirm(call: Call, params: Confirm) -> Json:
    """Confirm that a reply was delivered. Gives `{confirmed}`: false if it already was."""
    return {"ok": True, "confirmed": await call.runtime.deliveries().confirm(params.id)}


async def _deliver(caller: Caller, reader: Deliveries) -> None:
    try:
        async for delivery in reader:
            await caller.tell_when_ready(Event("delivery", delivery, numbered=False))
    finally:
        reader._close()  # The adapter may connect to another node next.
