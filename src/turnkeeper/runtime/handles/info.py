"""A session as lists show it."""

from collections.abc import Sequence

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
    sessions: Sequence[SessionInfo]
    total: int
    """How many sessions match, on all pages."""


def describe(supervisor: Supervisor, listed: Listed) -> SessionInfo:
    services, state = supervisor.services, supervisor.sessions.get(listed.key)
    agent = services.config.agents.get(listed.agent_id)
    model = services.catalog.describe(agent, listed.row.chosen_model) if agent else None
    runs = state.queue.active if state else []
    active, parked = [run.id for run in runs], runs[0].parked if runs else None
    return SessionInfo(listed.key, listed.agent_id, listed.row, model, active, parked)
