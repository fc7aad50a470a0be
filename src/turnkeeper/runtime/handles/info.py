"""A session as lists and searches show it."""

from collections.abc import Iterable, Sequence

import msgspec

from turnkeeper.models.model import ModelInfo
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.listing import Listed
from turnkeeper.sessions.rows import Row


class SessionInfo(msgspec.Struct, frozen=True):
    """A session's row, with what is going on in the session now."""

    key: str
    agent_id: str
    row: Row
    model: ModelInfo | None
    """What would answer its next message."""
    active_run_ids: Sequence[str]
    """The run in progress, then those that wait."""
    parked: RunParked | None = None
    """Why those runs wait, if the first of them is parked."""


class SessionPage(msgspec.Struct, frozen=True):
    """One page of `Runtime.sessions`."""

    sessions: Sequence[SessionInfo]
    total: int
    """How many sessions match, on all pages."""


class SessionHit(msgspec.Struct, frozen=True, rename="camel"):
    """The passage of one session that best matches a search."""

    session_key: str
    message_id: str
    role: str
    """`user`, `assistant` or `note`."""
    text: str
    """The message, or of a long one the 1,000 characters that match."""
    timestamp: int
    """Epoch milliseconds."""


class Indexing(msgspec.Struct, frozen=True):
    """How many sessions the search index has read, and how many there are."""

    done: int
    total: int


class SearchResults(list[SessionHit]):
    """A list of hits, best first. It may lack some while `indexing` is not `None`."""

    def __init__(self, hits: Iterable[SessionHit], indexing: Indexing | None = None) -> None:
        super().__init__(hits)
        self.indexing = indexing


def describe(supervisor: Supervisor, listed: Listed) -> SessionInfo:
    services, state = supervisor.services, supervisor.sessions.get(listed.key)
    agent = services.config.agents.get(listed.agent_id)
    model = services.catalog.describe(agent, listed.row.chosen_model) if agent else None
    runs = state.queue.active if state else []
    active, parked = [run.id for run in runs], runs[0].parked if runs else None
    return SessionInfo(listed.key, listed.agent_id, listed.row, model, active, parked)
