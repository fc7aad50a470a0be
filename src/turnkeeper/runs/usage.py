"""What the usage ledger is told, what it is asked, and what it answers."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import Literal, NamedTuple, TypedDict

import msgspec

from turnkeeper.config.schema import Config
from turnkeeper.errors import InvalidRequestError
from turnkeeper.runs.record import Request
from turnkeeper.sessions.keys import canonical_key

ERASED = "(erased)"
"""Stands for the session and the sender in the amounts that an erasure keeps."""

Grouping = Literal["session", "sender", "agent", "model", "day", "purpose"]

_DAY_MS = 86_400_000
_EPOCH = date(1970, 1, 1)


class Account(NamedTuple):
    """Who a model call is charged to, and what it was for. A name is empty if there is none."""

    session_key: str
    agent_id: str
    sender: str
    purpose: str


class Spend(msgspec.Struct, frozen=True, rename="camel"):
    """The sum of some model calls."""

    name: str = ""
    """The group's session, sender, agent, model, day or purpose. Empty for calls that had none."""
    calls: int = 0
    input: int = 0
    """Prompt tokens, without those that the cache served or took in."""
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    tokens: int = 0
    """The sum of those four."""
    estimated_tokens: int = 0
    """How many of `tokens` are estimates, for calls that the provider gave no count of."""
    cost_usd: float = 0.0


class UsageReport(msgspec.Struct, frozen=True, rename="camel"):
    """What `Runtime.usage` returns."""

    total: Spend
    """Of every call that matches, whether or not its group is listed."""
    groups: Sequence[Spend] = ()
    """The dearest first; days, the newest first."""
    has_more: bool = False
    """Whether `limit` left groups out."""


class UsageQuery(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which calls to sum. See `Runtime.usage` for the fields."""

    by: Grouping | None = None
    session: str | None = None
    sender: str | None = None
    agent: str | None = None
    model: str | None = None
    since: date | None = None
    until: date | None = None
    days: int | None = None
    limit: int | None = None


class UsageFilters(TypedDict, total=False):
    """The keyword arguments of `Runtime.usage`."""

    session: str | None
    sender: str | None
    agent: str | None
    model: str | None
    since: date | str | None
    until: date | str | None
    days: int | None
    limit: int | None


def query_of(config: Config, by: Grouping | None, filters: UsageFilters) -> UsageQuery:
    """Check a caller's arguments. Raises `InvalidRequestError`."""
    try:
        query = msgspec.convert({"by": by, **filters}, UsageQuery)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The usage query is not valid: {error}") from None
    if any(count is not None and count < 1 for count in (query.days, query.limit)):
        raise InvalidRequestError("days and limit must be at least 1.")
    if query.days and query.since:
        raise InvalidRequestError("Give days or since, not both.")
    agent, key = query.agent and query.agent.lower(), query.session
    if key and key != ERASED:
        key = canonical_key(key, config, agent)
    return msgspec.structs.replace(query, session=key, agent=agent)


def sender_name(request: Request | None) -> str:
    """The sender's id, or `channel:id` in a routed chat, as two channels may have equal ids."""
    route, sender = (request.came_from, request.sender) if request else (None, None)
    if route:
        return f"{route.channel.lower()}:{sender.id if sender else route.peer}"
    return sender.id if sender else ""


def day_of(now_ms: int) -> date:
    """The ledger's days are UTC, as providers' bills are."""
    return _EPOCH + timedelta(days=now_ms // _DAY_MS)


def dollars(amount: float) -> str:
    """A cost for people to read. Most calls cost less than a cent."""
    return f"${amount:,.4f}"
