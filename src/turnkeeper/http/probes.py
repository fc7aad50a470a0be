"""The answers that a load balancer asks for. They need no secret, and call no model."""

from http import HTTPStatus

from turnkeeper.http.exchange import Exchange
from turnkeeper.methods.hub import Hub

PATHS = ("/healthz", "/readyz")


async def answer(hub: Hub, exchange: Exchange) -> None:
    """Answer a request for one of `PATHS`."""
    if exchange.method not in ("GET", "HEAD"):
        await respond_status(exchange, HTTPStatus.METHOD_NOT_ALLOWED)
    elif exchange.path == "/healthz":
        await respond_status(exchange, HTTPStatus.OK, "live")
    elif hub.stopping:
        await respond_status(exchange, HTTPStatus.SERVICE_UNAVAILABLE, "stopping")
    elif not hub.runtime.storage.ownership.is_reachable:
        await respond_status(exchange, HTTPStatus.SERVICE_UNAVAILABLE, "storage unreachable")
    else:
        await respond_status(exchange, HTTPStatus.OK, "ready")


async def respond_status(exchange: Exchange, status: HTTPStatus, word: str | None = None) -> None:
    fields = {"ok": status == HTTPStatus.OK, "status": word or status.phrase.lower()}
    await exchange.respond_json(fields, status)
