"""Replacing and removing this machine's files so that the old content survives. All of this blocks.

A backup lies beside its file. A deleted agent's files go to `<state>/turnkeeper/trash/`.
"""

import os
from collections.abc import Iterable, Mapping

from turnkeeper.disk import Disk
from turnkeeper.storage.format.layout import Layout, archive_path

UNFINISHED = ".partial"


def replace_file(disk: Disk, path: str, *chunks: bytes) -> None:
    """Give `path` new content, durably, and whole or not at all."""
    disk.remove(temporary := path + UNFINISHED)
    disk.write_new(temporary, chunks)
    disk.rename(temporary, path)
    disk.sync_folder(os.path.dirname(path))


def back_up(disk: Disk, path: str, data: bytes, now_ms: int) -> str:
    """Keep `data` beside `path`, where maintenance and erasure find it. Returns the copy's path."""
    while disk.stamp(backup := archive_path(path, "bak", now_ms)):
        now_ms += 1
    replace_file(disk, backup, data)
    return backup


def back_up_file(disk: Disk, path: str, now_ms: int) -> str:
    """`back_up` what `path` holds now."""
    found = disk.read(path, "read-link")
    return back_up(disk, path, found[0] if found else b"", now_ms)


def trash_folder(layout: Layout, agent_id: str, now_ms: int) -> str:
    """Where a deleted agent's files go. It will hold `agent/`, `workspace/` and `notes/`."""
    return archive_path(f"{layout.own}/trash/{agent_id}", "deleted", now_ms)


def notes_in_trash(layout: Layout, keys: Iterable[str]) -> dict[str, str]:
    return {path: os.path.relpath(path, layout.own) for path in map(layout.private_notes, keys)}


def move_to_trash(disk: Disk, folder: str, places: Mapping[str, str]) -> None:
    """`places` gives each path's name in `folder`."""
    disk.make_folder(folder)
    for path, name in places.items():
        if disk.stamp(path):
            disk.make_folder(os.path.dirname(new_path := f"{folder}/{name}"))
            disk.rename(path, new_path)
            disk.sync_folder(os.path.dirname(new_path))
            disk.sync_folder(os.path.dirname(path))


def trashed(disk: Disk, layout: Layout, agent_id: str) -> list[str]:
    trash = f"{layout.own}/trash"
    return [f"{trash}/{name}" for name in disk.names(trash) if name.startswith(f"{agent_id}.")]
