"""The index of what was said in all sessions: its tables, on any backend. All of this blocks.

- It is a cache of the transcripts. A session's passages are committed together with its `Source`,
  which says how far its files have been read, so a crash only leaves something to read again.
- One job at a time writes, and reads the transcripts only once it may write. An erasure removes the
  transcripts before it removes the session here, so no job can bring an erased session back.
- A passage is stored with its words, already stemmed. All that a backend adds is a quick way from
  words to passages: `newest_with_words`.
"""

import logging
import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.disk import FileReader
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.kinds import read_name
from turnkeeper.storage.format.layout import Layout, transcript_name
from turnkeeper.storage.format.lineage import (
    FolderListing,
    conversations,
    family_files,
    unarchived_name,
)
from turnkeeper.storage.format.patches import session_row
from turnkeeper.storage.passages import SLICE_BYTES, OutdatedError, PassageReader, Progress, hashed
from turnkeeper.storage.sql.connection import Sql, for_each_row, storable
from turnkeeper.storage.words import stems_of
from turnkeeper.transcript.ranking import ranked
from turnkeeper.transcript.recall import Hit
from turnkeeper.transcript.terms import required_words, searchable_words, terms_of

logger = logging.getLogger(__name__)

SAID = ("user", "assistant", "note")
"""The roles that are indexed. Tool calls and results are left to each session's own search."""

_PAGE_PASSAGES = 1000
_PASSAGES_RANKED = 5  # Of each session.
_MAX_SCATTERED_SESSIONS = 200
_LAST_PLACE = 2**62


class Source(msgspec.Struct, frozen=True):
    """The files that a session's passages were read from."""

    names: list[str]
    """Oldest first. An archive's name has its suffix."""
    progress: dict[str, Progress]
    """By `unarchived_name`."""


class Due(NamedTuple):
    """A session to bring up to date."""

    key: str
    row_json: bytes | None
    """`None` if the session is gone."""
    seeks_archives: bool = False
    """Whether to look again for the earlier transcripts that its row names and the index lacks."""


class Scope(NamedTuple):
    """Which passages a search may find."""

    agent_id: str | None = None
    keys: Collection[str] | None = None
    with_notes: bool = True


class _Match(NamedTuple):
    place: int
    session: int


_SOURCE = msgspec.json.Decoder(Source)
_HIT = msgspec.json.Decoder(Hit)


