"""The pages beside the API: health checks, metrics and the console. This is an ASGI app too."""

from http import HTTPStatus

from turnkeeper.access.auth import Authenticator, UnauthenticatedError
from turnkeeper.access.origin import remote_peer
from turnkeeper.http.exchange import Exchange, Receive, Scope, Send
from turnkeeper.methods.hub import Hub
from turnkeeper.server import console


class Pages:
    def __init__(self, hub: Hub, authenticator: Authenticator) -> None:
        self._hub, self._authenticator = hub, authenticator
        self._config = hub.runtime.config.gateway
        self._pages = {"/healthz": self._live, "/readyz": self._ready, "/metrics": self._metrics}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        is_console = self._config.control_ui.enabled and exchange.path in console.files()
        if not (is_console or exchange.path in self._pages):
            await _status(exchange, HTTPStatus.NOT_FOUND)
        elif exchange.method not in ("GET", "HEAD"):
            await _status(exchange, HTTPStatus.METHOD_NOT_ALLOWED)
        else:
            await self._pages.get(exchange.path, _console)(exchange)

    async def _live(self, exchange: Exchange) -> None:
        await _status(exchange, HTTPStatus.OK, "live")

    async def _ready(self, exchange: Exchange) -> None:
        if self._hub.stopping:
            await _status(exchange, HTTPStatus.SERVICE_UNAVAILABLE, "stopping")
        elif not self._hub.runtime.storage.ownership.is_reachable:
            await _status(exchange, HTTPStatus.SERVICE_UNAVAILABLE, "storage unreachable")
        else:
            await _status(exchange, HTTPStatus.OK, "ready")

    async def _metrics(self, exchange: Exchange) -> None:
        address = exchange.scope["client"][0]
        peer = remote_peer(address, exchange.headers, self._config.trusted_proxies)
        try:
            self._authenticator.check_secret(peer, exchange.bearer)
        except UnauthenticatedError as error:
            exchange.add_header("WWW-Authenticate", "Bearer")
            await _status(exchange, HTTPStatus.UNAUTHORIZED, str(error))
            return
        from turnkeeper.server import metrics

        text = await metrics.exposition(self._hub)
        await exchange.respond(HTTPStatus.OK, text, metrics.CONTENT_TYPE)


async def _console(exchange: Exchange) -> None:
    for name, value in console.HEADERS:
        exchange.add_header(name, value)
    await exchange.respond(HTTPStatus.OK, *console.files()[exchange.path])


async def _status(exchange: Exchange, status: HTTPStatus, word: str | None = None) -> None:
    fields = {"ok": status == HTTPStatus.OK, "status": word or status.phrase.lower()}
    await exchange.respond_json(fields, status)
