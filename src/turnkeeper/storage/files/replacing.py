"""Giving a file new content, whole or not at all. All of this blocks."""

import os

from turnkeeper.disk import Disk
from turnkeeper.storage.format.layout import archive_path

UNFINISHED = ".partial"


def replace_file(disk: Disk, path: str, *chunks: bytes) -> None:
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
