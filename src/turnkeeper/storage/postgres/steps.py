"""One transaction for the writes of many sessions, each under its session's lock and fence."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from turnkeeper.errors import InvalidRequestError, SessionBusyError, TurnkeeperError
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage import inbox
from turnkeeper.storage.files.patches import RowPatch, read_facts
from turnkeeper.storage.postgres.schema import DELIVERING, LABELLING
from turnkeeper.storage.runs import RunRecord
from turnkeeper.storage.sql import Sql, for_each_row

CHANNEL = "turnkeeper"
# After a restart of the database, every lease has lapsed: give the nodes a moment to renew theirs.
IS_ALIVE = """EXISTS (SELECT FROM nodes WHERE id = sessions.owner
AND (expires_at > now() OR now() < pg_postmaster_start_time() + interval '4 seconds'))"""
_LOCK = f"""INSERT INTO sessions (session_key) VALUES {{}}
ON CONFLICT (session_key) DO UPDATE SET epoch = sessions.epoch
RETURNING session_key, owner, epoch, runs_version, row_version, owner IS NOT NULL AND {IS_ALIVE}"""
_SAVE = """INSERT INTO sessions VALUES {} ON CONFLICT (session_key) DO UPDATE
SET (owner, epoch, runs_version, row_version)
= (excluded.owner, excluded.epoch, excluded.runs_version, excluded.row_version)"""
SAVE_ROWS = """INSERT INTO session_rows (session_key, agent_id, version, label, data) VALUES {}
ON CONFLICT (session_key) DO UPDATE SET (version, label, data, written_in)
= (excluded.version, excluded.label, excluded.data, pg_current_xact_id())"""
_IDENTITY = ("sessionId", "sessionFile", "sessionStartedAt", "compactionCount")


class Piece(NamedTuple):
    name: str
    start: int
    written_at: int
    data: bytes


class Step(msgspec.Struct, kw_only=True):
    """What one session's actor asks for. A batch has one step of a session at most."""

    key: str
    entering: bool = False
    claims: bool = False
    leaves: Literal["if idle", "anyhow"] | None = None
    new_run: RunRecord | None = None
    runs: Sequence[RunRecord] = ()
    patch: RowPatch | None = None
    pieces: Sequence[Piece] = ()
    rename: tuple[str, str] | None = None
    # What this node believes
    epoch: int | None = None
    runs_version: int = -1
    row_version: int = 0
    row: bytes | None = None

    @property
    def needs_ownership(self) -> bool:
        changes_runs = any(run.kind != "command" for run in self.runs)
        return bool(changes_runs or self.pieces or self.rename)


class Result(msgspec.Struct):
    """The session's line as the step left it, and what the node has to be told."""

    key: str
    owner: str | None
    epoch: int
    runs_version: int
    row_version: int
    owner_is_alive: bool
    row: bytes | None = None
    is_mine: bool = False
    claimed: bool = False
    inherited: bool = False
    missed_runs: bool = False
    """Another node changed its runs since we last looked."""
    runs: list[RunRecord] = []
    earlier: RunRecord | None = None
    error: TurnkeeperError | None = None

    def line(self) -> tuple[str, str | None, int, int, int]:
        return self.key, self.owner, self.epoch, self.runs_version, self.row_version


def take_steps(node: str, steps: Sequence[Step], sql: Sql) -> list[Result]:
    """Sessions are locked in one order on every node, so that no two batches deadlock."""
    locked = for_each_row(sql, _LOCK, sorted((step.key,) for step in steps))
    lines = {line[0]: line for line in locked}
    pairs = [(step, Result(*lines[step.key])) for step in steps]
    _read_changed_rows(sql, pairs)
    for step, result in pairs:
        _settle_ownership(node, step, result)
    _check_labels(sql, pairs)

    allowed = [(step, result) for step, result in pairs if not result.error]
    earlier = inbox.add(sql, [step.new_run for step, _ in allowed if step.new_run])
    for step, result in allowed:
        result.earlier = earlier.get(step.key)
    writes = [(step, result) for step, result in allowed if not result.earlier]
    _write_runs(sql, writes)
    _write_rows(sql, writes)
    _write_transcripts(sql, [step for step, _ in writes])
    _read_runs(sql, pairs)
    for_each_row(sql, _SAVE, [r.line() for _, r in pairs if r.line() != lines[r.key][:5]])
    if news := [f"{node} {kind} {step.key}" for step, r in writes if (kind := _news_of(step, r))]:
        sql.execute("SELECT pg_notify(?, news) FROM unnest(?::text[]) AS news", (CHANNEL, news))
    return [result for _, result in pairs]


