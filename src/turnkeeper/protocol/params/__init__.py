"""The params of each method. They are closed: a key that is not declared is refused."""

from typing import Annotated

import msgspec
from msgspec import Meta

_LARGEST = 2**53  # Of JavaScript's whole numbers.

Name = Annotated[str, Meta(min_length=1, max_length=512)]
Count = Annotated[int, Meta(ge=0, le=_LARGEST)]
Positive = Annotated[int, Meta(ge=1, le=_LARGEST)]


class Params(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """By itself, the params of a method that takes none."""
