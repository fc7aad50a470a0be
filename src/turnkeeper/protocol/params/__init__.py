"""The params of each method. They are closed: a key that is not declared is refused."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from turnkeeper.sessions.routing import Inbound

_LARGEST = 2**53  # Of JavaScript's whole numbers.

Name = Annotated[str, Meta(min_length=1, max_length=512)]
Count = Annotated[int, Meta(ge=0, le=_LARGEST)]
Positive = Annotated[int, Meta(ge=1, le=_LARGEST)]


class Target(NamedTuple):
    """A session, as a request names it: by a key, or by a chat's route."""

    name: str | Inbound
    agent_id: str | None = None


class Params(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """By itself, the params of a method that takes none."""

    @property
    def target(self) -> Target | None:
        """The session that the request is for, if its params say so directly."""
        return None
