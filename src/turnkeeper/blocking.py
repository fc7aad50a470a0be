"""The types of what a plain `with` gives, for annotations. No method here needs `await`.

Each member takes its parameters from the async one of the same name, which does the work.
"""

from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from turnkeeper.client import client, payloads
from turnkeeper.client import waits as remote_waits
from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.runs.waits import Wait
from turnkeeper.runtime import runtime
from turnkeeper.runtime.background import heartbeat
from turnkeeper.runtime.background.cron import service
from turnkeeper.runtime.background.maintenance import service as maintenance
from turnkeeper.runtime.handles import customers, run, session
from turnkeeper.runtime.handles import deliveries as delivery_handles
from turnkeeper.runtime.handles import waits as wait_handles
from turnkeeper.runtime.handles.files import File
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.server import server
from turnkeeper.sessions.patch import Changes
from turnkeeper.sessions.routing import Inbound
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.files import writer
from turnkeeper.storage.sql.deliveries import Delivery

__all__ = [
    "Client",
    "Cron",
    "Deliveries",
    "Gateway",
    "Run",
    "Runtime",
    "Session",
    "TranscriptWriter",
    "Waits",
]

P = ParamSpec("P")
T = TypeVar("T")


def _same(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    return method


def _waits(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    return method  # type: ignore[return-value]


class _Gives(Generic[T]):
    """For a method whose result has a blocking type of its own."""

    @staticmethod
    def of(method: Callable[Concatenate[Any, P], object]) -> Callable[Concatenate[Any, P], T]:
        return method  # type: ignore[return-value]


class Run:
    id: str
    session_key: str
    repeated: bool
    text: str
    parked: RunParked | None
    outcome_nowait = _same(run.Run.outcome_nowait)
    outcome = _waits(run.Run.outcome)
    reply = _waits(run.Run.reply)
    stream = _Gives[Iterator[str]].of(run.Run.stream)
    abort = _waits(run.Run.abort)
    retry = _Gives["Run"].of(run.Run.retry)


class Session:
    key: str
    agent_id: str
    route: Inbound | None
    send = _Gives[Run].of(session.Session.send)
    say = _Gives[Run].of(session.Session.say)
    retry = _Gives[Run].of(session.Session.retry)
    edit = _Gives[Run].of(session.Session.edit)
    regenerate = _Gives[Run].of(session.Session.regenerate)
    resubmit = _Gives[Run].of(session.Session.resubmit)
    find_message = _waits(session.Session.find_message)
    submit = _Gives[Run].of(session.Session.submit)
    abort = _waits(session.Session.abort)
    patch = _waits(session.Session.patch)
    reset = _waits(session.Session.reset)
    compact = _waits(session.Session.compact)
    delete = _waits(session.Session.delete)
    erase = _waits(session.Session.erase)
    restore = _waits(session.Session.restore)
    pasts = _waits(session.Session.pasts)
    restore_past = _waits(session.Session.restore_past)
    locate = _waits(session.Session.locate)
    branch = _Gives["Session"].of(session.Session.branch)
    trim = _waits(session.Session.trim)
    navigate = _waits(session.Session.navigate)
    inject = _waits(session.Session.inject)
    add_state = _waits(session.Session.add_state)
    add_context = _waits(session.Session.add_context)
    entry = _waits(session.Session.entry)
    info = _waits(session.Session.info)
    history = _waits(session.Session.history)
    entries_after = _waits(session.Session.entries_after)
    search = _waits(session.Session.search)
    pending = _waits(session.Session.pending)
    next_request = _waits(session.Session.next_request)
    token_history = _waits(session.Session.token_history)
    context = _waits(session.Session.context)
    active_runs = _Gives[list[Run]].of(session.Session.active_runs)

    @abstractmethod
    def create(
        self, *, parent: Self | None = None, fork: bool = False, **changes: Unpack[Changes]
    ) -> Row:
        """Spelled out, because its `parent` is one of these."""


class Deliveries(Iterator[Delivery]):
    confirm = _waits(delivery_handles.Deliveries.confirm)


class Waits:
    list = _waits(wait_handles.Waits.list)
    get = _waits(wait_handles.Waits.get)
    approve = _Gives[Run].of(wait_handles.Waits.approve)
    deny = _Gives[Run].of(wait_handles.Waits.deny)
    resolve = _Gives[Run].of(wait_handles.Waits.resolve)
    notices = _Gives[Iterator[Wait]].of(wait_handles.Waits.notices)
    confirm = _waits(wait_handles.Waits.confirm)


class Cron:
    add = _waits(service.Cron.add)
    update = _waits(service.Cron.update)
    remove = _waits(service.Cron.remove)
    get = _waits(service.Cron.get)
    list = _waits(service.Cron.list)
    run = _waits(service.Cron.run)
    runs = _waits(service.Cron.runs)
    status = _waits(service.Cron.status)
    listen = _same(service.Cron.listen)


class Runtime:
    config: Config
    clock: Clock
    started_at: int
    cron: Cron
    waits: Waits
    session = _Gives[Session].of(runtime.Runtime.session)
    route = _Gives[Session].of(runtime.Runtime.route)
    sessions = _waits(runtime.Runtime.sessions)
    search = _waits(runtime.Runtime.search)
    find_run = _Gives[Run | None].of(runtime.Runtime.find_run)
    usage = _waits(runtime.Runtime.usage)
    deliveries = _Gives[Deliveries].of(runtime.Runtime.deliveries)
    delete_agent = _waits(runtime.Runtime.delete_agent)
    activity = _same(runtime.Runtime.activity)
    listen = _same(runtime.Runtime.listen)
    drain = _waits(runtime.Runtime.drain)
    wake = _waits(heartbeat.Heartbeats.wake)
    cleanup = _waits(maintenance.Maintenance.cleanup)
    link = _waits(customers.Customers.link)
    unlink = _waits(customers.Customers.unlink)
    holdings = _waits(customers.Customers.holdings)
    export = _waits(customers.Customers.export)
    erase = _waits(customers.Customers.erase)


class Gateway:
    port: int
    url: str
    drain = _waits(server.Gateway.drain)


class RemoteWaits:
    list = _waits(remote_waits.RemoteWaits.list)
    get = _waits(remote_waits.RemoteWaits.get)
    approve = _Gives[Run].of(remote_waits.RemoteWaits.approve)
    deny = _Gives[Run].of(remote_waits.RemoteWaits.deny)
    resolve = _Gives[Run].of(remote_waits.RemoteWaits.resolve)


class Client:
    hello: payloads.Hello
    waits: RemoteWaits
    call = _waits(client.Client.call)
    request = _waits(client.Client.request)
    abort = _waits(client.Client.abort)
    say = _Gives[Run].of(client.Client.say)
    retry = _Gives[Run].of(client.Client.retry)
    edit = _Gives[Run].of(client.Client.edit)
    regenerate = _Gives[Run].of(client.Client.regenerate)
    history = _waits(client.Client.history)
    active_runs = _Gives[list[Run]].of(client.Client.active_runs)
    subscribe = _waits(client.Client.subscribe)
    events = _Gives[AbstractContextManager[Iterator[payloads.Event]]].of(client.Client.events)
    follow = _Gives[AbstractContextManager[Iterator[payloads.Message]]].of(client.Client.follow)

    @abstractmethod
    def send(
        self,
        session_key: str,
        text: str,
        *,
        idempotency_key: str | None = None,
        files: Sequence[File] = (),
        output: Any = None,
        **params: object,
    ) -> Run:
        """Spelled out, because type checkers cannot carry its `params` over."""


class TranscriptWriter:
    append = _waits(writer.TranscriptWriter.append)
