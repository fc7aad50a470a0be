"""The pages beside the API: health checks, metrics and the console. This is an ASGI app too."""

from http import HTTPStatus

from turnkeeper.access.auth import Authenticator, UnauthenticatedError
from turnkeeper.access.origin import remote_peer
from turnkeeper.http import probes
from turnkeeper.http.exchange import Exchange, Receive, Scope, Send
from turnkeeper.http.probes import respond_status
from turnkeeper.methods.hub import Hub
from turnkeeper.server import console


class Pages:
    def __init__(self, hub: Hub, authenticator: Authenticator) -> None:
        self._hub, self._authenticator = hub, authenticator
        self._config = hub.runtime.config.gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        is_console = self._config.control_ui.enabled and exchange.path in console.files()
        if exchange.path in probes.PATHS:
            await probes.answer(self._hub, exchange)
        elif not (is_console or exchange.path == "/metrics"):
            await respond_status(exchange, HTTPStatus.NOT_FOUND)
        elif exchange.method not in ("GET", "HEAD"):
            await respond_status(exchange, HTTPStatus.METHOD_NOT_ALLOWED)
        else:
            await (_console if is_console else self._metrics)(exchange)

    async def _metrics(self, exchange: Exchange) -> None:
        address = exchange.scope["client"][0]
        peer = remote_peer(address, exchange.headers, self._config.trusted_proxies)
        try:
            self._authenticator.check_secret(peer, exchange.bearer)
        except UnauthenticatedError as error:
            exchange.add_header("WWW-Authenticate", "Bearer")
            await respond_status(exchange, HTTPStatus.UNAUTHORIZED, str(error))
            return
        from turnkeeper.server import metrics

        text = await metrics.exposition(self._hub)
        await exchange.respond(HTTPStatus.OK, text, metrics.CONTENT_TYPE)


async def _console(exchange: Exchange) -> None:
    for name, value in console.HEADERS:
        exchange.add_header(name, value)
    await exchange.respond(HTTPStatus.OK, *console.files()[exchange.path])
