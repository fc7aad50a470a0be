"""One request, as its handler sees it. Handlers reach sessions and runs only through this."""

from collections.abc import Awaitable, Callable, Sequence

from msgspec.structs import replace

from turnkeeper.access import token_policy
from turnkeeper.config.schema import AgentConfig
from turnkeeper.errors import InvalidRequestError
from turnkeeper.gateway.feeds import info_now
from turnkeeper.gateway.hub import Hub
from turnkeeper.gateway.subscriptions import Client, Hold, RunKey
from turnkeeper.protocol import frames
from turnkeeper.protocol.frames import MAX_FRAME_BYTES, Failure
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.rows import entry_of
from turnkeeper.runtime.handles.info import SessionInfo, SessionPage
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.sessions.listing import Query
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row


class Call:
    def __init__(self, hub: Hub, client: Client, request_id: str) -> None:
        self.hub, self.client, self._id = hub, client, request_id
        self.runtime, self.config = hub.runtime, hub.runtime.config
        self._held: RunKey | None = None

    def session(self, key: str, agent_id: str | None = None) -> Session:
        session = self.runtime.session(key, agent_id)
        if token := self.client.grant.token:
            token_policy.check_reach(token, session.key, self.runtime.storage)
        return session

    def route(self, inbound: Inbound) -> Session:
        return self.session(self.runtime.route(inbound).key)

    async def existing(self, key: str, agent_id: str | None = None) -> Session:
        """With no checkpoint if its row is known here, so that the request keeps its place."""
        session = self.session(key, agent_id)
        if not (self.runtime.storage.row(session.key) or await session.info()):
            raise InvalidRequestError(f"session not found: {key}")
        return session

    async def sessions(self, query: Query) -> SessionPage:
        if token := self.client.grant.token:
            query = replace(query, key_pattern=token.sessions)
        return await self.runtime.sessions(query)

    async def find_run(self, run_id: str, key: str | None = None) -> Run | None:
        if self.client.grant.token and not key:
            raise InvalidRequestError("unauthorized: this token must name the run's session")
        return await self.runtime.find_run(run_id, key and self.session(key).key)

    def agent(self, agent_id: str | None = None) -> AgentConfig:
        if agent := self.config.agents.get((agent_id or self.config.default_agent_id).lower()):
            return agent
        raise InvalidRequestError(f"unknown agent id {agent_id!r}")

    def info(self, session: Session) -> SessionInfo:
        return info_now(self.runtime, session)

    def entry(self, session: Session, row: Row) -> Json:
        return entry_of(row, self.runtime.storage.row_json(session.key))

    def store_path(self, agent_ids: Sequence[str]) -> str:
        return self.runtime.storage.location(agent_ids[0]) if len(agent_ids) == 1 else "(multiple)"

    def now_ms(self) -> int:
        return self.runtime.clock.now_ms()

    def expect_run(self, session: Session, run_id: str) -> Hold:
        """This client will get the run's events, but none before the response."""
        self.hub.audience.note_sender(self.client, session.key)
        self._held = (session.key, run_id)
        return self.client.hold(self._held)

    def start_feed(self, name: object, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` until the client goes or stops it."""
        self.hub.start_feed(self.client, name, work)

    def respond(self, payload: object) -> None:
        """What a handler returns is sent through this. Only `agent` responds twice."""
        frame = frames.response(self._id, payload)
        if len(frame) > MAX_FRAME_BYTES:
            raise InvalidRequestError(
                f"The answer has over {MAX_FRAME_BYTES:,} bytes. Ask for less."
            )
        self._send(frame)

    def refuse(self, failure: Failure, payload: object = None) -> None:
        self._send(frames.refusal(self._id, failure, payload))

    def _send(self, frame: bytes) -> None:
        self.client.tell(frame, numbered=False)
        if self._held:
            self.client.release(self._held)
            self._held = None
