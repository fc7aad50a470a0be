"""Looking into the journal without being its runtime. All of this blocks, and none writes."""

from contextlib import closing
from typing import Any

import msgspec

from turnkeeper.storage.files.disk import Disk
from turnkeeper.storage.files.layout import Layout
from turnkeeper.storage.runs import RunRecord


def unfinished_runs(disk: Disk, layout: Layout) -> list[RunRecord]:
    query = "SELECT record FROM runs WHERE expires_at IS NULL ORDER BY number"
    return [msgspec.json.decode(run, type=RunRecord) for (run,) in ask(disk, layout, query)]


def ask(disk: Disk, layout: Layout, query: str) -> list[Any]:
    if not disk.stamp(layout.journal):
        return []
    with closing(disk.connect(layout.journal, read_only=True)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        return database.execute(query).fetchall() if version else []
