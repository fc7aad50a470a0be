"""Runs on a gateway, mirrored here from its events until each has ended."""

from collections.abc import Iterable
from functools import partial

import msgspec
import trio

from turnkeeper.client.errors import NoAnswerError
from turnkeeper.client.exchange import Exchange, Pending, Told
from turnkeeper.client.payloads import Ack, ChatEvent, Message, Parked, ParkedEvent, read
from turnkeeper.errors import TurnkeeperError, UnavailableError
from turnkeeper.protocol.frames import EventFrame
from turnkeeper.runs.record import Outcome
from turnkeeper.runs.settings import UNNAMED
from turnkeeper.runtime.services.events import RunParked
from turnkeeper.runtime.services.run_feed import RunFeed
from turnkeeper.tasks import Answer

RESEND_SECONDS = 1
RUN_EVENTS: dict[str, type[ChatEvent | ParkedEvent]] = {
    "chat": ChatEvent,
    "run.parked": ParkedEvent,
}


class Mirror(RunFeed):
    """What the gateway's events have told of one run. A `Run` reads it."""

    def __init__(self, session_key: str, run_id: str) -> None:
        super().__init__(session_key, run_id)
        self.acknowledged = Answer[Ack]()
        self.sending: Pending | None = None
        """`None` for a run that another client began."""

    def hear_of_parking(self, told: Parked | None) -> None:
        names = (self.session_key, self.id)
        self.show_parked(RunParked(*names, told.kind, told.cause, told.until_ms) if told else None)


class Mirrors:
    """The runs that this client waits for.

    A run's `chat.send` stays posted until the run ends. On a new connection it is sent again, and
    the gateway, which knows its idempotency key, answers with the run's state.
    """

    def __init__(self, exchange: Exchange, nursery: trio.Nursery) -> None:
        self._exchange, self._nursery = exchange, nursery
        self._runs: dict[tuple[str, str], list[Mirror]] = {}

    def start(
        self, method: str, session_key: str, run_id: str, params: dict[str, object]
    ) -> Mirror:
        run = Mirror(session_key, run_id)
        tell = partial(self._told, run)
        run.sending = self._exchange.post(method, params, tell, repeatable=True)
        return self._add(run)

    def watch(self, session_key: str, run_id: str) -> Mirror:
        return self._add(Mirror(session_key, run_id))

    def on_event(self, frame: EventFrame, only: Iterable[Mirror] | None = None) -> None:
        """Bring the mirrors of the event's run up to date, if it is one of `RUN_EVENTS`."""
        if not (shape := RUN_EVENTS.get(frame.event)):
            return
        event = read(frame.payload, shape)
        for run in list(self._runs.get((event.session_key, event.run_id), ())):
            if only is not None and run not in only:
                continue
            if isinstance(event, ParkedEvent):
                run.hear_of_parking(event.parked)
            elif event.state != "delta":
                self.end(run, _outcome(event))
            elif event.message:
                run.show(event.message.text)

    def lost(self, error: TurnkeeperError) -> None:
        """End the mirrors of other clients' runs, which have no `chat.send` to send again."""
        for run in [run for runs in self._runs.values() for run in runs if not run.sending]:
            self.end(run, NoAnswerError(f"{error} The run goes on there."))

    def end(self, run: Mirror, outcome: Outcome | TurnkeeperError) -> None:
        run.end(outcome)
        if run.acknowledged.given or not run.sending:  # A command's reply can overtake its ack.
            self.forget(run)

    def forget(self, run: Mirror) -> None:
        if run.sending:
            self._exchange.withdraw(run.sending)
        name = (run.session_key, run.id)
        if others := [other for other in self._runs.pop(name, ()) if other is not run]:
            self._runs[name] = others

    def _add(self, run: Mirror) -> Mirror:
        self._runs.setdefault((run.session_key, run.id), []).append(run)
        return run

    def _told(self, run: Mirror, told: Told) -> None:
        assert run.sending
        if not isinstance(told, TurnkeeperError):
            run.acknowledged.give(ack := read(told.payload, Ack))
            run.show_parked(None)  # If it still is, the gateway says so next.
            if run.ended.given:
                self.forget(run)
            elif ack.run_id is None:
                self.end(
                    run, Outcome("reply", "Stopped." if ack.aborted else "Nothing was running.")
                )
        elif (
            isinstance(told, UnavailableError)
            and run.sending.times_sent > 1  # So it may be running, whatever this refusal says.
            and not self._exchange.closed
        ):
            self._nursery.start_soon(self._resend_later, run.sending)
        else:
            run.acknowledged.fail(told)
            self.end(run, told)

    async def _resend_later(self, sending: Pending) -> None:
        times_sent = sending.times_sent
        await trio.sleep(RESEND_SECONDS)
        if sending.times_sent == times_sent:
            self._exchange.send(sending)


def _outcome(event: ChatEvent) -> Outcome:
    if event.state == "error":
        return Outcome("error", event.error_message, event.error_kind)
    message = event.message or Message("assistant")
    if event.state == "aborted":
        return Outcome("aborted", message.text)
    return Outcome(
        "reply" if message.text else "silence",
        message.text,
        message_id=event.message_id,
        model=event.model,
        stop_reason=event.stop_reason,
        usage=event.usage,
        answered_by=event.answered_by,
        left_out=event.left_out,
        waits=event.wait_ids,
        output_type=None if event.output is msgspec.UNSET else UNNAMED,
    )
