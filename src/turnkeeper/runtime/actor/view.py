"""What any task may read of one session."""

from turnkeeper.config.schema import AgentConfig, QueueConfig
from turnkeeper.errors import InvalidRequestError
from turnkeeper.runs.queue_policy import queue_settings
from turnkeeper.runs.record import Request, RunRecord, new_record
from turnkeeper.runs.work import Work
from turnkeeper.runtime.services.shared import Services
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row, new_row


class SessionView:
    """A session's key, settings and row, with the runtime's services. It needs no actor."""

    def __init__(self, key: str, services: Services, *, is_stored: bool = True) -> None:
        self.key, self.services = key, services
        self.is_stored = is_stored
        """False for a turn that belongs to no session, whose key is only a label."""
        self.storage, self.clock = services.storage, services.clock
        self.agent_id = keys.agent_of(key)
        self.ownership = services.storage.ownership
        self.publish = services.events.publish
        self.notes_found: tuple[str, bool] | None = None
        """A cache: the session id at the last look for private notes, and whether any exist."""

    @property
    def agent(self) -> AgentConfig:
        if agent := self.services.config.agents.get(self.agent_id):
            return agent
        raise InvalidRequestError(f"There is no agent {self.agent_id!r} in the config.")

    @property
    def is_owner(self) -> bool:
        """Whether this runtime does the session's work. On files it always does."""
        return self.ownership.owns(self.key)

    @property
    def row(self) -> Row | None:
        return self.storage.own_row(self.key)

    def row_or_new(self) -> Row:
        return self.row or new_row(self.clock.new_id(), self.clock.now_ms())

    def new_record(
        self, work: Work, request: Request | None = None, run_id: str | None = None
    ) -> RunRecord:
        """The record of a run that arrives now."""
        run_id, entry_id = run_id or self.clock.new_id(), self.clock.new_id()
        now_ms = self.clock.now_ms()
        return new_record(
            self.key,
            work,
            request,
            run_id=run_id,
            entry_id=entry_id,
            now_ms=now_ms,
            needs_code=self.services.has_code,
        )

    def queue_settings(self, request: Request | None) -> QueueConfig:
        channel = request.route.channel if request and request.route else keys.channel_of(self.key)
        return queue_settings(self.services.config.messages.queue, self.row, channel)
