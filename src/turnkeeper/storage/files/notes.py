"""Memory notes, as Markdown files."""

from collections.abc import Mapping
from functools import partial

from turnkeeper.disk import Disk
from turnkeeper.storage.workspace import note_line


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