class SearchIndex(PassageReader):
    """For one transaction."""

    def __init__(self, sql: Sql, disk: FileReader, layout: Layout) -> None:
        super().__init__(disk)
        self._sql, self._layout = sql, layout
        self._session = 0
        """The session that is being read. `_paths` are its transcripts."""
        self._paths: Sequence[str] = ()
        self._unstored: dict[tuple[int, int], tuple[str, list[Hit]]] = {}
        """By session and `_identity`: a message's file, and its passages."""

    @abstractmethod
    def newest_with_words(
        self,
        words: Sequence[str],
        before: int,
        conditions: str,
        parameters: Sequence[object],
        limit: int,
    ) -> list[tuple[int, int]]:
        """The id and session of the newest passages `p` that have all `words`.

        Their ids are below `before`. `conditions` are more that they meet, each after an `AND`.
        """

    def _prefetch(self, paths: Sequence[str], *, with_text: bool) -> None:
        """These files are about to be looked at. A backend may fetch them together."""
        return

    # Writing

    def session_keys(self) -> list[str]:
        found = self._sql.execute("SELECT session_key FROM search_sessions").fetchall()
        return [key for (key,) in found]

    def cleared_keys(self) -> list[str] | None:
        """The sessions that `forget_files` has cleared; or `None` if the whole index is empty."""
        if not self._sql.execute("SELECT 1 FROM search_sessions LIMIT 1").fetchone():
            return None
        statement = "SELECT session_key FROM search_sessions WHERE source IS NULL"
        return [key for (key,) in self._sql.execute(statement).fetchall()]

    def update(self, sessions: Sequence[Due], listing: FolderListing) -> tuple[int, bool]:
        """Index one slice of what is new in these sessions, in order.

        Returns how many of them are now up to date, and whether anything changed.
        """
        statement = "SELECT session_key, id, source FROM search_sessions WHERE session_key IN ({})"
        found = for_each_row(self._sql, statement, [(due.key,) for due in sessions])
        ids = {key: number for key, number, _ in found}
        sources = {key: _SOURCE.decode(source) for key, _, source in found if source}
        rows = {due.key: session_row(due.row_json) for due in sessions}
        known = [path for key, source in sources.items() for path in self._paths_of(key, source)]
        self._prefetch(known, with_text=False)
        new = [(key, row) for key, row in rows.items() if row and key not in sources]
        self._prefetch([self._layout.transcript(key, row) for key, row in new], with_text=True)

        done, has_changed = 0, False
        for due in sessions:
            key, row, before = due.key, rows[due.key], sources.get(due.key)
            after, is_done = self._read_session(due, row, before, ids, listing)
            if after is None and key in ids:
                self.forget(key)
            elif after != before:
                statement = "UPDATE search_sessions SET source = ? WHERE id = ?"
                self._sql.execute(statement, (jsontext.encode(after), ids[key]))
            has_changed, done = has_changed or after != before, done + is_done
            if not is_done or self.bytes_read >= SLICE_BYTES:
                break
        self._store()
        return done, has_changed

    def forget(self, key: str) -> None:
        statement = "DELETE FROM search_sessions WHERE session_key = ? RETURNING id"
        for (session,) in self._sql.execute(statement, (key,)).fetchall():
            self._clear(session)

    def forget_files(
        self, agent_id: str, names: Collection[str], keys: Collection[str] | None = None
    ) -> None:
        """Clear the sessions that were read from these files, which have been removed.

        `keys` are the only sessions that can have been, if that is known.
        """
        gone, select = {read_name(name).transcript for name in names}, "SELECT id, source FROM"
        if keys is None:
            statement = f"{select} search_sessions WHERE agent_id = ?"
            found = self._sql.execute(statement, (agent_id,)).fetchall()
        else:
            statement = f"{select} search_sessions WHERE session_key IN ({{}})"
            found = for_each_row(self._sql, statement, [(storable(key),) for key in sorted(keys)])
        for session, source in found:
            if source and not gone.isdisjoint(_SOURCE.decode(source).progress):
                self._clear(session)
                statement = "UPDATE search_sessions SET source = NULL WHERE id = ?"
                self._sql.execute(statement, (session,))

    def _read_session(
        self,
        due: Due,
        row: Row | None,
        before: Source | None,
        ids: dict[str, int],
        listing: FolderListing,
    ) -> tuple[Source | None, bool]:
        """As `_read`, with no source if there is nothing to read. A disk's error gets one retry."""
        for known in (before, None):
            try:
                paths = self._files(due, row, known, listing) if row else []
                return self._read(due.key, ids, known, paths) if paths else (None, True)
            except OSError as error:
                failure = error
                if due.key in ids:
                    self._clear(ids[due.key])
        logger.warning("%s is left out of searches. %s", due.key, failure)
        return None, True

    def _paths_of(self, key: str, source: Source) -> list[str]:
        folder = self._layout.sessions(agent_of(key))
        return [f"{folder}/{name}" for name in source.names]

    def _files(self, due: Due, row: Row, known: Source | None, listing: FolderListing) -> list[str]:
        """The session's transcripts. Finding them opens each, so the known ones are tried first."""
        if known and known.names[-1] == transcript_name(due.key, row):
            paths = self._paths_of(due.key, known)
            may_lack_some = len(paths) < len(row.usage_family_session_ids or ())
            if all(map(self._disk.stamp, paths)) and not (due.seeks_archives and may_lack_some):
                return paths
        return family_files(self._disk, self._layout, due.key, row, listing)

    def _read(
        self, key: str, ids: dict[str, int], before: Source | None, paths: Sequence[str]
    ) -> tuple[Source, bool]:
        """Read on in one session. Returns its new source, and whether that was all."""
        if key not in ids:
            statement = "INSERT INTO search_sessions (session_key, agent_id) VALUES (?, ?)"
            added = self._sql.execute(f"{statement} RETURNING id", (key, agent_of(key)))
            ((ids[key],),) = added.fetchall()
        self._session, self._paths = ids[key], paths
        progress = dict(before.progress) if before else {}
        try:
            if [*progress] != [unarchived_name(path) for path in paths[: len(progress)]]:
                raise OutdatedError  # An edit withdraws by place, so files are read oldest first.
            is_done = self._advance(progress, paths)
        except OutdatedError:
            self._clear(self._session)
            is_done = self._advance(progress := {}, paths)
        return Source([os.path.basename(path) for path in paths], progress), is_done

    def _add(self, hits: list[Hit]) -> None:
        if said := [hit for hit in hits if hit.role in SAID]:
            self._unstored.setdefault((self._session, _identity(said[0])), (self._reading, said))

    def _withdraw(self, message_id: str) -> bool:
        """Only from this conversation: another may have come in between, and been left."""
        self._store()
        origins = conversations(self._disk, self._paths)
        files = [hashed(name) for name, it in origins.items() if it == origins[self._reading]]
        own = f"session = {self._session} AND file IN ({_listed(files)})"
        statement = f"SELECT min(id + 0) FROM search_passages WHERE {own} AND message = ?"
        (first,) = self._sql.execute(statement, (hashed(message_id),)).fetchone()
        if first is not None:
            self._sql.execute(f"DELETE FROM search_passages WHERE {own} AND id >= ?", (first,))
        return first is not None

    def _clear(self, session: int) -> None:
        self._unstored = {it: new for it, new in self._unstored.items() if it[0] != session}
        self._sql.execute("DELETE FROM search_passages WHERE session = ?", (session,))

    def _store(self) -> None:
        """Store the passages that have been read, but not the copies that a rotation made."""
        unstored, self._unstored = self._unstored, {}
        statement = """SELECT session, identity FROM (VALUES {}) AS unstored
        JOIN search_passages ON session = column1 AND identity = column2"""
        for copy in for_each_row(self._sql, statement, [*unstored]):
            unstored.pop(copy, None)
        new = [(its, file, hit) for its, (file, hits) in unstored.items() for hit in hits]
        stems = stems_of([searchable_words(hit.text) for _, _, hit in new]) if new else []
        for_each_row(
            self._sql,
            """INSERT INTO search_passages (session, identity, file, message, role, hit, words)
            VALUES {}""",
            [
                (*its, hashed(file), hashed(hit.message_id), hit.role, jsontext.encode(hit), words)
                for (its, file, hit), words in zip(new, stems, strict=True)
            ],
        )

    # Searching

    def search(self, query: str, scope: Scope, limit: int) -> list[tuple[str, Hit]]:
        """The best passage of each session that has all the query's words, with the session's key.

        Sessions that have them in one passage come first. Among equals the newest passage does.
        """
        words, terms = stems_of([required_words(query)])[0].split(), terms_of(query)
        if not words:
            return []
        finder = _Finder(self._sql, scope, self)
        tiers = [_by_session(finder.matches(words), 2 * limit)]
        if len(tiers[0]) < limit and len(words) > 1:
            tiers.append(finder.scattered(words, 2 * limit))
        best: dict[str, Hit] = {}
        for tier in tiers:
            keys, hits = self._passages([place for places in tier.values() for place in places])
            for hit in ranked(hits, terms, {hit.place: hit.timestamp for hit in hits}):
                best.setdefault(keys[hit.place], hit)
        return [*islice(best.items(), limit)]

    def _passages(self, places: Sequence[int]) -> tuple[dict[int, str], list[Hit]]:
        """Each place's session key, and the passages."""
        statement = f"""SELECT p.id, session_key, hit FROM search_passages AS p
        JOIN search_sessions AS s ON s.id = p.session WHERE p.id IN ({_listed(places)})"""
        found = self._sql.execute(statement).fetchall()
        hits = [replace(_HIT.decode(hit), place=place) for place, _, hit in found]
        return {place: key for place, key, _ in found}, hits


