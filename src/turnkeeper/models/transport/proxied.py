"""HTTP through a proxy, by httpx2."""

from collections.abc import Callable, Mapping
from functools import partial

import httpx2
import trio

from turnkeeper.errors import ConfigError
from turnkeeper.models.providers import Endpoint
from turnkeeper.models.transport.compression import decompressed
from turnkeeper.models.transport.exchange import (
    CONNECT_SECONDS,
    MAX_IDLE_CONNECTIONS,
    MAX_IDLE_SECONDS,
    Response,
    Route,
    Take,
    Tls,
    TransportError,
    connection_failure,
)

_TIMEOUTS = {"timeout": httpx2.Timeout(None, connect=CONNECT_SECONDS).as_dict()}


class ProxiedTransport:
    """A stack of one-connection pools, because a shared pool is quadratic in its connections."""

    def __init__(self, endpoint: Endpoint, tls: Tls, proxy: str) -> None:
        self._origin = f"{endpoint.scheme}://{endpoint.authority}"
        self._tls = tls
        self._idle: list[httpx2.AsyncHTTPTransport] = []
        self._closed = False
        try:
            self._proxy = httpx2.Proxy(proxy if "://" in proxy else f"http://{proxy}")
        except (ValueError, httpx2.InvalidURL):
            raise ConfigError(
                f"The proxy for {endpoint.host}, in {endpoint.scheme.upper()}_PROXY or ALL_PROXY, "
                "must be a URL such as http://proxy.example.com:3128."
            ) from None

    async def send(self, route: Route, body: bytes) -> Response:
        pool = self._idle.pop() if self._idle else await self._new_pool()
        request = httpx2.Request(
            route.method,
            self._origin + route.target,
            headers=route.headers,
            content=body,
            extensions=_TIMEOUTS,
        )
        try:
            response = await pool.handle_async_request(request)
        except httpx2.TransportError as error:
            raise self._failure(error) from None
        return decompressed(_Response(response, pool, partial(self._keep, pool)))

    async def aclose(self) -> None:
        self._closed = True
        while self._idle:
            await self._idle.pop().aclose()

    async def _new_pool(self) -> httpx2.AsyncHTTPTransport:
        limits = httpx2.Limits(max_connections=1, keepalive_expiry=MAX_IDLE_SECONDS)
        context = await self._tls.context()
        try:
            return httpx2.AsyncHTTPTransport(verify=context, proxy=self._proxy, limits=limits)
        except ImportError:
            raise TransportError(
                "a SOCKS proxy needs the package socksio", waiting_helps=False
            ) from None

    def _keep(self, pool: httpx2.AsyncHTTPTransport) -> bool:
        if has_room := not self._closed and len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append(pool)
        return has_room

    def _failure(self, error: httpx2.TransportError) -> TransportError:
        failure = connection_failure(error)
        return TransportError(
            f"through the proxy at {self._proxy.url.netloc.decode()}, {failure}",
            waiting_helps=failure.waiting_helps,
        )


class _Response:
    def __init__(
        self, response: httpx2.Response, pool: httpx2.AsyncHTTPTransport, keep: Callable[[], bool]
    ) -> None:
        self.status = response.status_code
        self.headers: Mapping[str, str] = response.headers
        self.exhausted = False
        self._response = response
        self._chunks = response.aiter_raw()
        self._pool = pool
        self._keep = keep

    async def gather(self, seconds: float, take: Take | None = None) -> None:
        """httpx2 reads one chunk at a time, however many have come, so waiting gains nothing."""

    async def read(self) -> bytes:
        try:
            data = await anext(self._chunks, b"")
        except httpx2.TransportError as error:
            raise connection_failure(error) from None
        self.exhausted = not data
        return data

    async def release(self) -> None:
        with trio.move_on_after(CONNECT_SECONDS, shield=True):
            await self._chunks.aclose()
            await self._response.aclose()
            if not self._keep():
                await self._pool.aclose()
