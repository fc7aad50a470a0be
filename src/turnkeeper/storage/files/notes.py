"""Markdown files: memory notes, and the workspace's prompts."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from turnkeeper.disk import Disk
from turnkeeper.errors import InvalidRequestError

_NAME = re.compile(r"\w[\w.-]{0,99}")


class FileNotes:
    """See `Notes`."""

    def __init__(self, folder: str, disk: Disk) -> None:
        self._folder, self._disk = folder, disk

    async def append(self, name: str, text: str) -> None:
        line = note_line(name, text)
        await self._disk.run(partial(self._append, f"{self._folder}/{name}.md", line))

    async def read(self) -> Mapping[str, str]:
        return await self._disk.run(self._read)

    def _append(self, path: str, line: bytes) -> None:
        self._disk.make_folder(self._folder)
        with self._disk.opened(path, "append-or-create") as fd:
            stamp = self._disk.stamp(fd)
            if stamp and stamp.size and self._disk.read_at(fd, stamp.size - 1, 1) != b"\n":
                line = b"\n" + line
            self._disk.write(fd, line)
            self._disk.sync(fd, path)
        self._disk.sync_folder(self._folder)

    def _read(self) -> dict[str, str]:
        notes = {}
        for name in self._disk.names(self._folder):
            try:
                found = name.endswith(".md") and self._disk.read(f"{self._folder}/{name}")
            except OSError:  # A folder or a link is not a note.
                continue
            if found:
                notes[name.removesuffix(".md")] = found[0].decode("utf-8-sig", "replace")
        return notes


def note_line(name: str, text: str) -> bytes:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(f"{name!r} cannot be the name of a note.")
    return text.rstrip("\n").encode(errors="replace") + b"\n"


def read_workspace(disk: Disk, workspace: Path, names: Sequence[str]) -> dict[str, str]:
    """Blocks. The operator's own files may be links."""
    files = {name: disk.read(f"{workspace}/{name}", "read-link") for name in names}
    return {name: file[0].decode("utf-8-sig", "replace") for name, file in files.items() if file}
