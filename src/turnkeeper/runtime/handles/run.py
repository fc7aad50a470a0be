"""The public handle on one run: a message and its outcome."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, Protocol

import msgspec

from turnkeeper.errors import RunAbortedError, RunFailedError
from turnkeeper.runs.record import Outcome, Request
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.runtime.services.run_feed import RunFeed
from turnkeeper.tools.outputs import OutputType, value_of
from turnkeeper.transcript.messages import Usage
from turnkeeper.turn.progress import continuation


class Reply(msgspec.Struct, frozen=True):
    """What a run answered."""

    text: str
    """All that the model said in the run, around its tool calls too. Empty for silence."""
    silent: bool
    """Whether the model chose to say nothing, or another run's reply covers this message."""
    model: str | None
    """The `provider/model` that answered."""
    usage: Usage | None
    """Tokens and cost, summed over the run's model calls."""
    message_id: str | None
    """The transcript entry that holds the reply."""
    stop_reason: str | None = None
    """`stop` for a whole reply, and otherwise why it is not whole. `None` for a command."""
    left_out: tuple[str, ...] = ()
    """What the provider refused, so that the model answered without it."""
    output: Any = None
    """The checked value, if the message was sent with an `output`. `text` is then its JSON."""
    waits: tuple[str, ...] = ()
    """The ids of the waits that the run's tool calls opened."""


class RunControls(Protocol):
    """What a run needs of its session, which is in this process or on a gateway."""

    async def abort(self, run_id: str | None = None) -> Sequence[str]: ...

    async def retry(self, run_id: str, *, idempotency_key: str | None = None) -> "Run": ...


class Run:
    """A message that has been acknowledged. It runs whether or not anyone waits for it."""

    def __init__(self, feed: RunFeed, session: RunControls, repeated: bool) -> None:
        self._feed, self._session = feed, session
        self._output: OutputType | None = None
        """What the sender asked for. Any other handle goes by the name in the outcome."""
        self.id = feed.id
        """The idempotency key, or an id that was made up in its place."""
        self.session_key = feed.session_key
        self.repeated = repeated
        """Whether the idempotency key was known, so that this is the earlier run."""

    def __repr__(self) -> str:
        return f"<Run {self.id!r} of {self.session_key}>"

    @property
    def text(self) -> str:
        """What has been streamed of the reply so far."""
        return self._feed.text

    @property
    def request(self) -> Request | None:
        """What was sent. `None` for a run that nobody sent, and for one found after it ended."""
        return self._feed.asked

    @property
    def parked(self) -> RunParked | None:
        """Why and until when the run waits for a model that is out; `None` if it does not."""
        return self._feed.parked

    def outcome_nowait(self) -> Outcome | None:
        """Return how the run ended, or `None` if it has not."""
        return self._feed.outcome

    async def outcome(self) -> Outcome:
        """Wait for the run to end, and return how it did. The outcome is durable by then.

        Raises:
            UnavailableError: The runtime stopped first. The run resumes when it next starts.
        """
        return await self._feed.ended.wait()

    async def reply(self) -> Reply:
        """Wait for the run to end, and return its reply.

        Raises:
            RunAbortedError: The run was stopped by an abort, a reset or a delete.
            RunFailedError: The run ended with an error, whose `kind` names the cause.
            UnavailableError: The runtime stopped first.
        """
        await self.outcome()
        return self._reply()

    def _reply(self) -> Reply:
        """Of a run that has ended."""
        outcome = self._feed.ended.result()
        if outcome.status == "aborted":
            raise RunAbortedError
        if outcome.status == "error":
            raise RunFailedError(outcome.error_kind or "internal", outcome.text)
        return Reply(
            outcome.text,
            outcome.status == "silence",
            outcome.model,
            outcome.usage,
            outcome.message_id,
            outcome.stop_reason,
            outcome.left_out,
            value_of(outcome, self._output),
            outcome.waits,
        )

    def stream(self) -> AsyncIterator[str]:
        """Return the pieces of text as they come. The iterator ends or raises as `reply` does.

        The pieces add up to the reply, unless a model call is retried or the run ends in silence.
        A retry's text follows that of the failed attempt after a blank line.
        """
        return Pieces(self, self._feed)

    async def abort(self) -> bool:
        """Stop the run, with any that share its turn. Returns `False` if it had already ended."""
        return bool(await self._session.abort(self.id))

    async def retry(self, *, idempotency_key: str | None = None) -> "Run":
        """Return a new run for this failed one. It goes on from the last entry that was stored.

        No message is stored twice, and no tool runs again.

        Args:
            idempotency_key: The new run's id. Without one, asking twice gives the same run too.

        Raises:
            InvalidRequestError: The run did not fail, or a later message has come.
        """
        return await self._session.retry(self.id, idempotency_key=idempotency_key)


class Pieces(AsyncIterator[str]):
    """What `Run.stream` returns. No piece is empty."""

    def __init__(self, run: Run, feed: RunFeed) -> None:
        self._run, self.feed = run, feed
        self._told = ""

    async def __anext__(self) -> str:
        while not self.has_news():
            await self.feed.changed.park()
        if self.feed.has_ended():
            await self._run.outcome()
        if (piece := self.take()) is None:
            raise StopAsyncIteration
        return piece or await anext(self)

    def has_news(self) -> bool:
        return self.feed.has_ended() or not self._told.startswith(self.feed.text)

    def take(self) -> str | None:
        """The next piece; `""` if there is none yet, and `None` at the end. Raises as `reply`."""
        if self.feed.has_ended():
            if (text := self._run._reply().text) in ("", self._told):
                return None
        elif self._told.startswith(text := self.feed.text):
            return ""
        told, self._told = self._told, text
        return continuation(told, text)
