"""From the challenge to `hello-ok`."""

import logging

import msgspec
from trio_websocket import WebSocketConnection

from turnkeeper import __version__
from turnkeeper.access import token_filter
from turnkeeper.access.origin import Visitor
from turnkeeper.access.token_policy import GUEST_PARAMS
from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.gateway.dispatch import receive
from turnkeeper.gateway.hub import EVENTS, Hub
from turnkeeper.gateway.subscriptions import Client
from turnkeeper.gateway.wire import Code, Wire
from turnkeeper.methods.call import Call
from turnkeeper.methods.system import health
from turnkeeper.methods.table import METHODS
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import ADMIN, PROTOCOL, READ, RequestFrame
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params.connect import Connect
from turnkeeper.protocol.params.system import Probe
from turnkeeper.protocol.reading import (
    BadFrameError,
    DetailedError,
    failure_of,
    read_params,
    read_request,
)
from turnkeeper.sessions.keys import main_key
from turnkeeper.storage.sql import tokens

logger = logging.getLogger(__name__)

_PROBE_PROTOCOL = 3
_CONNECT = msgspec.json.Decoder(Connect)


class _MismatchError(DetailedError):
    def __init__(self, params: Connect) -> None:
        super().__init__(
            "protocol mismatch",
            code="PROTOCOL_MISMATCH",
            clientMinProtocol=params.min_protocol,
            clientMaxProtocol=params.max_protocol,
            expectedProtocol=PROTOCOL,
            minimumProbeProtocol=_PROBE_PROTOCOL,
        )


async def shake_hands(
    hub: Hub, socket: WebSocketConnection, wire: Wire, visitor: Visitor
) -> Client | None:
    """`None` if the visitor is turned away."""
    clock, request = hub.runtime.clock, None
    wire.send(frames.event("connect.challenge", {"nonce": clock.new_id(), "ts": clock.now_ms()}))
    try:
        with wire.first_message:
            request = read_request(await receive(socket))
        if request is None:
            wire.close(Code.TOO_BIG if wire.first_message.cancelled_caught else Code.NORMAL)
            return None
        params = _connect_params(request)
        token = await _end_users_token(hub, params.auth.token)
        client = Client(wire, hub.doorman.admit(visitor, params, token), params.caps)
        client.is_openclaws_tui = params.client.id == "openclaw-tui"
        call = Call(hub, client, request.id)
        call.respond(await _hello(call, params))
    except TurnkeeperError as error:
        logger.warning("Refused a connection from %s: %s", visitor.address, error)
        bad_id = error.request_id if isinstance(error, BadFrameError) else ""
        wire.send(frames.refusal(request.id if request else bad_id, failure_of(error)))
        mismatch = isinstance(error, _MismatchError)
        wire.close(Code.PROTOCOL_ERROR if mismatch else Code.POLICY, str(error))
        return None
    wire.admit()
    return client


async def _end_users_token(hub: Hub, secret: str) -> tokens.Token | None:
    if not secret.startswith(tokens.PREFIX):
        return None
    token = await hub.runtime.storage.tokens.find(secret)
    return token if token and token.is_valid(hub.runtime.clock.now_ms()) else None


def _connect_params(request: RequestFrame) -> Connect:
    if request.method != "connect":
        raise InvalidRequestError("invalid handshake: first request must be connect")
    params = read_params(request, _CONNECT)
    oldest = _PROBE_PROTOCOL if params.client.mode == "probe" else PROTOCOL
    if params.min_protocol > PROTOCOL or params.max_protocol < oldest:
        raise _MismatchError(params)
    return params


async def _hello(call: Call, params: Connect) -> Json:
    config, grant = call.config, call.client.grant
    snapshot: Json = {
        "presence": [],
        "health": await health(call, Probe())
        if grant.allows(READ) and not grant.token
        else {"ok": True},
        "stateVersion": {"presence": 0, "health": 0},
        "uptimeMs": call.now_ms() - call.runtime.started_at,
        "sessionDefaults": {
            "defaultAgentId": config.default_agent_id,
            "mainKey": config.session.main_key,
            "mainSessionKey": main_key(config.default_agent_id, config),
            "scope": "per-sender",
        },
    }
    if grant.allows(ADMIN):
        snapshot |= {"configPath": str(config.path), "stateDir": str(config.state_dir)}
        snapshot["authMode"] = call.hub.doorman.kind
    capabilities = [frames.TOOL_EVENTS, frames.SESSION_SCOPED_EVENTS]
    return {
        "type": "hello-ok",
        "protocol": PROTOCOL,
        "server": {"version": __version__, "connId": call.runtime.clock.new_id()},
        "features": {
            "methods": list(GUEST_PARAMS if grant.token else METHODS),
            "events": token_filter.EVENTS if grant.token else EVENTS,
            "capabilities": capabilities,
        },
        "snapshot": snapshot,
        "auth": {"role": params.role, "scopes": grant.scopes},
        "policy": {
            "maxPayload": frames.MAX_FRAME_BYTES,
            "maxBufferedBytes": frames.MAX_BUFFERED_BYTES,
            "tickIntervalMs": frames.TICK_SECONDS * 1000,
        },
    }
