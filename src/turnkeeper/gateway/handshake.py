"""From the challenge to `hello-ok`."""

import logging

import msgspec

from turnkeeper import __version__
from turnkeeper.access.auth import Authenticator
from turnkeeper.access.origin import RemotePeer
from turnkeeper.access.token_policy import END_USER_PARAMS
from turnkeeper.errors import InvalidRequestError, QuotaError, TurnkeeperError
from turnkeeper.gateway.connection import Connection
from turnkeeper.gateway.wire import Code, Wire
from turnkeeper.methods.call import Call
from turnkeeper.methods.hub import Hub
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
    hub: Hub,
    authenticator: Authenticator,
    wire: Wire,
    peer: RemotePeer,
) -> Connection | None:
    """Answer the client's `connect`. Returns `None`, with the wire closed, if it is refused."""
    clock, request = hub.runtime.clock, None
    wire.send(frames.event("connect.challenge", {"nonce": clock.new_id(), "ts": clock.now_ms()}))
    try:
        if (data := await wire.receive()) is None or (request := read_request(data)) is None:
            wire.close()
            return None
        params = _connect_params(request)
        authenticator.check_origin(peer)
        secret = getattr(params.auth, authenticator.kind)
        scopes = params.scopes if params.role == "operator" else ()
        grant = await authenticator.log_in(peer, secret, params.auth.token, scopes)
        if share := hub.gate.share(grant):
            wire.line = share.connection(lambda: wire.backlog_bytes)
        connection = Connection(wire, grant, params.caps)
        connection.is_openclaws_tui = params.client.id == "openclaw-tui"
        hello = await _hello(Call(hub, connection), params, authenticator.kind)
        wire.send(frames.response(request.id, hello))
    except TurnkeeperError as error:
        if isinstance(error, QuotaError) and grant.token:
            hub.gate.quotas.report(grant.token.sender.id, error)
        else:
            logger.warning("Refused a connection from %s: %s", peer.address, error)
        bad_id = error.request_id if isinstance(error, BadFrameError) else ""
        wire.send(frames.refusal(request.id if request else bad_id, failure_of(error)))
        mismatch = isinstance(error, _MismatchError)
        code = Code.TRY_LATER if isinstance(error, QuotaError) else Code.POLICY
        wire.close(Code.PROTOCOL_ERROR if mismatch else code, str(error))
        return None
    wire.admit()
    return connection


def _connect_params(request: RequestFrame) -> Connect:
    if request.method != "connect":
        raise InvalidRequestError("invalid handshake: first request must be connect")
    params = read_params("connect", bytes(request.params), _CONNECT)
    oldest = _PROBE_PROTOCOL if params.client.mode == "probe" else PROTOCOL
    if params.min_protocol > PROTOCOL or params.max_protocol < oldest:
        raise _MismatchError(params)
    if params.role not in ("operator", "node"):
        raise InvalidRequestError("invalid role")
    return params


async def _hello(call: Call, params: Connect, auth_mode: str) -> Json:
    config, grant = call.config, call.caller.grant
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
        snapshot["authMode"] = auth_mode
    reach = {"sessions": grant.token.sessions} if grant.token else {}
    capabilities = [frames.TOOL_EVENTS, frames.SESSION_SCOPED_EVENTS]
    return {
        "type": "hello-ok",
        "protocol": PROTOCOL,
        "server": {"version": __version__, "connId": call.runtime.clock.new_id()},
        "features": {
            "methods": list(END_USER_PARAMS if grant.token else METHODS),
            "events": grant.view.events,
            "capabilities": capabilities,
        },
        "snapshot": snapshot,
        "auth": {"role": params.role, "scopes": grant.scopes, **reach},
        "policy": {
            "maxPayload": frames.MAX_FRAME_BYTES,
            "maxBufferedBytes": frames.MAX_BUFFERED_BYTES,
            "tickIntervalMs": frames.TICK_SECONDS * 1000,
        },
    }
