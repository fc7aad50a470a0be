"""What a trial of sub-agents and take-overs records, and what must be true of that record."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

CHILDS_WORDS = "for the parent only"
CALLS = re.compile(r"calls=(\d+)")
"""Each final message says how many model calls its run and those below it have stored."""


@dataclass
class Move:
    """What a client did. A chat's moves never overlap, and each is repeated until it is told."""

    kind: Literal["send", "say", "pause", "hand back", "abort", "erase"]
    chat: str
    tag: str
    asked: float
    told: float = math.inf
    status: str | None = None
    """How the run of a `send` or a `say` ended."""
    text: str = ""
    counted_calls: int = 0
    """The model calls in that run's usage."""


@dataclass
class Work:
    """A call of a model or of a tool."""

    kind: Literal["model", "tool"]
    chat: str
    tag: str
    """Of the person's message that it is for."""
    session_key: str
    began: float
    ended: float = math.inf
    name: str = ""
    """The task that a child's model was given, or the tag of the tool's call."""
    results: tuple[str, ...] = ()
    """What a model was just told by its sub-agents."""

    @property
    def is_childs(self) -> bool:
        return ":subagent:" in self.session_key


@dataclass
class Record:
    grace_seconds: float
    """How long news may take to reach the runtime that does the work."""
    moves: list[Move] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)
    deliveries: dict[str, tuple[str, str, str | None]] = field(default_factory=dict)
    """By delivery id: the chat, the text and the colleague."""
    histories: dict[str, list[str]] = field(default_factory=dict)
    stored: bytes = b""

    def moves_of(self, chat: str, *kinds: str) -> list[Move]:
        return [move for move in self.moves if move.chat == chat and move.kind in kinds]


def check_handovers(record: Record, verdict: Verdict) -> None:
    _check_children(record, verdict)
    _check_aborts(record, verdict)
    _check_pauses(record, verdict)
    _check_replies(record, verdict)


def _check_children(record: Record, verdict: Verdict) -> None:
    sessions = defaultdict[str, set[str]](set)
    for work in record.work:
        if work.kind == "model" and work.is_childs:
            sessions[work.name].add(work.session_key)
        for result in work.results:
            is_lost = "is unknown" in result
            verdict.require(Promise.DURABLE, not is_lost, f"{work.tag} lost a child: {result}")
            is_late = "stopped after" in result
            verdict.require(Promise.OUTAGE, not is_late, f"a child of {work.tag} timed out")
    for task, keys in sessions.items():
        verdict.require(Promise.ONCE_IN_ORDER, len(keys) == 1, f"{task} was given to {keys}")
    for tag, runs in Counter(work.name for work in record.work if work.kind == "tool").items():
        verdict.require(Promise.ONCE_IN_ORDER, runs == 1, f"the tool ran {runs} times for {tag}")


def _check_aborts(record: Record, verdict: Verdict) -> None:
    order = {move.tag: number for number, move in enumerate(record.moves)}
    for work in filter(lambda work: work.is_childs, record.work):
        for stop in record.moves_of(work.chat, "abort", "erase"):
            if order[work.tag] < order[stop.tag]:
                has_ended = work.ended <= stop.told + record.grace_seconds
                went_on = f"a child of {work.tag} went on after the {stop.kind} at {stop.told:.2f}"
                verdict.require(Promise.ABORT_WINS, has_ended, went_on)
    for move in record.moves:
        if move.kind == "erase":
            is_gone = f"secret of {move.chat}.".encode() not in record.stored
            verdict.require(Promise.NO_LOSS_OR_LEAK, is_gone, f"{move.chat} is not all erased")


def _check_pauses(record: Record, verdict: Verdict) -> None:
    for pause in (move for move in record.moves if move.kind == "pause"):
        later = [m for m in record.moves[record.moves.index(pause) :] if m.chat == pause.chat]
        held = [m.tag for m in takewhile(lambda m: m.kind not in ("hand back", "erase"), later)]
        until = later[len(held)].asked if later[len(held) :] else math.inf
        out_by = pause.told + record.grace_seconds
        for work in record.work:
            if work.kind == "model" and work.chat == pause.chat:
                is_out = out_by >= until or work.ended <= out_by or work.began >= until
                spoke = f"a model worked in {pause.chat} at {work.began:.2f}, while it was paused"
                verdict.require(Promise.ABORT_WINS, is_out, spoke)
                answered = f"{work.tag} came while its chat was paused, and was answered"
                verdict.require(Promise.ONCE_IN_ORDER, work.tag not in held, answered)


def _check_replies(record: Record, verdict: Verdict) -> None:
    for chat, text, _ in record.deliveries.values():
        verdict.require(Promise.NO_LOSS_OR_LEAK, CHILDS_WORDS not in text, f"{chat} got {text!r}")
    for move in record.moves:
        if move.kind not in ("send", "say") or record.moves_of(move.chat, "erase"):
            continue
        stored = sum(f"[{move.tag}]" in text for text in record.histories[move.chat])
        verdict.require(Promise.DURABLE, stored == 1, f"{move.tag} is stored {stored} times")
        is_sound = move.status in ("reply", "silence", "aborted")
        verdict.require(Promise.OWN_TROUBLE, is_sound, f"{move.tag} ended as {move.text!r}")
        if move.kind == "say":
            got = [(c, by) for c, text, by in record.deliveries.values() if f"[{move.tag}]" in text]
            verdict.require(
                Promise.DURABLE, got == [(move.chat, "ana")], f"{move.tag} went to {got}"
            )
        elif move.status == "reply" and (calls := CALLS.search(move.text)):
            counted = f"{move.tag} counts {move.counted_calls} of {calls[1]} model calls"
            verdict.require(Promise.ONCE_IN_ORDER, move.counted_calls == int(calls[1]), counted)
