"""A program's tools, instructions and settings as one value, which the commands can load."""

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from turnkeeper.bridge.openers import Opening
from turnkeeper.config.schema import Config
from turnkeeper.errors import ConfigError
from turnkeeper.models.model import Model
from turnkeeper.plugins.registry import Plugin
from turnkeeper.runtime import opening
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.runtime.services.shared import Instructions
from turnkeeper.tools.toolbox import Tools, as_tools, chooser_of

if TYPE_CHECKING:
    from turnkeeper import blocking
    from turnkeeper.clock import Clock
    from turnkeeper.disk import Disk


class AppOptions(TypedDict, total=False):
    """The keywords of `open_runtime`."""

    tools: Tools
    instructions: Instructions | None
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None
    models: Mapping[str, Model] | Iterable[Model]
    plugins: Iterable[Plugin]
    database: str | None
    resume: bool | Iterable[str]
    drain_seconds: float
    clock: "Clock | None"
    disk: "Disk | None"


class App:
    """What `open_runtime` takes, kept for `turnkeeper gateway --app` and `chat --app` to load.

    Args:
        state_dir: As for `open_runtime`. A command's `--state-dir` wins.
        loop: Where a command runs the app's async functions. The default is `"trio"` if the app's
            module or a tool's imports trio and none of them asyncio, and else `"asyncio"`.
        options: The keywords of `open_runtime`.

    Raises:
        ConfigError: A tool is not valid.
        TypeError: `open_runtime` has no such keyword.
    """

    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None = None,
        *,
        loop: Literal["asyncio", "trio"] | None = None,
        **options: Unpack[AppOptions],
    ) -> None:
        inspect.signature(opening.open_runtime).bind(state_dir, **options)
        if loop not in (None, "asyncio", "trio"):
            raise ConfigError(f'An app\'s loop is "asyncio" or "trio", not {loop!r}.')
        self.state_dir, self.loop = state_dir, loop
        self.options: dict[str, Any] = dict(options)
        if not chooser_of(tools := options.get("tools", ())):
            self.options["tools"] = as_tools(tools)

    def open(
        self, state_dir: str | os.PathLike[str] | None = None, **changes: Unpack[AppOptions]
    ) -> "Opening[Runtime, blocking.Runtime]":
        """Return what `open_runtime` does for the app's options, to enter with `with`.

        Args:
            state_dir: In place of the app's own.
            **changes: Keywords of `open_runtime`, in place of the app's own.
        """
        return Opening(opening.open_runtime, state_dir or self.state_dir, **self.options | changes)
