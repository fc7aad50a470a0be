"""Where a deleted agent's files go: `<state>/turnkeeper/trash/<agent>.<time>/`. This blocks."""

import os
from collections.abc import Iterable, Mapping

from turnkeeper.disk import Disk
from turnkeeper.storage.format.layout import Layout, archive_path


def trash_folder(layout: Layout, agent_id: str, now_ms: int) -> str:
    """It will hold `agent/`, `workspace/` and `notes/`."""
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
