"""Params of `sessions.usage`."""

from typing import Annotated

from msgspec import Meta

from turnkeeper.protocol.params import Name, Params, Positive
from turnkeeper.runs.usage import Grouping


class Usage(Params, frozen=True, kw_only=True):
    by: Grouping | None = None
    key: Name | None = None
    sender: str | None = None
    agent_id: Name | None = None
    model: Name | None = None
    since: Name | None = None
    until: Name | None = None
    days: Positive | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100
