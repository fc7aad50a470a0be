"""Writing and removing the bytes of transcripts. All of this blocks."""

import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnkeeper.storage.sql.connection import Sql, for_each_row

PIECE_BYTES = 256 * 1024
"""A reader gets whole pieces, so a large append is stored as several."""


class Append(NamedTuple):
    transcript: int
    """Like a file's inode, it stays the same when the transcript is renamed."""
    folder: str
    name: str
    start: int
    written_at: int
    data: bytes
    is_new: bool


def new_transcript_id() -> int:
    return secrets.randbits(62) + 1


def write(sql: Sql, appends: Sequence[Append]) -> None:
    made = [(each.transcript, each.folder, each.name) for each in appends if each.is_new]
    for_each_row(sql, "INSERT INTO transcripts (id, folder, name) VALUES {}", made)
    for_each_row(sql, "INSERT INTO pieces VALUES {}", [p for a in appends for p in _pieces(a)])


def rename(sql: Sql, folder: str, name: str, new_name: str) -> None:
    """Its `kind` is cleared, so that `catalogue` reads it again."""
    statement = "UPDATE transcripts SET name = ?, kind = NULL WHERE folder = ? AND name = ?"
    sql.execute(statement, (new_name, folder, name))


def remove(sql: Sql, folder: str, names: Sequence[str]) -> None:
    sql.execute(
        """WITH gone AS (DELETE FROM transcripts WHERE folder = ? AND name = ANY(?) RETURNING id),
        unlinked AS (DELETE FROM transcript_links WHERE transcript IN (TABLE gone))
        DELETE FROM pieces WHERE transcript IN (TABLE gone)""",
        (folder, list(names)),
    )


def _pieces(append: Append) -> Iterator[tuple[int, int, int, bytes]]:
    for at in range(0, len(append.data), PIECE_BYTES):
        data = append.data[at : at + PIECE_BYTES]
        yield append.transcript, append.start + at, append.written_at, data
