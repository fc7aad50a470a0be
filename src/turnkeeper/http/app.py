"""The ASGI app: who is asking, which route serves them, and what an error looks like.

A request passes these in order: its route, its origin, its caller, its body's size, and then the
gate, which every route reaches through `HttpRequest.as_method` or `dispatch`. No body is read
before the caller is known.
"""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from http import HTTPStatus

from turnkeeper import tracing
from turnkeeper.access.auth import Authenticator, UnauthenticatedError
from turnkeeper.access.grant import ForbiddenError, Grant
from turnkeeper.access.origin import RemotePeer, remote_peer
from turnkeeper.errors import InvalidRequestError, RunFailedError, UnavailableError
from turnkeeper.http import cors, probes
from turnkeeper.http.exchange import Exchange, HttpError, Receive, Scope, Send
from turnkeeper.http.request import HttpRequest
from turnkeeper.http.retries import Retries
from turnkeeper.http.run_watch import RunWatches
from turnkeeper.methods import dispatch
from turnkeeper.methods.call import Call
from turnkeeper.methods.caller import Caller
from turnkeeper.methods.hub import Hub
from turnkeeper.protocol.frames import Failure


class App:
    """Made by `open_app`. It runs on the runtime's own trio loop."""

    def __init__(self, hub: Hub, authenticator: Authenticator) -> None:
        self._hub, self._authenticator = hub, authenticator
        self._config = hub.runtime.config.gateway
        self.watches, self._retries = RunWatches(hub.events), Retries()

    async def __call__(
        self, scope: Scope, receive: Receive, send: Send, user_id: str | None = None
    ) -> None:
        """Serve one request. `user_id` is the end user whom the host program has identified."""
        exchange = Exchange(scope, receive, send)
        call = Call(self._hub, Caller(Grant(())))
        self._hub.requests_in_flight += 1
        try:
            with tracing.called_from(exchange.headers.get("traceparent")):
                await self._serve(exchange, call, user_id)
        except Exception as error:
            if exchange.has_responded:
                raise  # The server cuts the connection, which tells the client that more was due.
            await _refuse(exchange, error, dispatch.refusal(call, exchange.path[:100], error))
        finally:
            self._hub.requests_in_flight -= 1

    async def _serve(self, exchange: Exchange, call: Call, user_id: str | None) -> None:
        from turnkeeper.http import routes  # A gateway that serves only WebSockets never needs it.

        if exchange.path in probes.PATHS:
            await probes.answer(self._hub, exchange)
            return
        address = (exchange.scope.get("client") or ("",))[0]
        peer = remote_peer(address, exchange.headers, self._config.trusted_proxies)
        allowed = self._config.control_ui.allowed_origins
        if (granted := cors.response_headers(peer, exchange.headers, allowed)) is None:
            raise ForbiddenError("origin not allowed (list it in gateway.controlUi.allowedOrigins)")
        for name, value in granted.items():
            exchange.add_header(name, value)
        found, name = routes.matching(exchange.path, self._config.http.endpoints)
        if not found:
            raise HttpError(HTTPStatus.NOT_FOUND, f"There is nothing at {exchange.path[:100]!r}.")
        if exchange.method == "OPTIONS":
            await exchange.respond(HTTPStatus.NO_CONTENT)
            return
        if not (route := found.get(exchange.method)):
            exchange.add_header("allow", ", ".join(found))
            raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, f"Use {' or '.join(found)} here.")
        is_trusted = cors.is_trusted(exchange.headers, allowed)
        call.caller = Caller(await self._grant(exchange, peer, user_id if is_trusted else None))
        share = self._hub.gate.share(call.caller.grant)
        with share.connection() if share else nullcontext() as line:
            if line:
                await line.pace_request()
            await exchange.read_body(route.max_body_bytes, line)
            await route.handler(HttpRequest(exchange, call, name, self.watches, self._retries))

    async def _grant(self, exchange: Exchange, peer: RemotePeer, user_id: str | None) -> Grant:
        if user_id is not None:
            return self._authenticator.identified(user_id)
        return await self._authenticator.log_in(peer, exchange.bearer, exchange.bearer)


@asynccontextmanager
async def open_app(hub: Hub, authenticator: Authenticator) -> AsyncIterator[App]:
    """The app for `hub`'s runtime, for the length of a block."""
    app = App(hub, authenticator)
    with hub.events.listen_here(app.watches):
        yield app


async def _refuse(exchange: Exchange, error: Exception, failure: Failure) -> None:
    from turnkeeper.http import routes

    wait_ms = failure.retry_after_ms or (failure.details or {}).get("retryAfterMs")
    status = HTTPStatus.TOO_MANY_REQUESTS if wait_ms else _status_of(error)
    if wait_ms:
        exchange.add_header("retry-after", str(math.ceil(wait_ms / 1000)))
    if status == HTTPStatus.UNAUTHORIZED:
        exchange.add_header("www-authenticate", "Bearer")
    await exchange.respond(status, *routes.error_body(exchange.path)(failure, status))


def _status_of(error: Exception) -> HTTPStatus:
    match error:
        case HttpError():
            return error.status
        case UnauthenticatedError():
            return HTTPStatus.UNAUTHORIZED
        case ForbiddenError():
            return HTTPStatus.FORBIDDEN
        case InvalidRequestError():
            return HTTPStatus.BAD_REQUEST
        case UnavailableError():
            return HTTPStatus.SERVICE_UNAVAILABLE
        case RunFailedError(kind="aborted"):
            return HTTPStatus.CONFLICT
        case RunFailedError():
            return HTTPStatus.BAD_GATEWAY
    return HTTPStatus.INTERNAL_SERVER_ERROR
