"""HTTP to providers: a lean direct transport, and httpx2 where a proxy is configured."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from turnkeeper.models.providers import Endpoint
from turnkeeper.models.transport.exchange import Tls, Transport
from turnkeeper.models.transport.no_proxy import is_exempt
from turnkeeper.models.transport.poller import Poller

if TYPE_CHECKING:
    from turnkeeper.models.transport.proxied import ProxiedTransport


class Transports:
    """One transport for each provider, all with one TLS context and one poller."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._tls = Tls(environ)
        self._poller = Poller()
        self._by_provider: dict[str, Transport] = {}

    def to(self, endpoint: Endpoint) -> Transport:
        """The transport to a provider. Raises `ConfigError` if its proxy is not a URL."""
        from turnkeeper.models.transport.direct import DirectTransport

        if endpoint.provider not in self._by_provider:
            transport = self._proxied(endpoint) or DirectTransport(
                endpoint, self._tls, self._poller
            )
            self._by_provider[endpoint.provider] = transport
        return self._by_provider[endpoint.provider]

    async def aclose(self) -> None:
        """Close every idle connection, and each busy one once its reply ends."""
        for transport in self._by_provider.values():
            await transport.aclose()

    def _proxied(self, endpoint: Endpoint) -> "ProxiedTransport | None":
        proxy = self._variable(f"{endpoint.scheme}_proxy") or self._variable("all_proxy")
        if not proxy or endpoint.is_loopback:
            return None
        if is_exempt(endpoint.host, endpoint.port, self._variable("no_proxy")):
            return None
        from turnkeeper.models.transport.proxied import ProxiedTransport

        return ProxiedTransport(endpoint, self._tls, proxy)

    def _variable(self, name: str) -> str:
        return self._environ.get(name) or self._environ.get(name.upper(), "")
