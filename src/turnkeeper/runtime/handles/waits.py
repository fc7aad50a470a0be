"""The public handle on a runtime's waits."""

import builtins
from collections.abc import AsyncIterator

from turnkeeper.errors import InvalidRequestError
from turnkeeper.runs.waits import Wait
from turnkeeper.runs.work import Decision, Verdict
from turnkeeper.runtime.actor.decisions import settle
from turnkeeper.runtime.actor.waits import no_such_wait
from turnkeeper.runtime.handles.backlogs import next_item
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.handles.validate import as_text
from turnkeeper.runtime.services.events import WaitChanged
from turnkeeper.runtime.services.shared import Services
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions.keys import canonical_key
from turnkeeper.tools.results import Part, UnsendableError, as_result

MAX_NAME_CHARS = 512
MAX_REASON_CHARS = 10_000


class Waits:
    """The calls that await an approval or a result. This is `runtime.waits`.

    `approve`, `deny` and `resolve` each commit the decision together with a follow-up run, which
    tells the model, and return that run. The same decision again returns the same run. They take a
    wait or its id, and raise `InvalidRequestError` if there is no such wait, if it is of the other
    kind, or if it was cancelled, has expired or was settled otherwise.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._services = supervisor, supervisor.services
        self._table = supervisor.services.storage.waits

    async def list(
        self,
        session_key: str | None = None,
        *,
        user: str | None = None,
        unconfirmed: bool = False,
        after: str | None = None,
        limit: int | None = None,
    ) -> builtins.list[Wait]:
        """Return the open waits, oldest first.

        Args:
            session_key: Only this session's.
            user: Only the `"user"` approvals that the sender with this id must settle.
            unconfirmed: Only those that `confirm` has not been called for.
            after: The id of the last wait of the page before.
            limit: The most to return.

        Raises:
            InvalidRequestError: The key or the limit is not valid.
        """
        if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**31):
            raise InvalidRequestError("A page's limit is a whole number, at least 1.")
        key = None if session_key is None else canonical_key(session_key, self._services.config)
        return await self._table.open(
            key, user=user, unconfirmed=unconfirmed, after=after, limit=limit
        )

    async def get(self, wait_id: str) -> Wait | None:
        """Return the wait `wait_id` as it is now, or `None`. A closed one is kept for 30 days."""
        stored = await self._table.find(_id_of(wait_id))
        return stored.wait if stored else None

    async def approve(self, wait: Wait | str, by: str | None = None) -> Run:
        """Let the call run, with the arguments that the wait shows, and return the follow-up run.

        Args:
            wait: An approval, or its id.
            by: Who decided. For a `"user"` approval it must be the id of the wait's sender.
        """
        return await self._settle(wait, "approved", by=by)

    async def deny(self, wait: Wait | str, reason: str | None = None, by: str | None = None) -> Run:
        """Refuse the call, or report that its job has failed, and return the follow-up run.

        Args:
            wait: A wait of either kind, or its id.
            reason: The model is told it, and may repeat it to the person.
            by: Who decided, as for `approve`.
        """
        return await self._settle(wait, "denied", by=by, reason=reason)

    async def resolve(self, wait: Wait | str, result: object, by: str | None = None) -> Run:
        """Give a deferred call its result, and return the follow-up run.

        Args:
            wait: A deferred call's wait, or its id.
            result: Anything that a tool could return.
            by: Who gives it, for the record.

        Raises:
            InvalidRequestError: The result has no form that a model could be sent.
        """
        try:
            content = as_result(result).content
        except UnsendableError as error:
            raise InvalidRequestError(f"The result cannot be sent to a model: {error}.") from None
        return await self._settle(wait, "resolved", by=by, result=content)

    def notices(self) -> "Notices":
        """Return an endless iterator of the open waits that no adapter has confirmed yet.

        Where several nodes have a reader, each wait goes to one of them, as a delivery does.
        """
        return Notices(self._services)

    async def confirm(self, wait: Wait | str) -> bool:
        """Record that staff have been told of `wait`. Returns `False` if that was known.

        This settles nothing. It only keeps the wait from coming again in `notices`.
        """
        return await self._table.confirm(_id_of(wait))

    async def _settle(
        self,
        wait: Wait | str,
        verdict: Verdict,
        *,
        by: str | None = None,
        reason: str | None = None,
        result: tuple[Part, ...] = (),
    ) -> Run:
        wait_id = _id_of(wait)
        by = _bounded(by, "The name of who decides", MAX_NAME_CHARS)
        reason = _bounded(reason, "A reason", MAX_REASON_CHARS)
        if not (stored := await self._table.find(wait_id)):
            raise no_such_wait(wait_id)
        decision = Decision(verdict, self._services.clock.now_ms(), by, reason, result)
        key = stored.wait.session_key
        run, repeated = await self._supervisor.ask(key, lambda s: settle(s, wait_id, decision))
        return Run(run, Session(self._supervisor, key), repeated)


class Notices(AsyncIterator[Wait]):
    """Each open wait that is not confirmed, oldest first, and then new ones as they open.

    A wait comes again to later readers until `Waits.confirm` is called.
    """

    def __init__(self, services: Services) -> None:
        self._services = services
        self._reader = services.storage.reader_of(services.storage.waits.unconfirmed())

    async def __anext__(self) -> Wait:
        reader = self._reader
        return await next_item(self._services, reader, WaitChanged, polls=reader.is_shared)


def _id_of(wait: Wait | str) -> str:
    return wait.id if isinstance(wait, Wait) else as_text(wait, "A wait's id")


def _bounded(text: str | None, what: str, max_chars: int) -> str | None:
    if text is not None and len(text := as_text(text, what)) > max_chars:
        raise InvalidRequestError(f"{what} has at most {max_chars:,} characters.")
    return text
