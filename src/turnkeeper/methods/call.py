"""One request, as its handler sees it.

Handlers reach sessions, runs and history only through `Call`, which applies the caller's grant.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

from turnkeeper.access.waits import reaches_wait
from turnkeeper.config.schema import AgentConfig
from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.caller import Caller, Hold, Place, RunKey
from turnkeeper.methods.events.rows import current_info
from turnkeeper.methods.history import visible_page
from turnkeeper.methods.hub import Hub
from turnkeeper.protocol.frames import ADMIN
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Target
from turnkeeper.protocol.rows import entry_of
from turnkeeper.runs.quota import check_size
from turnkeeper.runs.record import Request
from turnkeeper.runs.waits import Wait
from turnkeeper.runtime.handles.info import SearchResults, SessionInfo, SessionPage
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.sessions.listing import Query
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import History, is_shown
from turnkeeper.transcript.recall import Hit


class Call:
    """`on_interim` sends a response that is not the last. Without it, those are dropped."""

    def __init__(
        self, hub: Hub, caller: Caller, on_interim: Callable[[object], None] | None = None
    ) -> None:
        self.hub, self.caller, self._on_interim = hub, caller, on_interim
        self.runtime, self.config = hub.runtime, hub.runtime.config
        self.place: Place | None = None
        self.only_reads = False
        """Whether the method that was admitted last changes nothing."""
        self._held: RunKey | None = None

    # Sessions and runs

    def session(self, key: str | Inbound, agent_id: str | None = None) -> Session:
        """The session of a key or a route. Raises `ForbiddenError` if it is out of reach."""
        if isinstance(key, Inbound):
            key, agent_id = self.runtime.route(key).key, None
        session = self.runtime.session(key, agent_id)
        self.hub.gate.check_reach(self.caller.grant, session.key)
        session._refusal_if_new = self.hub.gate.refusal_to_start(self.caller.grant, session.key)
        session._end_user = self.hub.gate.customer(self.caller.grant)
        return session

    async def existing(self, target: Target) -> Session:
        """As `session`, and raises `InvalidRequestError` if the session has no row."""
        session = self.session(*target)
        if not await self.runtime.storage.read_row(session.key):
            raise InvalidRequestError(f"session not found: {target.name}")
        return session

    async def sessions(self, query: Query) -> SessionPage:
        return await self.runtime.sessions(self.hub.gate.narrowed(self.caller.grant, query))

    async def find_run(self, run_id: str, key: str | None = None) -> Run | None:
        if not key:
            self.hub.gate.check_reach(self.caller.grant, None)
        return await self.runtime.find_run(run_id, key and self.session(key).key)

    def reaches(self, wait: Wait) -> bool:
        return reaches_wait(self.caller.grant, wait)

    async def wait(self, wait_id: str) -> Wait:
        """Raises `InvalidRequestError` if there is none, and also if it is out of reach."""
        wait = await self.runtime.waits.get(wait_id)
        if wait and self.reaches(wait):
            return wait
        if wait and not self.caller.grant.token:  # An end user is not told that it exists.
            self.caller.grant.require(ADMIN)
        raise InvalidRequestError(f"There is no wait {wait_id!r}.")

    @asynccontextmanager
    async def turn_without_a_session(self, key: str, request: Request) -> AsyncIterator[None]:
        """Count the block against the caller's quotas, as a turn that answers `request`."""
        if (customer := self.hub.gate.customer(self.caller.grant)) is None:
            yield
            return
        check_size(request, customer.quota)
        with self.hub.gate.quotas.admitting(customer, key):
            await self.hub.gate.quotas.check_spending(customer)
            yield

    def agent(self, agent_id: str | None = None) -> AgentConfig:
        """The default agent unless one is named. Raises `InvalidRequestError` if it is unknown."""
        if agent := self.config.agents.get((agent_id or self.config.default_agent_id).lower()):
            return agent
        raise InvalidRequestError(f"unknown agent id {agent_id!r}")

    def info(self, session: Session) -> SessionInfo:
        return current_info(self.runtime, session)

    def stored_row(self, session: Session, row: Row) -> Json:
        """The `entry` of an answer: the row with the fields that Turnkeeper does not know."""
        return entry_of(row, self.runtime.storage.row_json(session.key))

    def store_path(self, agent_ids: Sequence[str]) -> str:
        return self.runtime.storage.location(agent_ids[0]) if len(agent_ids) == 1 else "(multiple)"

    def now_ms(self) -> int:
        return self.runtime.clock.now_ms()

    # What the caller may read of a conversation

    def shows(self, entry: Entry) -> bool:
        return is_shown(entry) and self.caller.grant.view.shows(entry)

    async def history(
        self, session: Session, limit: int, offset: int | None = None, past_id: str | None = None
    ) -> History:
        """As `Session.history` without attachments. It counts only what the caller may see.

        An end user may not set `past_id`.
        """
        view = self.caller.grant.view
        if view.hides_entries:
            return await visible_page(session, view, limit, offset or 0)
        return await session.history(limit, offset, attachments=False, past_id=past_id)

    async def search(self, session: Session, query: str, around: str | None) -> list[Hit]:
        hits = await session.search(query, around=around)
        return list(filter(self.caller.grant.view.shows_hit, hits))

    async def search_all(self, query: str, agent_id: str | None, limit: int) -> SearchResults:
        """Search the sessions that the caller may list, without waiting for the index."""
        grant = self.caller.grant
        pattern = self.hub.gate.narrowed(grant, Query()).key_pattern
        notes = not grant.view.hides_entries
        return await self.runtime.search(
            query, limit=limit, agent_id=agent_id, sessions=pattern, notes=notes, wait=False
        )

    # Responses and events

    def expect_run(self, session: Session, run_id: str) -> Hold:
        """Have the caller get the run's events, but none before the response."""
        self.hub.audience.note_sender(self.caller, session.key)
        self._held = (session.key, run_id)
        return self.caller.hold(self._held)

    def start_feed(self, name: object, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` until the caller leaves, or stops the feed called `name`."""
        self.hub.start_feed(self.caller, name, work)

    def respond_early(self, payload: object) -> None:
        """Send a first response before a long wait, and let the caller's next request start."""
        if self._on_interim:
            self._on_interim(self.caller.grant.view.payload(payload))
        self.responded()
        self.leave_place()

    def responded(self) -> None:
        """The transport calls this once it has queued a response. Held events then follow."""
        if self._held:
            self.caller.release(self._held)
            self._held = None

    def leave_place(self) -> None:
        """Let the caller's next ordered request for this session start."""
        if self.place:
            self.place.leave()
            self.place = None
