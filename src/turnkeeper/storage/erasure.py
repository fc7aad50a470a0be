"""Finding the transcripts and log lines of one session, on any backend. All of this blocks.

- A session's row and files are what lead to each other, so its `Traces` are stored before any of
  them is removed. A second erasure reads that record, and finishes one that was cut short.
- A file that may be another session's is never included.
"""

import json
import re
from collections.abc import Iterable

import msgspec

from turnkeeper.disk import Disk, FileReader
from turnkeeper.sessions.inventory import Inventory
from turnkeeper.sessions.listing import Listed
from turnkeeper.sessions.ownership import forks_of, own_transcripts, unattributed
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.layout import Layout, transcript_name
from turnkeeper.storage.format.lineage import family_files, unarchived_name

_LOG_RECORD = re.compile(rb"^(?=[{\d])", re.MULTILINE)  # A traceback belongs to the line above.
_SHORTEST_TELLING_ID = 16


class Traces(msgspec.Struct, frozen=True):
    transcripts: set[str] = set()
    ids: set[str] = set()
    forks: set[str] = set()

    def mentions(self, key: str) -> re.Pattern[bytes]:
        """Matches the session's key and ids, but not a longer key that starts with this one."""
        spellings = {json.dumps(key, ensure_ascii=flag)[1:-1] for flag in (True, False)}
        keys = (re.escape(each) + r"(?![:.]?[\w@+-])" for each in {key, *spellings})
        ids = (re.escape(id_) for id_ in self.ids if len(id_) >= _SHORTEST_TELLING_ID)
        return re.compile("|".join([*keys, *ids]).encode())


def find_traces(
    disk: FileReader,
    layout: Layout,
    key: str,
    row: Row | None,
    inventory: Inventory,
    below: Iterable[Listed],
    record: bytes | None,
) -> tuple[Traces, list[str]]:
    """Returns the session's traces, and the names of the archives whose session is unknown.

    `below` are its `rows_below`. `record` holds the traces that an earlier attempt found, and they
    are included.
    """
    known = msgspec.json.decode(record, type=Traces) if record else Traces()
    names, ids = set(known.transcripts), set(known.ids)
    if row:
        names.add(transcript_name(key, row))
        names.update(map(unarchived_name, family_files(disk, layout, key, row)))
        ids.add(row.session_id)
        for checkpoint in row.compaction_checkpoints or ():
            if checkpoint.session_key == key:
                ids.add(checkpoint.pre_compaction.session_id)
                ids.add(checkpoint.post_compaction.session_id)
    names = own_transcripts(inventory, key, names, ids)
    ids.update(f.session_id for f in inventory.files if f.transcript in names and f.session_id)
    forks = known.forks | forks_of(inventory, key, names)
    forks.update(each.key for each in below if each.row.parent_session_key == key)
    anyones = [file.name for file in unattributed(inventory) if file.transcript not in names]
    return Traces(names, ids, forks), anyones


def clean_logs(disk: Disk, layout: Layout, mentions: re.Pattern[bytes]) -> None:
    """Remove the log records that mention a session. In place, as the gateway has the log open."""
    for name in disk.names(layout.own):
        path = f"{layout.own}/{name}"
        found = disk.read(path) if name.startswith("gateway.log") else None
        if not (found and mentions.search(found[0])):
            continue
        kept = [record for record in _LOG_RECORD.split(found[0]) if not mentions.search(record)]
        with disk.opened(path, "append") as fd:
            since = disk.read_at(fd, len(found[0]), 1024 * 1024)
            disk.truncate(fd, 0)
            disk.write(fd, b"".join([*kept, since]))
            disk.sync(fd, path)
