"""Reads `mcp.servers`. An entry that cannot be used is reported, and stops nothing else."""

from typing import Annotated

from msgspec import Meta

from turnkeeper.config.reader import Reader
from turnkeeper.config.schema import McpConfig, McpServer, Secret
from turnkeeper.config.tree import Node
from turnkeeper.errors import ConfigError

_Amount = Annotated[float, Meta(gt=0)]
_TRANSPORTS = {"http": "streamable-http", "streamable-http": "streamable-http", "sse": "sse"}
_OTHER_SPELLINGS = (
    *("enabled", "type", "workingDirectory", "auth"),
    *("timeout", "requestTimeoutMs", "connectTimeout", "connectionTimeoutMs"),
)


def read_mcp(reader: Reader, node: Node) -> McpConfig:
    """The servers that are turned on."""
    servers = {}
    for name, entry in node["servers"].members.items():
        try:
            if entry.is_set and reader.optional(bool, entry["enabled"], True):
                servers[name] = _read_server(reader, entry)
        except ConfigError as error:
            reader.warnings[f"The MCP server {name} is left out. {error}"] = None
    return reader.section(McpConfig, node, servers=servers)


def _read_server(reader: Reader, node: Node) -> McpServer:
    if node["command"].is_set == node["url"].is_set:
        raise node.error("give either a command or a url")
    if node["auth"].is_set:
        raise node["auth"].error("OAuth is not supported; put a token in headers")
    if node["url"].is_set and not reader.read(Secret, node["url"]).startswith(("http:", "https:")):
        raise node["url"].error("expected an address that starts with http:// or https://")
    transport = node["transport"] if node["transport"].is_set else node["type"]
    if node["url"].is_set and transport.is_set and reader.read(str, transport) not in _TRANSPORTS:
        raise transport.error('expected "streamable-http" or "sse"')
    return reader.section(
        McpServer,
        node if node["cwd"].is_set else _with(node, "cwd", node["workingDirectory"]),
        _OTHER_SPELLINGS,
        transport=_TRANSPORTS.get(reader.optional(str, transport)),
        env={
            name: _as_text(reader, each)
            for name, each in node["env"].members.items()
            if each.is_set
        },
        args=tuple(_as_text(reader, each) for each in node["args"].elements),
        timeout_seconds=_seconds(reader, node["timeout"], node["requestTimeoutMs"]) or 60,
        connect_seconds=_seconds(reader, node["connectTimeout"], node["connectionTimeoutMs"]),
    )


def _with(node: Node, key: str, member: Node) -> Node:
    return node.holding({**node.members, key: member})


def _seconds(reader: Reader, seconds: Node, milliseconds: Node) -> float | None:
    amount: float | None = reader.optional(_Amount, milliseconds)
    return amount / 1000 if amount else reader.optional(_Amount, seconds)


def _as_text(reader: Reader, node: Node) -> str:
    """A variable or an argument may be written as a number or a boolean."""
    is_bare = isinstance(node.value, int | float)
    return str(node.value).lower() if is_bare else str(reader.read(Secret, node))
