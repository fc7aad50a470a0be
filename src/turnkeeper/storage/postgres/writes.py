"""One transaction for the writes of many sessions.

- Every write first locks its session's line in `sessions`. Lines are locked in key order on every
  node, so two batches cannot deadlock.
- Any node may accept a run or patch a row. Only the owner may append to the transcript, move it,
  or save the outcome of a turn.
- A node is the owner only if the line has its id, and the epoch and versions that it last saw. The
  epoch grows with each new owner, so a deposed node's late write is refused. That is the fence.
- Versions grow by the database's clock, so none repeats after a deletion or a fail-over.
- A refused write sets `WriteResult.error` and changes nothing. The rest of the batch commits.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from turnkeeper.errors import (
    InvalidRequestError,
    SessionBusyError,
    TurnkeeperError,
    UnavailableError,
)
from turnkeeper.jsontext import well_formed
from turnkeeper.runs.queue_policy import refusal_if_full
from turnkeeper.runs.record import RunRecord
from turnkeeper.runs.work import AbortOrder, Command, Compact, Navigate
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.format.patches import RowPatch, read_facts
from turnkeeper.storage.postgres import chunks, row_table
from turnkeeper.storage.postgres.lease import IS_ALIVE
from turnkeeper.storage.postgres.peers import Notice, announce
from turnkeeper.storage.postgres.row_table import RowChange
from turnkeeper.storage.postgres.schema import LABELLING
from turnkeeper.storage.sql import inbox, usage
from turnkeeper.storage.sql.connection import Sql, for_each_row

_LINE = "owner, epoch, runs_version, row_version, transcript_version, has_row"
_LOCK = f"""INSERT INTO sessions (session_key) VALUES {{}}
ON CONFLICT (session_key) DO UPDATE SET touched_at = now()
RETURNING session_key, {_LINE}, owner IS NOT NULL AND {IS_ALIVE},
(date_part('epoch', now()) * 1000000)::bigint"""
_SAVE = f"""INSERT INTO sessions VALUES {{}} ON CONFLICT (session_key)
DO UPDATE SET ({_LINE}) = (excluded.{_LINE.replace(", ", ", excluded.")})"""
_IDENTITY = ("sessionId", "sessionFile", "sessionStartedAt", "compactionCount")


class KnownVersions(NamedTuple):
    """What a node last knew of a session."""

    epoch: int | None = None
    """`None` unless this node is the owner."""
    runs_version: int = -1
    transcript_version: int = -1
    row_version: int = -1
    row: bytes | None = None


class SessionWrite(msgspec.Struct, kw_only=True):
    """What one session's actor asks for. A batch has one write of a session at most."""

    key: str
    entering: bool = False
    leaves: Literal["if idle", "anyhow"] | None = None
    moves: bool = False
    sync: bool = True
    """A server crash may lose a write without `sync`. The next write's fence notices that."""
    new_run: RunRecord | None = None
    cap: int | None = None
    """How many runs may wait, for `new_run` to be let in."""
    runs: Sequence[RunRecord] = ()
    patch: RowPatch | None = None
    appends: Sequence[chunks.Append] = ()
    rename: tuple[str, str, str] | None = None
    # The node fills these in.
    known: KnownVersions = KnownVersions()
    may_claim: bool = False
    may_inherit: bool = False

    @property
    def needs_ownership(self) -> bool:
        return (
            self.moves
            or bool(self.appends)
            or any(not isinstance(run.work, Command) for run in self.runs)
        )


class WriteResult(msgspec.Struct):
    """The session's line as the write left it, and what the node has to be told."""

    key: str
    owner: str | None
    epoch: int
    runs_version: int
    row_version: int
    transcript_version: int
    has_row: bool
    owner_is_alive: bool
    now_us: int
    row: bytes | None = None
    is_mine: bool = False
    claimed: bool = False
    inherited: bool = False
    missed_runs: bool = False
    """Another node changed its runs since we last looked."""
    missed_row: bool = False
    runs: list[RunRecord] = []
    earlier: RunRecord | None = None
    error: TurnkeeperError | None = None

    def line(self) -> tuple[object, ...]:
        return msgspec.structs.astuple(self)[:7]

    def after(self, version: int) -> int:
        """The next version. It follows the clock, so none repeats after a deletion."""
        return max(version + 1, self.now_us)


