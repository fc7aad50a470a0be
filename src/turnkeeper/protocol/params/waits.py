"""Params of `waits.*`."""

from typing import Annotated, Any

from msgspec import Meta

from turnkeeper.protocol.params import Name, Params

MAX_PAGE = 1000


class ListWaits(Params, frozen=True, kw_only=True):
    session_key: Name | None = None
    user: Name | None = None
    unconfirmed: bool = False
    settled: bool = False
    after: Name | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = 200


class OfWait(Params, frozen=True, kw_only=True):
    id: Name


class Approve(OfWait, frozen=True, kw_only=True):
    by: Name | None = None


class Deny(Approve, frozen=True, kw_only=True):
    reason: str | None = None


class Resolve(Approve, frozen=True, kw_only=True):
    result: Any
