"""How long runs wait, and what happens to messages that arrive while their session is busy."""

from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import cast, get_args

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.config.schema import QueueConfig, QueueMode
from turnkeeper.errors import UnavailableError
from turnkeeper.runs.record import Request, RunRecord
from turnkeeper.runs.work import FollowUp, Message, asks_for_a_reply
from turnkeeper.sessions.rows import Row

_MODES = get_args(QueueMode)


class Waiting(msgspec.Struct, frozen=True):
    """A run, as the queue modes see it."""

    arrived_ms: int
    batch_key: Hashable | None
    """Messages may share a turn only if this is equal: same sender, route and options.

    `None` for one that never shares, and never interrupts.
    """


class QueueStep(msgspec.Struct, frozen=True):
    take: int = 0
    """How many waiting messages the next turn answers, or the running turn takes in."""
    not_before_ms: int = 0
    interrupt: bool = False


def waiting_of(record: RunRecord) -> Waiting:
    """Only a person's message that asks for a reply can share a turn, or interrupt one."""
    request = record.request
    if not (request and request.origin == "person" and request.respond):
        return Waiting(record.accepted_at, None)
    if record.given_up or request.parents or not isinstance(record.work, Message):
        return Waiting(record.accepted_at, None)
    if request.settings and (request.settings.output or request.settings.tool_choice):
        return Waiting(record.accepted_at, None)  # Its caller needs an answer of its own.
    options = (request.model, request.thinking_level, request.extra_instructions, request.settings)
    return Waiting(record.accepted_at, jsontext.encode((request.sender, request.route, options)))


def principal_of(request: Request) -> Hashable:
    """Whose share of the slots a run takes: a sender's, a chat's, or the operator's (`None`)."""
    route, sender = request.came_from, request.sender
    if route:
        return route.channel, sender.id if sender else route.peer
    return sender and sender.id


def is_for_a_person(record: RunRecord) -> bool:
    """Whether a run is served ahead of background work. Nobody is waiting for an expiry."""
    is_expiry = isinstance(record.work, FollowUp) and record.work.decision.verdict == "expired"
    return not is_expiry and (record.request is None or record.request.origin == "person")


def parking_deadline(record: RunRecord, outage_seconds: float) -> int | None:
    """Until when, by the wall clock, a run may wait for its models; `None` if it never waits.

    The next heartbeat replaces a failed one. A compaction or a navigation changes nothing if it
    fails, and would hold up the chat for the sake of a model that the chat may not use.
    """
    request = record.request
    if not (outage_seconds and request and asks_for_a_reply(record.work)):
        return None
    return None if request.origin == "heartbeat" else record.accepted_at + int(outage_seconds * 1e3)


def queue_settings(config: QueueConfig, row: Row | None, channel: str | None) -> QueueConfig:
    """The session's own choices, then its channel's, then the config's."""
    mode = config.by_channel.get(channel or "", config.mode)
    if row and row.queue_mode in _MODES:
        mode = cast(QueueMode, row.queue_mode)
    debounce_ms = row.queue_debounce_ms if row else None
    if mode == config.mode and debounce_ms is None and not (row and row.queue_cap):
        return config
    return replace(
        config,
        mode=mode,
        debounce_ms=config.debounce_ms if debounce_ms is None else debounce_ms,
        cap=(row and row.queue_cap) or config.cap,
    )


def next_step(
    settings: QueueConfig, running: Waiting | None, waiting: Sequence[Waiting]
) -> QueueStep:
    """`running` is the message that the turn in progress answers, if there is one."""
    if not waiting:
        return QueueStep()
    batch_key = (running or waiting[0]).batch_key
    alike = list(
        takewhile(lambda message: batch_key is not None and message.batch_key == batch_key, waiting)
    )
    match settings.mode, running:
        case "collect", None if alike:
            return QueueStep(len(alike), alike[-1].arrived_ms + settings.debounce_ms)
        case "steer", Waiting():
            return QueueStep(len(alike))
        case "interrupt", Waiting():
            return QueueStep(interrupt=batch_key is not None and waiting[-1].batch_key is not None)
    return QueueStep(0 if running else 1)


def refusal_if_full(queued: int, cap: int) -> UnavailableError | None:
    """`queued` includes the run in progress, which `cap` does not."""
    if queued <= cap:
        return None
    return UnavailableError(f"The session's queue is full ({cap} messages). Try again.")