def _settle_ownership(node: str, step: Step, result: Result) -> None:
    result.is_mine = result.owner == node and result.epoch == step.epoch
    result.missed_runs = result.runs_version != step.runs_version
    if step.claims and not result.is_mine and (result.owner == node or not result.owner_is_alive):
        result.inherited = result.owner not in (None, node)
        result.owner, result.is_mine, result.claimed = node, True, True
        result.epoch += 1
    elif step.leaves:
        if result.is_mine and (step.leaves == "anyhow" or not result.missed_runs):
            result.owner, result.is_mine = None, False
    elif not (result.is_mine or step.entering) and (step.needs_ownership or step.epoch is not None):
        result.error = SessionBusyError("Another gateway has taken the session over.", None)


def _read_changed_rows(sql: Sql, pairs: Sequence[tuple[Step, Result]]) -> None:
    stale = {step.key for step, result in pairs if step.row_version != result.row_version}
    statement = "SELECT session_key, data FROM session_rows WHERE session_key IN ({})"
    found = dict(for_each_row(sql, statement, [(key,) for key in stale]))
    for step, result in pairs:
        result.row = found.get(step.key) if step.key in stale else step.row


def _check_labels(sql: Sql, pairs: Sequence[tuple[Step, Result]]) -> None:
    wanted = [
        (agent_of(step.key), label, result)
        for step, result in pairs
        if step.patch and step.patch.fields and (label := step.patch.fields.get("label"))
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


def _write_runs(sql: Sql, pairs: Sequence[tuple[Step, Result]]) -> None:
    runs = [run for step, _ in pairs for run in step.runs]
    if any(run.reply_to and run.outcome for run in runs):
        # Readers go through deliveries by number, so those must commit in that order.
        sql.execute("SELECT pg_advisory_xact_lock(?)", (DELIVERING,))
    inbox.save(sql, runs)
    for step, result in pairs:
        result.runs_version += bool(step.new_run or step.runs)


def _write_rows(sql: Sql, pairs: Sequence[tuple[Step, Result]]) -> None:
    rows = []
    for step, result in pairs:
        if step.patch:
            result.row = _rebased(step.patch, result.row).applied_to(result.row)
            result.row_version += 1
            rows.append(row_columns(step.key, agent_of(step.key), result.row_version, result.row))
    for_each_row(sql, SAVE_ROWS, rows)


def row_columns(key: str, agent_id: str, version: int, row: bytes | None) -> tuple[object, ...]:
    label = read_facts(row).label if row else None
    return key, agent_id, version, label.encode() if label else None, row


def _rebased(patch: RowPatch, row: bytes | None) -> RowPatch:
    """If another node has just made or reset the session, the patch still is for its key."""
    session_id = read_facts(row).session_id if row else None
    if not session_id or session_id == patch.session_id or patch.fields is None:
        return patch
    fields = {name: value for name, value in patch.fields.items() if name not in _IDENTITY}
    return RowPatch(patch.key, session_id, fields)


def _write_transcripts(sql: Sql, steps: Sequence[Step]) -> None:
    made, pieces = [], []
    for step in steps:
        agent_id = agent_of(step.key)
        for name, *rest in step.pieces:
            pieces.append((f"{agent_id}/{name}", *rest))
            if rest[0] == 0:
                made.append((f"{agent_id}/{name}", agent_id, name, step.key))
        if step.rename:
            statement = "UPDATE transcripts SET name = ? WHERE agent_id = ? AND name = ?"
            sql.execute(statement, (step.rename[1], agent_id, step.rename[0]))
    for_each_row(sql, "INSERT INTO transcripts VALUES {} ON CONFLICT DO NOTHING", made)
    for_each_row(sql, "INSERT INTO pieces VALUES {}", pieces)


def _read_runs(sql: Sql, pairs: Sequence[tuple[Step, Result]]) -> None:
    asking = {s.key: r for s, r in pairs if s.entering and r.missed_runs and r.runs_version}
    for run in inbox.unfinished(sql, list(asking)):
        asking[run.session_key].runs.append(run)


def _news_of(step: Step, result: Result) -> str | None:
    """A notification takes a global lock, so the owner's ordinary turns send none."""
    if result.owner is None and (step.leaves == "anyhow" or step.new_run):
        return "unowned"
    if not result.is_mine and (step.new_run or step.patch):
        return "changed"
    return "changed" if any(run.kind in ("abort", "compact") for run in step.runs) else None
