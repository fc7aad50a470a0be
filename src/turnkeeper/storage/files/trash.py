"""Where a deleted agent's files go: `<state>/turnkeeper/trash/<agent>.<time>/`. This blocks."""

import os
from collections.abc import Iterable
from pathlib import Path

from turnkeeper.storage.files.disk import Disk
from turnkeeper.storage.files.layout import Layout, archive_path


def move_to_trash(
    disk: Disk,
    layout: Layout,
    agent_id: str,
    keys: Iterable[str],
    workspace: Path | None,
    now_ms: int,
) -> str:
    """Returns the folder that now holds `agent/`, `workspace/` and the keys' `notes/`."""
    folder = archive_path(f"{layout.own}/trash/{agent_id}", "deleted", now_ms)
    places = {f"{layout.agents}/{agent_id}": "agent"}
    places |= {n: os.path.relpath(n, layout.own) for n in map(layout.private_notes, keys)}
    if workspace:
        places = {str(workspace): "workspace", **places}
    disk.make_folder(folder)
    for path, name in places.items():
        if disk.stamp(path):
            disk.make_folder(os.path.dirname(new_path := f"{folder}/{name}"))
            disk.rename(path, new_path)
            disk.sync_folder(os.path.dirname(new_path))
            disk.sync_folder(os.path.dirname(path))
    return folder


def trashed(disk: Disk, layout: Layout, agent_id: str) -> list[str]:
    trash = f"{layout.own}/trash"
    return [f"{trash}/{name}" for name in disk.names(trash) if name.startswith(f"{agent_id}.")]