_Pairs = Sequence[tuple[SessionWrite, WriteResult]]


def apply_writes(
    node: str,
    writes: Sequence[SessionWrite],
    charges: Sequence[usage.Batch],
    now_ms: int,
    floor_ms: int,
    sql: Sql,
) -> list[WriteResult]:
    """Sessions are locked in one order on every node, so that no two batches deadlock."""
    locked = for_each_row(sql, _LOCK, sorted((write.key,) for write in writes))
    lines = {line[0]: line for line in locked}
    pairs = [(write, WriteResult(*lines[write.key])) for write in writes]
    _read_changed_rows(sql, pairs)
    for write, result in pairs:
        _settle_ownership(node, write, result)
        result.error = _conflict(write, result)
    _check_labels(sql, pairs)
    _check_caps(sql, pairs, now_ms)

    allowed = [(write, result) for write, result in pairs if not result.error]
    earlier = inbox.add(sql, [write.new_run for write, _ in allowed if write.new_run], now_ms)
    for write, result in allowed:
        result.earlier = earlier.get(write.key)
    applied = [(write, result) for write, result in allowed if not result.earlier]
    _write_runs(sql, applied, floor_ms)
    usage.write(charges, sql)
    _write_rows(sql, applied, node)
    _write_transcripts(sql, applied)
    _read_runs(sql, pairs)
    for_each_row(sql, _SAVE, [r.line() for _, r in pairs if r.line() != lines[r.key][:7]])
    if notices := [notice for pair in applied if (notice := _notice_of(*pair))]:
        announce(node, notices, sql)
    return [result for _, result in pairs]


def _read_changed_rows(sql: Sql, pairs: _Pairs) -> None:
    for write, result in pairs:
        result.missed_row = write.known.row_version != result.row_version
    statement = "SELECT session_key, agent_id, data FROM session_rows WHERE session_key IN ({})"
    stale = [(result.key,) for _, result in pairs if result.missed_row and result.has_row]
    found = for_each_row(sql, statement, stale)
    rows = {key: data for key, agent_id, data in found if agent_id == agent_of(key)}
    for write, result in pairs:
        result.row = rows.get(write.key) if result.missed_row else write.known.row


def _settle_ownership(node: str, write: SessionWrite, result: WriteResult) -> None:
    known = write.known
    result.missed_runs = result.runs_version != known.runs_version
    # Only a crash or a fail-over of the server can take an owner's own writes back.
    is_intact = result.transcript_version == known.transcript_version
    is_intact &= result.runs_version >= known.runs_version
    result.is_mine = result.owner == node and result.epoch == known.epoch and is_intact
    if result.is_mine:
        if write.leaves == "anyhow" or (write.leaves and not result.missed_runs):
            result.owner, result.is_mine = None, False
    elif write.entering and write.may_claim:
        is_free = result.owner in (None, node)
        if is_free or (write.may_inherit and not result.owner_is_alive):
            result.owner, result.epoch = node, result.after(result.epoch)
            result.is_mine, result.claimed, result.inherited = True, True, not is_free


def _conflict(write: SessionWrite, result: WriteResult) -> TurnkeeperError | None:
    """Why the write is refused: the node is not the owner, or the write raced a deletion."""
    if write.entering or write.leaves:
        return None
    if not result.is_mine and (write.needs_ownership or write.known.epoch is not None):
        return SessionBusyError("The session is busy: another gateway is at work on it.", None)
    if write.patch and write.patch.fields is None and (result.missed_runs or result.missed_row):
        return SessionBusyError("The session is busy: another gateway has just used it.", None)
    if write.known.row and not result.row:
        return UnavailableError("Another gateway has just deleted the session. Try again.")
    return None


