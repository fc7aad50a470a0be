"""Params of the methods that concern the gateway, its agents and its models."""

from typing import Annotated, Literal

from msgspec import Meta

from turnkeeper.protocol.params import Count, Name, Params


class Probe(Params, frozen=True):
    """An answer is always fresh, so these have no effect."""

    probe: bool = False
    timeout_ms: Count = 0


class Status(Params, frozen=True):
    include_channel_summary: bool = False
    include_cli_projection: bool = False


class OfAgent(Params, frozen=True):
    agent_id: Name | None = None


class Identity(OfAgent, frozen=True):
    session_key: Name | None = None


class Models(Params, frozen=True):
    view: Literal["default", "configured", "all"] = "default"


class Commands(OfAgent, frozen=True):
    provider: Name | None = None
    scope: Literal["text", "native", "both"] = "both"
    include_args: bool = True


class LogsTail(Params, frozen=True):
    cursor: Count | None = None
    limit: Annotated[int, Meta(ge=1, le=5000)] = 500
    max_bytes: Annotated[int, Meta(ge=1, le=1_000_000)] = 250_000


class DeleteAgent(Params, frozen=True):
    agent_id: Name
    delete_files: bool = False


class SystemEvent(Params, frozen=True, forbid_unknown_fields=False):
    """Open, as clients add what they know of their device."""

    text: str


class Wake(SystemEvent, frozen=True):
    mode: Literal["now", "next-heartbeat"]
    session_key: Name | None = None
    agent_id: Name | None = None


class Activity(Params, frozen=True):
    limit: Annotated[int, Meta(ge=0, le=1000)] = 50
