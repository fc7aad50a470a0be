"""Keeps model conversations alive through crashes and past every context window."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from turnkeeper.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The public names load on first use, so that the command line starts fast."""
        if name == "__all__" or (name.isidentifier() and not name.startswith("_")):
            if find_spec(f"{__name__}.{name}"):
                return import_module(f"{__name__}.{name}")
            api = import_module("turnkeeper.api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return ["__version__", *__getattr__("__all__")]