def _check_labels(sql: Sql, pairs: _Pairs) -> None:
    wanted = [
        (agent_of(write.key), well_formed(label), result)
        for write, result in pairs
        if write.patch and write.patch.fields and (label := write.patch.fields.get("label"))
        if not result.error
    ]
    if not wanted:
        return
    sql.execute("SELECT pg_advisory_xact_lock(?)", (LABELLING,))
    statement = "SELECT agent_id, label, session_key FROM session_rows WHERE label IN ({})"
    found = for_each_row(sql, statement, [(label.encode(),) for _, label, _ in wanted])
    owners = {(agent_id, label.decode()): key for agent_id, label, key in found}
    for agent_id, label, result in wanted:
        if owners.setdefault((agent_id, label), result.key) != result.key:
            result.error = InvalidRequestError(f"The label {label!r} is already in use.")


def _check_caps(sql: Sql, pairs: _Pairs, now_ms: int) -> None:
    """The actor has counted the runs that it knows of, so count only where it missed some."""
    for write, result in pairs:
        if write.new_run and write.cap is not None and result.missed_runs and not result.error:
            refusal = refusal_if_full(inbox.count_unfinished(sql, write.key), write.cap)
            if refusal and not inbox.find(sql, write.key, write.new_run.run_id, now_ms):
                result.error = refusal


def _write_runs(sql: Sql, pairs: _Pairs, floor_ms: int) -> None:
    inbox.save(sql, [run for write, _ in pairs for run in write.runs], floor_ms)
    for write, result in pairs:
        if write.new_run or write.runs:
            result.runs_version = result.after(result.runs_version)


def _write_rows(sql: Sql, pairs: _Pairs, node: str) -> None:
    rows = []
    costs = usage.costs(sql, [write.key for write, _ in pairs if write.patch and not write.new_run])
    for write, result in pairs:
        if write.patch:
            patch = (
                _rebased(write.patch, result.row, write.moves) if result.missed_row else write.patch
            )
            key, before = write.key, result.row
            result.row = patch.with_cost(costs.get(key)).applied_to(before)
            result.row_version, result.has_row = result.after(result.row_version), bool(result.row)
            rows.append(RowChange(key, agent_of(key), result.row_version, before, result.row))
    row_table.save(sql, rows, node)


def _rebased(patch: RowPatch, row: bytes | None, moves: bool) -> RowPatch:
    """Redirect a patch to the session that another node has just made or reset for its key.

    Only a move may change the fields that say which transcript the row names.
    """
    session_id = read_facts(row).session_id if row else None
    if not session_id or session_id == patch.session_id or patch.fields is None:
        return patch
    fields = {name: new for name, new in patch.fields.items() if moves or name not in _IDENTITY}
    return RowPatch(patch.key, session_id, fields)


def _write_transcripts(sql: Sql, pairs: _Pairs) -> None:
    for write, result in pairs:
        if write.rename:
            chunks.rename(sql, *write.rename)
        if write.appends or write.rename:
            result.transcript_version = result.after(result.transcript_version)
    chunks.write(sql, [append for write, _ in pairs for append in write.appends])


def _read_runs(sql: Sql, pairs: _Pairs) -> None:
    asking = {s.key: r for s, r in pairs if s.entering and r.missed_runs and r.runs_version}
    for run in inbox.unfinished(sql, list(asking)):
        asking[run.session_key].runs.append(run)


def _notice_of(write: SessionWrite, result: WriteResult) -> Notice | None:
    """A notification takes a global lock, so the owner's ordinary turns send none."""
    if result.owner is None:
        has_work = write.leaves == "anyhow" or (write.new_run and not write.may_claim)
        return Notice("unowned", write.key) if has_work else None
    if not result.is_mine:
        has_news = write.new_run or write.patch
        return Notice("for owner", write.key, result.owner) if has_news else None
    # These runs publish no event when they end, so the nodes that wait for them are notified.
    is_untold = any(isinstance(run.work, AbortOrder | Compact | Navigate) for run in write.runs)
    return Notice("for watchers", write.key) if is_untold else None
