"""A database as one side of a migration, within one transaction. All of this blocks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from turnkeeper.admin.migration.parts import Part, Record
from turnkeeper.storage.postgres import chunks, row_table
from turnkeeper.storage.postgres.notes import add_note, read_notes
from turnkeeper.storage.sql.connection import Sql, for_each_row
from turnkeeper.storage.sql.migrations import columns_by_table

_ROWS_AT_ONCE = 128
_PARTS = """SELECT 'file', folder, name FROM transcripts
UNION SELECT 'note', folder, name FROM notes
UNION SELECT 'rows', agent_id, '' FROM session_rows WHERE data IS NOT NULL"""
_PIECES = """SELECT written_at, data FROM pieces
WHERE transcript = (SELECT id FROM transcripts WHERE folder = ? AND name = ?) ORDER BY start"""
_ROWS = """SELECT session_key, data FROM session_rows WHERE agent_id = ? AND data IS NOT NULL
ORDER BY session_key COLLATE "C" """
_LINES_OF_ROWS = """INSERT INTO sessions (session_key, row_version, has_row)
SELECT session_key, version, true FROM session_rows
WHERE data IS NOT NULL AND starts_with(session_key, 'agent:' || agent_id || ':')
ON CONFLICT (session_key) DO UPDATE SET row_version = excluded.row_version, has_row = true"""
# Their owner is dead, so whoever takes these runs up counts the interruption.
_LINES_OF_RUNS = """INSERT INTO sessions (session_key, owner, runs_version)
SELECT DISTINCT session_key, 'files', 1 FROM runs WHERE expires_at IS NULL
ON CONFLICT (session_key) DO UPDATE SET owner = 'files', runs_version = sessions.runs_version + 1"""


class DatabaseSide:
    """See `Side`."""

    def __init__(self, name: str, sql: Sql) -> None:
        self.name, self._sql = name, sql
        self._cursors = itertools.count()

    def parts(self) -> Iterator[Part]:
        yield from itertools.starmap(Part, self._sql.execute(_PARTS).fetchall())
        for table in columns_by_table():
            if self._sql.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone():
                yield Part("table", table)

    def read(self, part: Part) -> Iterator[Record]:
        if part.kind == "note":
            yield 0, read_notes(part.place, self._sql, part.name).get(part.name, b"")
        elif part.kind == "file":
            yield from self._stream(_PIECES, (part.place, part.name))
        elif part.kind == "rows":
            yield from self._stream(_ROWS, (part.place,))
        else:
            columns = ", ".join(columns_by_table()[part.place])
            yield from self._stream(f"SELECT {columns} FROM {part.place}")

    def write(self, part: Part, records: Iterable[Record]) -> None:
        sql = self._sql
        if part.kind == "note":
            sql.execute("DELETE FROM notes WHERE folder = ? AND name = ?", (part.place, part.name))
            add_note(part.place, part.name, b"".join(data for _, data in records), sql)
        elif part.kind == "file":
            transcript, start = chunks.new_transcript_id(), 0
            for written_at, data in records:
                append = (transcript, part.place, part.name, start, written_at, data, not start)
                chunks.write(sql, [chunks.Append(*append)])
                start += len(data)
        elif part.kind == "rows":
            rows = [row_table.RowChange(key, part.place, 1, None, data) for key, data in records]
            row_table.save(sql, rows)
        else:
            self._write_table(part.place, iter(records))

    def clear(self, table: str) -> None:
        self._sql.execute(f"DELETE FROM {table}")

    def finish(self) -> None:
        self._sql.execute(_LINES_OF_ROWS)
        self._sql.execute(_LINES_OF_RUNS)

    def _write_table(self, table: str, records: Iterator[Record]) -> None:
        columns = columns_by_table()[table]
        while some := list(itertools.islice(records, _ROWS_AT_ONCE)):
            for_each_row(self._sql, f"INSERT INTO {table} ({', '.join(columns)}) VALUES {{}}", some)
        for column in (name for name, declared in columns.items() if declared == "SERIAL_KEY"):
            statement = f"SELECT setval(pg_get_serial_sequence(?, ?), max({column})) FROM {table}"
            self._sql.execute(statement, (table, column))

    def _stream(self, statement: str, parameters: Sequence[object] = ()) -> Iterator[Record]:
        cursor = f"part_{next(self._cursors)}"
        self._sql.execute(f"DECLARE {cursor} NO SCROLL CURSOR FOR {statement}", parameters)
        while some := self._sql.execute(f"FETCH {_ROWS_AT_ONCE} FROM {cursor}").fetchall():
            yield from some
        self._sql.execute(f"CLOSE {cursor}")
