"""The public handle on a gateway."""

import logging
import ssl
import uuid
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import trio

from turnkeeper.client.errors import NoAnswerError
from turnkeeper.client.exchange import Told
from turnkeeper.client.following import Follower
from turnkeeper.client.line import Line
from turnkeeper.client.link import Dialling
from turnkeeper.client.payloads import Aborted, Event, Hello, History, Message, read
from turnkeeper.client.runs import RUN_EVENTS, Mirror
from turnkeeper.client.waits import RemoteWaits
from turnkeeper.config.schema import Config, SessionConfig
from turnkeeper.errors import TurnkeeperError
from turnkeeper.protocol import frames
from turnkeeper.protocol.attachments import attachment_for
from turnkeeper.runtime.handles.files import File, read_files
from turnkeeper.runtime.handles.run import Run
from turnkeeper.sessions.keys import canonical_key
from turnkeeper.tasks import Answer, open_services
from turnkeeper.tools.outputs import output_type
from turnkeeper.transcript.messages import Sender

logger = logging.getLogger(__name__)

T = TypeVar("T")


@asynccontextmanager
async def connect(
    url: str,
    *,
    token: str | None = None,
    password: str | None = None,
    scopes: Sequence[str] = (frames.READ, frames.WRITE, frames.ADMIN),
    all_events: bool = False,
    tls: ssl.SSLContext | None = None,
    timeout_seconds: float = 30,
    reconnect_seconds: float = 300,
) -> AsyncIterator["Client"]:
    """Connect to a gateway, and connect again whenever the connection is lost.

    Args:
        url: The gateway's `ws://` or `wss://` address.
        token: The gateway's token, or an end user's.
        password: The gateway's password, if it has one in place of a token.
        scopes: The rights to ask for. By default, all of them.
        all_events: Get the events of every session, and not only of those that this client has
            sent to or subscribed to.
        tls: The settings for `wss://`, if not the system's.
        timeout_seconds: The limit on each attempt to connect, and on each call.
        reconnect_seconds: After this long with no connection, all that waits raises
            `NoAnswerError`.

    Yields:
        The `Client`, which works until the block ends.

    Raises:
        RefusedError: The gateway refused the credential.
        NoAnswerError: The first attempt failed. It is the only one that is not repeated.
        ProtocolError: The server is not a gateway.
    """
    dialling = Dialling(
        url=url,
        auth={
            kind: secret for kind, secret in [("token", token), ("password", password)] if secret
        },
        scopes=scopes,
        caps=[frames.TOOL_EVENTS, *([] if all_events else [frames.SESSION_SCOPED_EVENTS])],
        tls=tls,
        timeout_seconds=timeout_seconds,
        reconnect_seconds=reconnect_seconds,
    )
    async with open_services() as nursery:
        line = Line(dialling, nursery)
        await nursery.start(line.serve)
        yield Client(line)
        await line.hang_up()


