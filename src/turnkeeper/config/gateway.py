"""Reads `gateway`. A protection that was asked for is given, or the config is refused."""

from ipaddress import ip_network
from typing import Literal

from turnkeeper.config.reader import Reader, convert
from turnkeeper.config.schema import GatewayAuth, GatewayConfig, Port, Secret
from turnkeeper.config.tree import Node
from turnkeeper.config.variables import UnresolvedError

_Bind = Literal["loopback", "lan", "custom", "auto", "tailnet"]
_AuthMode = Literal["token", "password", "none", "trusted-proxy"]


def read_gateway(reader: Reader, node: Node) -> GatewayConfig:
    bind = reader.optional(_Bind, node["bind"], "loopback")
    if bind == "tailnet":
        raise node["bind"].error(
            'a tailnet is not looked up; set "custom", with its address as customBindHost'
        )
    if reader.optional(bool, node["tls"]["enabled"]):
        raise node["tls"]["enabled"].error(
            "the gateway does not serve TLS; put it behind a reverse proxy, "
            "and set this key to false in turnkeeper.json"
        )
    given = {
        "bind": "loopback" if bind == "auto" else bind,
        "auth": _read_auth(reader, node["auth"]),
    }
    if port := reader.environ.get("OPENCLAW_GATEWAY_PORT"):
        # Container tools also write it as host:port.
        variable = Node(port.rpartition(":")[2].strip(), "OPENCLAW_GATEWAY_PORT")
        given["port"] = convert(Port, variable, from_text=True)
    gateway = reader.section(GatewayConfig, node, **given)
    if gateway.bind == "custom" and not gateway.custom_bind_host:
        raise node["bind"].error('"custom" needs gateway.customBindHost')
    for proxy in gateway.trusted_proxies:
        try:
            ip_network(proxy, strict=False)
        except ValueError:
            raise node["trustedProxies"].error(
                'expected addresses or networks, such as "10.0.0.0/8"'
            ) from None
    return gateway


def _read_auth(reader: Reader, node: Node) -> GatewayAuth:
    mode = reader.optional(_AuthMode, node["mode"])
    if mode == "trusted-proxy":
        raise node["mode"].error(
            'a proxy cannot vouch for clients; set "token" or "password" in turnkeeper.json'
        )
    if mode == "none":
        reader.warn(node["mode"], "the gateway always asks for a token or a password.")
        mode = None
    token = _read_credential(reader, node, "token") if mode != "password" else None
    password = _read_credential(reader, node, "password") if mode != "token" else None
    if mode is None and password:
        mode, token = "password", None
    return reader.section(GatewayAuth, node, mode=mode, token=token, password=password)


def _read_credential(reader: Reader, auth: Node, key: str) -> str | None:
    """Unlike the port, a credential in the config beats one in the environment."""
    variable = reader.environ.get(f"OPENCLAW_GATEWAY_{key.upper()}", "").strip() or None
    try:
        return reader.optional(Secret, auth[key]) or variable
    except UnresolvedError:
        if variable is None:
            raise
        return variable
