"""Finding the plugins that installed packages name in their entry points."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP = "turnkeeper.plugins"


def installed_plugins() -> "Iterable[EntryPoint]":
    """The entry points in `GROUP`, not yet loaded.

    Most programs have none. They are spared `importlib.metadata`, which would take a twentieth of
    a gateway's start and of its memory.
    """
    finders = (finder for finder in sys.meta_path if finder is not PathFinder)
    has_other_sources = any(hasattr(finder, "find_distributions") for finder in finders)
    if not (has_other_sources or any(map(_may_name_the_group, sys.path))):
        return ()
    from importlib.metadata import entry_points

    return entry_points(group=GROUP)


def _may_name_the_group(folder: str) -> bool:
    """Whether a package in this place of `sys.path` may have an entry point in `GROUP`."""
    try:
        names = os.listdir(folder or ".")
    except NotADirectoryError:  # A zip file.
        return True
    except OSError:
        return False
    for name in names:
        if name.lower().endswith(("dist-info", "egg-info")):
            with suppress(OSError):
                if GROUP.encode() in Path(folder, name, "entry_points.txt").read_bytes():
                    return True
    return False
