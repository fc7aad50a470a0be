"""Where a connection comes from, and whether a browser may make it. All of this is pure."""

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple
from urllib.parse import urlsplit

_PROXY_HEADERS = ("x-forwarded-for", "forwarded", "x-real-ip")


class RemotePeer(NamedTuple):
    address: str
    """The client's address, or that of a proxy which is not in `gateway.trustedProxies`."""
    is_local: bool
    """True for a loopback connection that did not come through a proxy."""
    origin: str | None
    """The `Origin` header, which browsers send and programs do not."""
    host: str
    """The `Host` header."""


def remote_peer(
    socket_address: str, headers: Mapping[str, str], trusted_proxies: Sequence[str]
) -> RemotePeer:
    networks = [ip_network(proxy, strict=False) for proxy in trusted_proxies]
    address, hops = _ip(socket_address), headers.get("x-forwarded-for", "").split(",")
    # A client can write the first hops itself, so only what trusted proxies added is read.
    while address and hops and any(address in network for network in networks):
        if not (hop := _ip(hops.pop())):
            break
        address = hop
    is_local = _is_loopback(socket_address) and not any(name in headers for name in _PROXY_HEADERS)
    return RemotePeer(
        str(address or socket_address), is_local, headers.get("origin"), headers.get("host", "")
    )


def origin_is_allowed(peer: RemotePeer, allowed: Sequence[str]) -> bool:
    """A program sends no origin. A page's must be listed, or be local or private."""
    if peer.origin is None:
        return True
    origin = peer.origin.lower()
    if any(each.lower().rstrip("/") in ("*", origin) for each in allowed):
        return True
    try:
        parts = urlsplit(origin)
    except ValueError:
        return False
    name = parts.hostname or ""
    if name == "localhost" or _is_loopback(name):
        return peer.is_local or parts.netloc == peer.host.lower()
    # A public name that matches the Host header may only have been rebound to this address.
    address = _ip(name)
    is_private = not address.is_global if address else name.endswith((".local", ".ts.net"))
    return is_private and parts.netloc == peer.host.lower()


def lockout_key(peer: RemotePeer, exempt_loopback: bool) -> str | None:
    """The name under which its failed logins are counted; `None` if they are not."""
    if peer.is_local and peer.origin:
        return peer.origin.lower()  # A page must not lock the operator's programs out.
    if peer.is_local:
        return None if exempt_loopback else "loopback"
    if isinstance(address := _ip(peer.address), IPv6Address):
        return str(ip_network((address, 64), strict=False))  # One host has all of these.
    return peer.address


def _ip(text: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(text.strip().partition("%")[0])
    except ValueError:
        return None
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address


def _is_loopback(text: str) -> bool:
    return bool((address := _ip(text)) and address.is_loopback)
