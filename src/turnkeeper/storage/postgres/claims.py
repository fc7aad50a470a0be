"""What a node knows of one session that has an actor there, and how each write changes that.

Another node's changes reach the actor only through `enter`, between two of its requests. A write
that finds such changes marks the claim as `behind`, and leaves the actor's view of the row alone.
"""

from turnkeeper.storage.format.patches import read_facts
from turnkeeper.storage.postgres.writes import KnownVersions, SessionWrite, WriteResult


class SessionClaim:
    def __init__(self) -> None:
        self.known = KnownVersions()
        self.behind = False
        """Another node has changed the session, and the actor must call `enter`."""
        self.declined = False
        """This node cannot do the session's work, and does not claim it."""
        self.watching = False
        """The actor holds runs of the session, whoever owns it."""

    @property
    def owned(self) -> bool:
        return self.known.epoch is not None

    def entered(self, result: WriteResult) -> None:
        self.known = _as_stored(result)
        self.watching = bool(result.runs) if result.missed_runs else self.watching

    def wrote(self, write: SessionWrite, result: WriteResult) -> None:
        """Record a write's result, but hold back other nodes' changes until the next `enter`.

        A request that read the row before such a change would undo the change with its next write.
        """
        before, known = self.known, _as_stored(result)
        was_deposed = self.owned and not result.is_mine and not write.leaves
        if result.missed_runs or was_deposed:
            known = known._replace(runs_version=-1)
        if result.missed_row and _is_same_session(before.row, result.row):
            is_applied = write.patch and not (result.error or result.earlier)
            row = write.patch.applied_to(before.row) if write.patch and is_applied else before.row
            known = known._replace(row_version=-1, row=row)
        self.known = known
        # The owner may have left between this node's `enter` and its new run.
        is_orphan = bool(write.new_run) and result.owner is None
        self.behind |= known.runs_version < 0 or is_orphan or (self.owned and result.missed_row)
        self.watching = (self.watching or bool(write.new_run)) and write.leaves != "if idle"


def _as_stored(result: WriteResult) -> KnownVersions:
    epoch = result.epoch if result.is_mine else None
    versions = result.runs_version, result.transcript_version, result.row_version
    return KnownVersions(epoch, *versions, result.row)


def _is_same_session(row: bytes | None, other: bytes | None) -> bool:
    return bool(row and other and read_facts(row).session_id == read_facts(other).session_id)
