"""Each library as its users would run it: streaming, with its conversations stored.

A module here has `open_library(setting)`, an async context manager that gives an `Ask`. Only the
module that is measured is imported, because the peers live in an environment of their own.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

Ask = Callable[[str, str], Awaitable[list[str]]]
"""Takes a session's name and a message, and returns the pieces that the reply was streamed in."""


class Setting(NamedTuple):
    state: str
    """The folder to store in. It holds Turnkeeper's config."""
    model_url: str
    tools: Sequence[Callable[..., Awaitable[str]]]
    instructions: str | None
