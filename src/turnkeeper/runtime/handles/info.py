"""A session as lists show it."""

from collections.abc import Sequence

import msgspec

from turnkeeper.models.model import ModelInfo
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.listing import Listed
from turnkeeper.sessions.rows import Row


class SessionInfo(msgspec.Struct, frozen=True):
    key: str
    agent_id: str
    row: Row
    model: ModelInfo | None
    """What would answer its next message."""
    active_run_ids: Sequence[str]


class SessionPage(msgspec.Struct, frozen=True):
    sessions: Sequence[SessionInfo]
    total: int
    """How many sessions match, on all pages."""


def describe(supervisor: Supervisor, listed: Listed) -> SessionInfo:
    services, state = supervisor.services, supervisor.sessions.get(listed.key)
    agent = services.config.agents.get(listed.agent_id)
    model = services.catalog.describe(agent, listed.row.chosen_model) if agent else None
    active = [run.id for run in state.queue.active] if state else ()
    return SessionInfo(listed.key, listed.agent_id, listed.row, model, active)
