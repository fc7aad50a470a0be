"""The public handle on a running state directory."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar, Unpack, cast

import trio

from turnkeeper import tracing
from turnkeeper.errors import UnavailableError
from turnkeeper.models.catalog import Catalog
from turnkeeper.runs.usage import Grouping, UsageFilters, UsageReport, query_of
from turnkeeper.runtime.actor.live_run import LiveRun
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.actor.view import SessionView
from turnkeeper.runtime.agents import AgentDeleted, delete_agent
from turnkeeper.runtime.background.announcements import store_in_chat
from turnkeeper.runtime.background.cron.service import Cron
from turnkeeper.runtime.background.expiry import Expiry
from turnkeeper.runtime.background.heartbeat import Heartbeats
from turnkeeper.runtime.background.maintenance.service import Maintenance
from turnkeeper.runtime.handles.customers import Customers
from turnkeeper.runtime.handles.deliveries import Deliveries
from turnkeeper.runtime.handles.info import SearchResults, SessionPage, describe
from turnkeeper.runtime.handles.inspection import Activity, activity
from turnkeeper.runtime.handles.one_off import OneOff
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.handles.waits import Waits
from turnkeeper.runtime.services.events import Event, Listener
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.keys import canonical_key
from turnkeeper.sessions.listing import Query
from turnkeeper.sessions.routing import Inbound, route_key

if TYPE_CHECKING:
    from turnkeeper.runtime.background.search import Searcher

T = TypeVar("T")


class Runtime:
    """The sessions of one state directory or database, while they run. `open_runtime` makes it.

    Any number of tasks may use it at once.

    Attributes:
        config: The settings in force.
        cron: The scheduled jobs.
        waits: The tool calls that await an approval or a result.
        clock: The source of wall time.
        started_at: When it was opened, in milliseconds since the epoch.
    """

    def __init__(self, supervisor: Supervisor, background: trio.Nursery) -> None:
        self._supervisor, self._background = supervisor, background
        services = supervisor.services
        self.config, self.clock, self.storage = services.config, services.clock, services.storage
        self.models: Catalog = services.catalog
        self.started_at = services.started_at
        self.statistics, self.outages = services.statistics, services.outages
        self._events = services.events
        self.waits = Waits(supervisor)
        """The tool calls that await an approval or a result."""
        self.cron = Cron(supervisor)
        self._heartbeats, self._maintenance = Heartbeats(supervisor), Maintenance(supervisor)
        self.wake = self._heartbeats.wake
        self.cleanup = self._maintenance.cleanup
        self._customers = customers = Customers(supervisor)
        self.link, self.unlink, self.holdings = customers.link, customers.unlink, customers.holdings
        self.export, self.erase = customers.export, customers.erase

    def session(self, key: str = "main", agent_id: str | None = None) -> Session:
        """Return the handle on a session. The session itself is made by its first message.

        Args:
            key: A whole key, such as `agent:main:support`, or its last part, such as `support`.
            agent_id: Whose session a short key means. By default it is the default agent's.

        Raises:
            InvalidRequestError: The key is not valid.
        """
        return Session(self._supervisor, canonical_key(key, self.config, agent_id))

    def route(self, inbound: Inbound) -> Session:
        """Return the handle on a chat's session. The replies to what it sends become deliveries.

        Args:
            inbound: The channel and the chat. The config's bindings and scopes choose the session.

        Raises:
            InvalidRequestError: No valid key can be made from `inbound`.
        """
        key = route_key(inbound, self.config, self.storage.links.people)
        return Session(self._supervisor, key, inbound)

    async def sessions(self, query: Query | None = None) -> SessionPage:
        """List sessions: the pinned ones first, and then the most recently updated.

        Args:
            query: Which sessions, and which page. By default the first 100 that are not archived.

        Returns:
            The page's `sessions`, each a `SessionInfo`, and the `total` on all pages.
        """
        await self.storage.refresh()
        listing = await self.storage.select(query or Query())
        await self._supervisor.watch([listed.key for listed in listing.sessions])
        infos = [describe(self._supervisor, listed) for listed in listing.sessions]
        return SessionPage(infos, listing.total)

    async def search(
        self,
        query: str,
        *,
        limit: int = 20,
        agent_id: str | None = None,
        sessions: str | None = None,
        notes: bool = True,
        wait: bool = True,
    ) -> SearchResults:
        """Find the sessions in which all of some words were said, in any order.

        It covers messages, replies and staff notes, in archived sessions and before resets too.
        The first search starts to build the index, which is then kept.

        Args:
            query: The words. Case, accents and English endings do not count, and nothing is syntax.
            limit: The most hits, from 1 to 100.
            agent_id: Search only this agent's sessions.
            sessions: Search only the keys that match this pattern, in which `*` is any text. It is
                meant for one user's sessions: only they are read, and the search always waits.
            notes: With `False`, staff notes are not searched.
            wait: With `False`, do not wait for the index. The result's `indexing` then says how far
                it has come, and the hits are those of the sessions that it has read.

        Returns:
            One hit for each session, best first. `Session.locate` says where its message is.

        Raises:
            InvalidRequestError: The query is not text, or the limit is out of range.
        """
        if sessions and not sessions.startswith("agent:"):
            sessions = canonical_key(sessions, self.config, agent_id)
        return await self._searcher.search(query, limit, agent_id, sessions, notes, wait)

    async def find_run(self, run_id: str, key: str | None = None) -> Run | None:
        """Return a run that has not ended, or did so in the last 24 hours; or else `None`.

        Args:
            run_id: The run's id, which is its message's idempotency key.
            key: Its session. Without one, this finds the latest run of that id in any session.
        """
        record = await self.storage.find_run(key and canonical_key(key, self.config), run_id)
        if record is None:
            return None
        session = Session(self._supervisor, record.session_key)
        if record.outcome:
            return Run(LiveRun(record), session, repeated=False)

        async def look(state: SessionState) -> LiveRun | None:
            return state.queue.find(run_id)

        if live := await self._supervisor.ask(record.session_key, look, urgent=True):
            return Run(live, session, repeated=False)
        return await self.find_run(run_id, key)  # It has ended since it was read.

    async def usage(
        self, by: Grouping | None = None, **filters: Unpack[UsageFilters]
    ) -> UsageReport:
        """Sum the tokens and the cost of model calls, from the usage ledger.

        Args:
            by: Also give a sum for each `session`, `sender`, `agent`, `model`, `day` or `purpose`.
            **filters: `session` (a key), `sender` (an id, or `channel:id`), `agent` and `model`
                (`provider/model`) each keep one name's calls. `since` and `until` are the first
                and the last day, in UTC. `days=1` is today, and `days=7` the last week. `limit`
                caps the number of groups.

        Returns:
            The `total`, and the `groups` with the dearest first, or for days the newest.

        Raises:
            InvalidRequestError: An argument is unknown, or not valid.
        """
        return await self.storage.usage.report(query_of(self.config, by, filters))

    def deliveries(self, channel: str | None = None, account: str | None = None) -> Deliveries:
        """Return the replies of routed runs, for a channel adapter to pass on and then confirm.

        Args:
            channel: Only this channel's, such as `slack`.
            account: Only this account's.
        """
        store = partial(store_in_chat, self._supervisor)
        return Deliveries(self._supervisor.services, channel, account, store)

    async def delete_agent(self, agent_id: str, *, delete_files: bool = False) -> AgentDeleted:
        """Take an agent and its bindings out of the config file, and delete its sessions.

        Args:
            agent_id: Any agent but `main` and the default one.
            delete_files: Also move its folder to the trash, with a workspace that is in the state
                directory and is its alone.

        Returns:
            What was removed.

        Raises:
            InvalidRequestError: There is no such agent, or it may not be deleted.
        """
        return await delete_agent(self._supervisor, agent_id, delete_files=delete_files)

    def activity(self, limit: int = 50) -> Activity:
        """Return what is running and waiting in this runtime now, and which models are out.

        Args:
            limit: How many of the busiest sessions to describe.
        """
        return activity(self._supervisor, limit)

    def listen(self, listener: Listener, *kinds: type[Event]) -> AbstractContextManager[None]:
        """Pass on the events of every session, for as long as a `with` block lasts.

        In a cluster, every other node then sends this one its events of these kinds.

        Args:
            listener: A plain function of one event. It must not block. Its exceptions are logged.
            kinds: The classes of the events to pass on. The default is all of them.
        """
        return self._events.listen(listener, *kinds)

    async def drain(self, seconds: float) -> None:
        """Refuse new messages from now on, and wait for the accepted ones to end.

        Parked runs are not waited for. What is unfinished resumes at the next start.

        Args:
            seconds: The longest to wait.
        """
        await self._supervisor.drain(seconds)

    @cached_property
    def _searcher(self) -> "Searcher":
        from turnkeeper.runtime.background.search import Searcher

        return Searcher(self.storage, self._background)

    def _one_off(self, key: str, run_id: str, *, with_tools: bool) -> OneOff:
        """A turn that stores nothing. Its tools and hooks are told `key` as its session's."""
        session = SessionView(key, self._supervisor.services, is_stored=False)
        return OneOff(session, run_id, with_tools=with_tools)

    async def _keep_open(self, block: AbstractAsyncContextManager[T]) -> T:
        """Enter `block`, and leave it when the runtime stops."""

        async def hold(task_status: trio.TaskStatus[T]) -> None:
            async with block as value:
                task_status.started(value)
                await trio.sleep_forever()

        if self._background.cancel_scope.cancel_called:
            raise UnavailableError("The runtime has stopped.")
        return cast(T, await self._background.start(hold))

    def _start_timers(self, nursery: trio.Nursery) -> None:
        with tracing.called_from(None):  # A job is no part of the span that opened the runtime.
            for timer in (self.cron, self._heartbeats, self._maintenance, Expiry(self._supervisor)):
                nursery.start_soon(timer.serve)
