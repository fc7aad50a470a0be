"""A workspace's Markdown on any backend: reading its prompts, and the form of a note's line."""

import re
from collections.abc import Sequence
from pathlib import Path

from turnkeeper.disk import Disk
from turnkeeper.errors import InvalidRequestError

_NAME = re.compile(r"\w[\w.-]{0,99}")


def note_line(name: str, text: str) -> bytes:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(f"{name!r} cannot be the name of a note.")
    return text.rstrip("\n").encode(errors="replace") + b"\n"


def read_workspace(disk: Disk, workspace: Path, names: Sequence[str]) -> dict[str, str]:
    """Blocks. The operator's own files may be links."""
    files = {name: disk.read(f"{workspace}/{name}", "read-link") for name in names}
    return {name: file[0].decode("utf-8-sig", "replace") for name, file in files.items() if file}