class _Finder:
    """The passages in one scope that have given words, which are stems."""

    def __init__(self, sql: Sql, scope: Scope, index: SearchIndex) -> None:
        self._sql, self._scope, self._index = sql, scope, index
        self._conditions = "" if scope.with_notes else " AND p.role <> 'note'"
        self._parameters: list[object] = []
        if scope.keys is not None:
            statement = "SELECT id FROM search_sessions WHERE session_key IN ({})"
            found = for_each_row(sql, statement, [(key,) for key in scope.keys])
            self._conditions += f" AND p.session IN ({_listed([id_ for (id_,) in found])})"
        if scope.agent_id:
            self._conditions += """ AND EXISTS
            (SELECT 1 FROM search_sessions AS s WHERE s.id = p.session AND agent_id = ?)"""
            self._parameters.append(scope.agent_id)

    def matches(self, words: Sequence[str]) -> Iterator[_Match]:
        """Those that have all of `words`, newest first."""
        newest = self._index.newest_with_words if self._scope.keys is None else self._scan
        before = _LAST_PLACE
        while True:
            page = newest(words, before, self._conditions, self._parameters, _PAGE_PASSAGES)
            yield from map(_Match._make, page)
            if len(page) < _PAGE_PASSAGES:
                return
            before = page[-1][0]

    def scattered(self, words: Sequence[str], most: int) -> dict[int, list[int]]:
        """The sessions that have all of `words` somewhere, each with the places of the rarest.

        They are sought among the most recent sessions that have that word.
        """
        found = {word: [*islice(self.matches([word]), _PAGE_PASSAGES)] for word in words}
        rarest, *others = sorted(words, key=lambda word: len(found[word]))
        places = _by_session(iter(found[rarest]), _MAX_SCATTERED_SESSIONS)
        sessions = set(places)
        for word in others:
            if len(found[word]) < _PAGE_PASSAGES:
                sessions &= {match.session for match in found[word]}
            elif sessions:
                sessions = self._having(word, sessions)
        kept = [session for session in places if session in sessions]
        return {session: places[session] for session in kept[:most]}

    def _scan(
        self,
        words: Sequence[str],
        before: int,
        conditions: str,
        parameters: Sequence[object],
        limit: int,
    ) -> list[tuple[int, int]]:
        """As `newest_with_words`. It reads only the scope's sessions, so the others do not even
        change how long it takes. `+ 0` keeps a planner from walking all passages by their ids.
        """
        statement = f"""SELECT p.id, p.session FROM search_passages AS p
        WHERE {"p.words LIKE ? AND " * len(words)} p.id + 0 < ? {conditions}
        ORDER BY p.id + 0 DESC LIMIT ?"""
        patterns = [f"% {word} %" for word in words]
        return self._sql.execute(statement, (*patterns, before, *parameters, limit)).fetchall()

    def _having(self, word: str, sessions: Collection[int]) -> set[int]:
        statement = f"""SELECT id FROM search_sessions AS candidate
        WHERE id IN ({_listed(sessions)}) AND (SELECT 1 FROM search_passages AS p
            WHERE p.session = candidate.id AND p.words LIKE ? {self._conditions} LIMIT 1) = 1"""
        found = self._sql.execute(statement, (f"% {word} %", *self._parameters)).fetchall()
        return {session for (session,) in found}


def _by_session(matches: Iterator[_Match], most: int) -> dict[int, list[int]]:
    """The first few places of each of the first `most` sessions."""
    places = defaultdict[int, list[int]](list)
    for place, session in matches:
        if session not in places and len(places) == most:
            break
        if len(places[session]) < _PASSAGES_RANKED:
            places[session].append(place)
    return places


def _identity(hit: Hit) -> int:
    """The same for a message and its copies. Old transcripts number their messages alike."""
    return hashed(f"{hit.timestamp} {hit.message_id}")


def _listed(numbers: Collection[int]) -> str:
    return ", ".join(map(str, numbers)) or "NULL"
