"""A run: one message and its outcome."""

import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

import msgspec
import trio

from turnkeeper import jsontext
from turnkeeper.clock import Clock
from turnkeeper.errors import RunAbortedError, RunFailedError
from turnkeeper.runs.queue_policy import Waiting
from turnkeeper.runs.record import Outcome, ReplyTo, Request, RunRecord
from turnkeeper.tasks import Answer
from turnkeeper.transcript.messages import Usage
from turnkeeper.turn.progress import continuation


def new_record(key: str, request: Request, run_id: str | None, clock: Clock) -> RunRecord:
    content = jsontext.encode((request.text, request.images, request.sender and request.sender.id))
    route = request.route if request.respond else None
    return RunRecord(
        session_key=key,
        run_id=run_id or clock.new_id(),
        fingerprint=hashlib.blake2b(content, digest_size=12).hexdigest(),
        entry_id=clock.new_id(),
        accepted_at=clock.now_ms(),
        request=request,
        reply_to=ReplyTo(route, request.origin, request.metadata) if route else None,
    )


class LiveRun:
    """A run as its session's actor holds it."""

    def __init__(self, record: RunRecord, *, in_doubt: bool = False) -> None:
        self.record = record
        self.id = record.run_id
        self.request = record.request or Request(text="")
        self.in_doubt = in_doubt
        """Only the transcript knows how far it got, as after a crash."""
        self.stored = False
        """Its message is in the transcript."""
        self.text = ""
        self.ended: Answer[Outcome] = Answer()
        self.changed = trio.lowlevel.ParkingLot()
        if record.outcome:
            self.ended.give(record.outcome)

    @property
    def is_chat(self) -> bool:
        """`Session.compact` and `Session.abort` queue like messages, but nobody wrote them."""
        return self.record.kind not in ("compact", "abort") or bool(self.request.text)

    @property
    def waiting(self) -> Waiting:
        request = self.request
        is_asking = self.record.kind == "message" and request.origin == "person" and request.respond
        if not is_asking or self.record.given_up:
            return Waiting(self.record.accepted_at, None)
        options = (request.model, request.thinking_level, request.extra_instructions)
        kin = jsontext.encode((request.sender, request.route, options))
        return Waiting(self.record.accepted_at, kin)

    def show(self, text: str) -> None:
        self.text = text
        self.changed.unpark_all()

    def end(self, outcome: Outcome | Exception) -> None:
        if isinstance(outcome, Outcome):
            self.ended.give(outcome)
        else:
            self.ended.fail(outcome)
        self.changed.unpark_all()


class Reply(msgspec.Struct, frozen=True):
    """What a run answered."""

    text: str
    """All that the model said in the run, around its tool calls too. Empty for silence."""
    silent: bool
    model: str | None
    """The `provider/model` that answered."""
    usage: Usage | None
    message_id: str | None
    stop_reason: str | None = None
    """`stop` for a whole reply, and otherwise why it is not whole. `None` for a command."""
    left_out: tuple[str, ...] = ()
    """What the provider refused, so that the model answered without it."""


class Run:
    """A message that has been acknowledged. It runs whether or not anyone waits for it."""

    def __init__(
        self, live: LiveRun, abort: Callable[[str], Awaitable[Sequence[str]]], repeated: bool
    ) -> None:
        self._live, self._abort = live, abort
        self.id = live.id
        self.session_key = live.record.session_key
        self.repeated = repeated
        """Its idempotency key was known, so this is the earlier run."""

    def __repr__(self) -> str:
        return f"<Run {self.id!r} of {self.session_key}>"

    @property
    def text(self) -> str:
        """What has been streamed of the reply so far."""
        return self._live.text

    def outcome_nowait(self) -> Outcome | None:
        return self._live.record.outcome

    async def outcome(self) -> Outcome:
        """How it ended, once that is durable. `UnavailableError` if the runtime stops first."""
        return await self._live.ended.wait()

    async def reply(self) -> Reply:
        """Raises `RunFailedError`, or its subclass `RunAbortedError`, if there is none."""
        outcome = await self.outcome()
        if outcome.status == "aborted":
            raise RunAbortedError
        if outcome.status == "error":
            raise RunFailedError(outcome.error_kind or "internal", outcome.text)
        silent = outcome.status == "silence"
        return Reply(
            outcome.text,
            silent,
            outcome.model,
            outcome.usage,
            outcome.message_id,
            outcome.stop_reason,
            outcome.left_out,
        )

    def stream(self) -> AsyncIterator[str]:
        """Pieces of text as they come, ending or raising as `reply` does.

        The pieces add up to the reply, unless a model call is retried or the run ends in silence.
        A retry's text follows that of the failed attempt after a blank line.
        """
        return _Pieces(self, self._live)

    async def abort(self) -> bool:
        """`False` if it had already ended."""
        return bool(await self._abort(self.id))


class _Pieces(AsyncIterator[str]):
    def __init__(self, run: Run, live: LiveRun) -> None:
        self._run, self._live = run, live
        self._told = ""

    async def __anext__(self) -> str:
        while not self._live.ended.given and self._told.startswith(self._live.text):
            await self._live.changed.park()
        text = (await self._run.reply()).text if self._live.ended.given else self._live.text
        if not text or text == self._told:
            raise StopAsyncIteration
        told, self._told = self._told, text
        return continuation(told, text)
