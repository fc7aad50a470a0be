"""`--app`: a command that runs with a program's tools, instructions and settings."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from turnkeeper.errors import ConfigError

if TYPE_CHECKING:
    from turnkeeper.bridge.app import App
    from turnkeeper.config.schema import Config

app_option = click.option(
    "--app",
    metavar="MODULE:NAME",
    envvar="TURNKEEPER_APP",
    help="Load this turnkeeper.App, with its tools and instructions. Default: $TURNKEEPER_APP.",
)


class Program(NamedTuple):
    """What a command opens its runtime with."""

    config: "Config"
    options: dict[str, Any]
    """The other keywords of `open_runtime`."""


@contextmanager
def open_program(
    reference: str | None, state_dir: str | None, database: str | None = None
) -> Iterator[Program]:
    """Load the app, if one is named. The command's `state_dir` and `database` win over its own."""
    if reference is None:
        from turnkeeper.config.load import load_config

        overrides = {"storage": {"url": database}} if database else None
        yield Program(load_config(state_dir, overrides), {})
        return
    from turnkeeper.runtime.opening import settings_of

    module, app = _load(reference)
    options = dict(app.options)
    given, own_database = options.pop("config", None), options.pop("database", None)
    config = settings_of(state_dir or app.state_dir, given, database or own_database)
    if (app.loop or _loop_of(app, module)) == "trio":
        yield Program(config, options)
    else:
        from turnkeeper.bridge.callbacks import open_program_loop  # It imports asyncio.

        with open_program_loop() as loop:
            yield Program(config, loop.adopt_options(options))


def _load(reference: str) -> tuple[ModuleType, "App"]:
    """An error inside the module is the program's own, and keeps its traceback."""
    from turnkeeper.bridge.app import App

    place, _, name = reference.partition(":")
    folder, module_name = os.path.split(place.removesuffix(".py"))
    if not all(map(str.isidentifier, module_name.split("."))):
        raise ConfigError(f"--app {reference}: expected a module and a name, such as shop:app.")
    sys.path.insert(0, folder := os.path.abspath(folder))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ConfigError(
            f"--app {reference}: there is no module {module_name}, in {folder} or installed."
        ) from None
    if not isinstance(app := getattr(module, name or "app", None), App):
        raise ConfigError(f"--app {reference}: {module_name}.{name or 'app'} is no turnkeeper.App.")
    return module, app


def _loop_of(app: "App", module: ModuleType) -> str:
    tools = app.options["tools"]
    functions = [app.options.get("instructions"), *app.options.get("plugins", ())]
    functions += [tools] if callable(tools) else [tool.function for tool in tools]
    homes = {module.__name__, *(getattr(each, "__module__", "") for each in functions)}
    imported = {
        getattr(each, "__module__", each.__name__).partition(".")[0]
        for home in homes & sys.modules.keys()
        for each in vars(sys.modules[home]).values()
        if type(each) in (ModuleType, FunctionType, type)
    }
    return "trio" if "trio" in imported and "asyncio" not in imported else "asyncio"