class Client:
    """A connection to a gateway. `connect` makes it, and any number of tasks may use it at once.

    Each method that asks the gateway raises `RefusedError` if it refuses for good,
    `UnavailableError` if it refuses for now, and `NoAnswerError` if no answer comes in time.
    """

    def __init__(self, line: Line) -> None:
        self._line = line
        self.waits = RemoteWaits(partial(self._ask, shape=object, repeatable=True), self._start)
        """The approvals and the deferred results that this client may settle."""
        self._subscriptions: dict[str | None, Answer[None]] = {}
        defaults = line.hello.snapshot.session_defaults
        # As much of the gateway's config as it takes to spell a key the way that it does.
        self._spelling = Config(
            state_dir=Path(),
            path=Path(),
            agents={},
            default_agent_id=defaults.default_agent_id,
            session=SessionConfig(main_key=defaults.main_key),
        )

    @property
    def hello(self) -> Hello:
        """What the gateway last said of itself: its version, its methods and its limits."""
        return self._line.hello

    async def call(self, method: str, /, **params: object) -> Any:
        """Call any method of the gateway, and return its payload.

        A call that was sent when the connection is lost raises `NoAnswerError`. It is not resent.

        Args:
            method: Its name, such as `sessions.list`.
            **params: Its parameters, spelled as on the wire, as in `sessionKey`.
        """
        return await self.request(method, params)

    async def request(
        self,
        method: str,
        params: Mapping[str, object],
        *,
        timeout_seconds: float | None = None,
        expect_final: bool = False,
    ) -> Any:
        """Do as `call` does, with options, and return the payload.

        Args:
            method: The method's name.
            params: Its parameters, spelled as on the wire.
            timeout_seconds: The limit for this call, in place of the connection's.
            expect_final: Wait past an answer whose status is `accepted`, as that of `agent` is.
        """
        return await self._ask(
            method, params, object, seconds=timeout_seconds, expect_final=expect_final
        )

    async def send(
        self,
        session_key: str,
        text: str,
        *,
        idempotency_key: str | None = None,
        files: Sequence[File] = (),
        output: Any = None,
        **params: object,
    ) -> Run:
        """Send a message, and return its run once the message is durable.

        It is sent again under the same key on each new connection, so it runs exactly once.

        Args:
            session_key: The session, by its whole key or its last part.
            text: The message, or a slash command.
            idempotency_key: The run's id. By default it is a new random one.
            files: PDFs, text files or pictures, as for `Session.send`.
            output: A type or a JSON Schema, as for `Session.send`. The gateway gets its schema.
            **params: Any other parameters of `chat.send`, spelled as on the wire.
        """
        if typed := None if output is None else output_type(output):
            params["outputSchema"] = typed.stored.schema
        if files:
            params["attachments"] = list(map(attachment_for, await read_files(files)))
        run_id = str(uuid.uuid4()) if idempotency_key is None else idempotency_key
        run = await self._submit("chat.send", session_key, run_id, {**params, "message": text})
        run._output = typed
        return run

    async def say(
        self,
        session_key: str,
        text: str,
        *,
        sender: Sender | str | None = None,
        idempotency_key: str | None = None,
    ) -> Run:
        """Send a colleague's reply, as `Session.say` does. Like `send`, it happens exactly once.

        Args:
            session_key: The session.
            text: The reply.
            sender: Who wrote it.
            idempotency_key: The run's id. By default it is a new random one.

        Returns:
            The run, once it is durable.
        """
        params: dict[str, object] = {"message": text}
        if sender is not None:
            params["sender"] = Sender(sender) if isinstance(sender, str) else sender
        run_id = str(uuid.uuid4()) if idempotency_key is None else idempotency_key
        return await self._submit("chat.say", session_key, run_id, params)

    async def edit(
        self, session_key: str, message_id: str, text: str, *, idempotency_key: str | None = None
    ) -> Run:
        """Replace a person's message, as `Session.edit` does. Like `send`, it runs exactly once.

        Args:
            session_key: The session.
            message_id: The `id` of the old message.
            text: The new text.
            idempotency_key: The new run's id. By default it is a new random one.

        Returns:
            The run, once it is durable.
        """
        params: dict[str, object] = {"messageId": message_id, "message": text}
        run_id = idempotency_key or str(uuid.uuid4())
        return await self._submit("chat.edit", session_key, run_id, params)

    async def regenerate(
        self, session_key: str, message_id: str | None = None, *, idempotency_key: str | None = None
    ) -> Run:
        """Have a message answered again, as `Session.regenerate` does. It runs exactly once.

        Args:
            session_key: The session.
            message_id: The `id` of the person's message. By default it is the last one.
            idempotency_key: The new run's id. By default it is a new random one.

        Returns:
            The run, once it is durable.
        """
        run_id = idempotency_key or str(uuid.uuid4())
        return await self._submit("chat.regenerate", session_key, run_id, {"messageId": message_id})

    async def retry(
        self, session_key: str, run_id: str, *, idempotency_key: str | None = None
    ) -> Run:
        """Give a failed run a new one, as `Session.retry` does, and return that.

        Args:
            session_key: The session.
            run_id: The run that failed.
            idempotency_key: The new run's id. Without one, asking twice gives the same run too.
        """
        new_id = idempotency_key or f"retry:{uuid.uuid5(uuid.NAMESPACE_OID, run_id)}"
        return await self._submit("chat.retry", session_key, new_id, {"runId": run_id})

    async def _submit(
        self, method: str, session_key: str, run_id: str, params: dict[str, object]
    ) -> Run:
        params = {**params, "sessionKey": self._key(session_key), "idempotencyKey": run_id}
        return await self._start(method, session_key, run_id, params)

    async def _start(
        self, method: str, session_key: str, run_id: str, params: dict[str, object]
    ) -> Run:
        await trio.lowlevel.checkpoint_if_cancelled()
        mirrors, dialling = self._line.mirrors, self._line.dialling
        run = mirrors.start(method, self._key(session_key), run_id, params)
        try:
            with trio.move_on_after(dialling.timeout_seconds + dialling.reconnect_seconds):
                ack = await run.acknowledged.wait()
                return self._handle(run, repeated=ack.status not in ("started", ""))
        finally:
            if not run.acknowledged.given:
                mirrors.forget(run)
        raise NoAnswerError(
            f"No answer came from {dialling}, which may have the message. "
            f"It is safe to send it again with the idempotency key {run_id!r}."
        )

    async def abort(self, session_key: str, run_id: str | None = None) -> Sequence[str]:
        """Stop runs for good, and return the ids of those that this ended.

        Args:
            session_key: The session.
            run_id: The run to stop. Without it, all of the session's runs are stopped.
        """
        params = {"sessionKey": session_key, **({"runId": run_id} if run_id else {})}
        # Repeating an abort of everything could end what was sent after it.
        return (await self._ask("chat.abort", params, Aborted, repeatable=bool(run_id))).run_ids

    async def history(
        self, session_key: str, limit: int = 200, offset: int | None = None
    ) -> History:
        """Return a page of the newest messages, with the oldest first.

        Args:
            session_key: The session.
            limit: The most messages on the page.
            offset: How many of the newest to pass over.
        """
        page = {"limit": limit} if offset is None else {"limit": limit, "offset": offset}
        params = {"sessionKey": session_key, **page}
        return await self._ask("chat.history", params, History, repeatable=True)

    async def active_runs(self, session_key: str) -> list[Run]:
        """Return the run in progress, then those that wait, whoever sent them.

        These runs raise `NoAnswerError` if the connection is lost before they end.

        Args:
            session_key: The session. The client stays subscribed to it.
        """
        key, mirrors = self._key(session_key), self._line.mirrors
        with self._line.feed(RUN_EVENTS) as meanwhile:
            await self.subscribe(key)
            history = await self.history(key, limit=1)
        run_ids = history.session_info.active_run_ids if history.session_info else ()
        runs = [mirrors.watch(key, run_id) for run_id in run_ids]
        for run in runs:
            if history.in_flight_run and history.in_flight_run.run_id == run.id:
                run.show(history.in_flight_run.text)
                run.hear_of_parking(history.in_flight_run.parked)
        for frame in meanwhile.take_all():
            mirrors.on_event(frame, only=runs)
        return [self._handle(run, repeated=False) for run in runs]

    async def subscribe(self, session_key: str | None = None) -> None:
        """Have the gateway send more events, on this connection and on every later one.

        Args:
            session_key: The session whose events to get. Without it, every row's changes come.
        """
        key = session_key if session_key is None else self._key(session_key)
        if key not in self._subscriptions:
            answer, exchange = Answer[None](), self._line.exchange

            def tell(told: Told) -> None:
                if not isinstance(told, TurnkeeperError):
                    answer.give(None)
                elif not answer.given:
                    exchange.withdraw(pending)
                    del self._subscriptions[key]
                    answer.fail(told)
                elif not exchange.closed:
                    logger.warning("A subscription was not renewed. %s", told)

            method = "sessions.messages.subscribe" if key else "sessions.subscribe"
            pending = exchange.post(method, {"key": key} if key else {}, tell, repeatable=True)
            self._subscriptions[key] = answer
        with self._deadline("the subscription"):
            await self._subscriptions[key].wait()

    @contextmanager
    def events(self, *names: str) -> Iterator[AsyncIterator[Event]]:
        """Yield an iterator of the events that come while a `with` block lasts.

        Those sent between two connections are missed, whereas `follow` and runs miss nothing. The
        iterator raises `FellBehindError` if too many events go unread.

        Args:
            *names: Only the events with these names. By default, all.
        """
        with self._line.feed(names) as feed:
            yield feed

    @asynccontextmanager
    async def follow(
        self, session_key: str, after: str | None = None
    ) -> AsyncIterator[AsyncIterator[Message]]:
        """Yield an iterator of a session's stored messages, with no gap or repeat at a reconnect.

        Args:
            session_key: The session.
            after: The `id` of the last message seen, `""` for all, or `None` for those from now on.
        """
        if after is None:
            end = await self.history(session_key, 1)
            after = end.messages[-1].id if end.messages else end.session_id
        follower = Follower(self._line.dialling, session_key, after)
        async with open_services() as nursery:
            nursery.start_soon(follower.serve)
            yield follower

    async def _ask(
        self,
        method: str,
        params: Mapping[str, object],
        shape: type[T],
        *,
        seconds: float | None = None,
        repeatable: bool = False,
        expect_final: bool = False,
    ) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        answer = Answer[frames.ResponseFrame]()

        def tell(told: Told) -> None:
            if isinstance(told, TurnkeeperError):
                answer.fail(told)
            elif not (expect_final and _is_interim(read(told.payload, object))):
                answer.give(told)

        pending = self._line.exchange.post(method, dict(params), tell, repeatable=repeatable)
        try:
            with self._deadline(method, seconds):
                response = await answer.wait()
        finally:
            self._line.exchange.withdraw(pending)
        return read(response.payload, shape)

    @contextmanager
    def _deadline(self, what: str, seconds: float | None = None) -> Iterator[None]:
        dialling = self._line.dialling
        seconds = dialling.timeout_seconds if seconds is None else seconds
        with trio.move_on_after(seconds) as scope:
            yield
        if scope.cancelled_caught:
            raise NoAnswerError(f"No answer to {what} came from {dialling} in {seconds:g} s.")

    def _key(self, session_key: str) -> str:
        return canonical_key(session_key, self._spelling)

    def _handle(self, run: Mirror, *, repeated: bool) -> Run:
        return Run(run, _RemoteSession(self, run.session_key), repeated)


class _RemoteSession:
    """See `RunControls`."""

    def __init__(self, client: Client, key: str) -> None:
        self._client, self._key = client, key

    async def abort(self, run_id: str | None = None) -> Sequence[str]:
        return await self._client.abort(self._key, run_id)

    async def retry(self, run_id: str, *, idempotency_key: str | None = None) -> Run:
        return await self._client.retry(self._key, run_id, idempotency_key=idempotency_key)


def _is_interim(payload: object) -> bool:
    return isinstance(payload, dict) and payload.get("status") == "accepted"
