"""What was asked, told and done in one trial, in plain values. A tick orders any two facts.

Each piece of text bears a tag such as `[m7]`: `m` for a message, `r` a reply, `t` a tool call and
its result, `w` a call that may wait, `f` an entry that is part of no run, and `n` a memory note. A
summary repeats in capitals the tags that its writer was shown.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal, NamedTuple

NEVER = math.inf
EVERY_SESSION = "*"
BOTH_MODELS = "both"
DAY_MS = 86_400_000
TURN_SECONDS = 40
"""The agent's time-out."""
UNFIT = "unfit-to-store"
"""In each summary that was cut off, or is too long."""
REASONING = "<think>Not for people.</think>"
"""Before the text of each message that has markup."""

STRAY = "stray-"
"""Begins the id of a tool call that another program appends."""
CALLERS_SUMMARY = "That branch led nowhere."
REWINDS = ("navigate", "trim", "restore", "edit")
"""The calls that take text out of the context, and go on with the rest."""
SUMMARISED_NAVIGATION = "navigate with a summary"
"""Unlike a rewind, it must leave out nothing."""
CLEARS = ("reset", "delete", "erase", "trim", "restore", "edit")
"""The calls that abort every run."""

OUT_OF_TOUCH = ("cut off", "frozen node", "broken connection", "server crash")
"""The faults that part a node from the database. Their value is its process id, if one."""

DECISIONS = ("approved", "denied", "resolved")
"""The calls that settle a wait. Their value is its id."""

_FOLLOW_UP = "turnkeeper:follow-up:"
_TAG = re.compile(r"\[([a-zA-Z]\d+)\]")
_CHANGED_NOTHING = ("invalid_request", "disk_full")


def tags_in(text: str) -> list[str]:
    return _TAG.findall(text)


@dataclass(eq=False)
class Call:
    """Something that a client asked for, or that was done to the runtime."""

    kind: str
    session: str
    value: str | None
    asked: int
    asked_seconds: float = 0
    lasts_seconds: float = 0
    """Of a fault: for how long it may get in a run's way."""
    told: float = NEVER
    """When the client heard that it was done."""
    told_seconds: float = NEVER
    over: float = NEVER
    """When the client stopped waiting: it was told or refused, or its runtime died."""
    refusal: str | None = None
    result: Any = None
    kept: set[str] | None = None
    """The tags that a rewind left in the context."""
    replaced: str | None = None
    """The tag of the message that an edit replaces."""
    since: float = 0
    """Of something that was seen: it was so at some time between this tick and `asked`."""
    withdrawn: set[str] = field(default_factory=set)
    """The tags that an edit took back. No search may find them either."""
    pid: int = 0
    """Of a delivery: the process that handed it out."""

    def __str__(self) -> str:
        return f"the {self.kind} of {self.session} at {self.asked}"

    @property
    def ends_seconds(self) -> float:
        return self.asked_seconds + self.lasts_seconds

    @property
    def changed_nothing(self) -> bool:
        return self.refusal in _CHANGED_NOTHING

    @property
    def was_needless(self) -> bool:
        """It was invalid, or a trim with nothing to cut. Such a call may not even abort a run."""
        is_idle_trim = self.kind == "trim" and self.told < NEVER and self.result is None
        return is_idle_trim or self.refusal == "invalid_request"


class Ending(NamedTuple):
    status: str
    text: str
    error_kind: str | None
    message_id: str | None
    answered_by: str | None

    @property
    def paragraphs(self) -> list[str]:
        """Of a reply: the text of each of its messages."""
        return self.text.split("\n\n")


@dataclass(eq=False)
class Message:
    tag: str
    session: str
    key: str
    text: str
    respond: bool
    first_sent_ms: int
    is_command: bool = False
    is_racing: bool = False
    """It was sent while another was on its way through another node, so either may be first."""
    retries: "Message | None" = None
    """The failed run that this one tries again. It then has no text of its own."""
    replaces: str | None = None
    """The entry that this message, an edit or a regenerate, takes the place of."""
    copies: "Message | None" = None
    """The message that this one, a regenerate, stores again. It then has no text of its own."""
    follows: "Pending | None" = None
    """The wait whose follow-up this is. It then has no text of its own."""
    is_said: bool = False
    """It is a colleague's reply, which nothing stops from being stored and delivered."""
    sends: list[Call] = field(default_factory=list)
    ending: Ending | None = None
    ending_told: float = NEVER
    ending_seconds: float = NEVER
    expired: bool = False
    """Nobody heard its outcome in the 24 hours for which that is kept."""

    @property
    def has_text(self) -> bool:
        """Whether its tag is to be stored and shown to models."""
        return not (self.is_command or self.retries or self.copies or self.follows)

    @property
    def asking_tag(self) -> str:
        """The tag of the text that it answers."""
        earlier = self.retries or self.copies
        return earlier.asking_tag if earlier else self.tag

    @property
    def first_send(self) -> Call:
        """The first that may have been accepted."""
        return next((s for s in self.sends if not s.changed_nothing), self.sends[0])

    @property
    def earliest(self) -> int:
        """It arrived between `earliest` and `latest`."""
        return self.first_send.asked

    @property
    def latest(self) -> float:
        if self.is_racing:
            return self.acknowledged
        return min((send.asked for send in self.sends if send.told < NEVER), default=NEVER)

    @property
    def acknowledged(self) -> float:
        return min(send.told for send in self.sends)

    def is_answered_by(self, tick: float) -> bool:
        """Whether a model's reply to it had been told."""
        is_reply = self.ending is not None and self.ending.status == "reply"
        return self.ending_told < tick and is_reply and not self.is_said

    @property
    def is_awaited(self) -> bool:
        return self.acknowledged < NEVER and not (self.ending or self.expired)


WorkKind = Literal["turn", "flush", "summary", "probe", "tool"]


class Said(NamedTuple):
    """One message of a request."""

    role: Literal["user", "assistant", "tool"]
    text: str
    call_ids: tuple[str, ...]

    @property
    def is_an_answer(self) -> bool:
        """A stray call, which another program wrote, answers nothing."""
        return self.role == "assistant" and not any(c.startswith(STRAY) for c in self.call_ids)


@dataclass(eq=False)
class Work:
    """A model call or a tool call."""

    kind: WorkKind
    session: str
    key: str
    name: str
    """The model, or the tool call's tag."""
    began: int
    began_seconds: float
    pid: int
    request: list[Said] = field(default_factory=list)
    ended_seconds: float = NEVER
    answer: str | None = None
    """Its text, without markup."""
    billed_tokens: int = 0
    tool_tags: tuple[str, ...] = ()
    """The calls to `work` and `share` that came with the answer."""
    parallel_tags: set[str] = field(default_factory=set)
    """Those to `share`, which may run beside each other."""
    call_id: str = ""
    """A tool's `context.call_id`."""
    is_whole: bool = True
    fault: str | None = None
    quiet_seconds: float = 0
    """The `Retry-After` of its 429."""
    outage: Call | None = None
    """The fault that failed it."""

    @property
    def is_passing(self) -> bool:
        """Whether it failed for a reason that waiting would end."""
        return bool(self.outage or self.quiet_seconds)


@dataclass(eq=False)
class Order:
    """A model's call of a tool that needs an approval, is deferred or is idempotent."""

    tag: str
    tool: str
    approver: str | None
    asked_in: Work
    has_failed: bool = False

    @property
    def session(self) -> str:
        return self.asked_in.session

    @property
    def arguments(self) -> dict[str, str]:
        return {"item": f"[{self.tag}]"}


@dataclass(eq=False)
class Pending:
    """A wait that an order may have opened."""

    id: str
    kind: str
    order: Order
    since: Call
    """It was not opened before this."""
    has_started: bool = False
    """Whether the runtime has said that its approved call was started."""

    def __str__(self) -> str:
        return f"the {self.kind} {self.id} of {self.order.tag}"

    @property
    def session(self) -> str:
        return self.order.session

    @property
    def follow_up_key(self) -> str:
        return _FOLLOW_UP + self.id


class Ledger:
    def __init__(
        self,
        seconds: Callable[[], float],
        *,
        nodes: int,
        resets_daily: bool,
        outage_seconds: float,
        wait_seconds: float = 0,
    ) -> None:
        self.seconds, self.nodes, self.resets_daily = seconds, nodes, resets_daily
        self.outage_seconds, self.wait_seconds = outage_seconds, wait_seconds
        self.trace: list[str] = []
        self.calls: list[Call] = []
        self.messages: dict[tuple[str, str], Message] = {}
        """By session and idempotency key."""
        self.work: list[Work] = []
        self.orders: dict[str, Order] = {}
        self.waits: dict[str, Pending] = {}
        self._found: dict[str, dict[tuple[str, ...], list[Call]]] = {}
        self.owners: dict[str, str] = {}
        """The session of each tag."""
        self.tagged_at: dict[str, int] = {}
        self.parents: dict[str, str] = {}
        self.peers: dict[str, str] = {}
        """Where the replies of routed sessions must go."""
        self.faults = Counter[str]()

    def note(self, event: str) -> int:
        """Add a line to the trace, and return its tick."""
        self.trace.append(f"{self.seconds():9.4f} {event}")
        return len(self.trace)

    def new_tag(self, letter: str, session: str) -> str:
        self.owners[tag := f"{letter}{len(self.owners) + 1}"] = session
        self.tagged_at[tag] = len(self.trace)
        return tag

    def ask(self, kind: str, session: str, value: str | None = None) -> Call:
        call = Call(kind, session, value, self.note(f"{kind} {session} {value}"), self.seconds())
        self.calls.append(call)
        self._found.clear()
        return call

    def tell(self, call: Call, result: Any = None) -> None:
        call.told = self.note(f"told {call.kind} {call.session} {call.value}: {result}")
        call.told_seconds, call.over, call.result = self.seconds(), call.told, result

    def fault(
        self, kind: str, session: str = EVERY_SESSION, value: str | None = None, seconds: float = 0
    ) -> Call:
        """`seconds` is for how long it may get in a run's way."""
        self.faults[kind] += 1
        call = self.ask(kind, session, value)
        call.lasts_seconds = seconds
        return call

    def faults_during(self, message: Message, *kinds: str, until: int | None = None) -> list[Call]:
        """The faults that bore on its session from its arrival to its outcome, or to `until`."""
        sent_seconds = message.first_send.asked_seconds
        end = message.ending_told if until is None else until
        return [
            fault
            for fault in self.find(message.session, *kinds)
            if fault.asked < end and fault.ends_seconds >= sent_seconds
        ]

    def was_out_of_touch(self, work: Work) -> bool:
        """Whether its node may have lost the session to another, and not yet heard so."""
        return any(
            fault.value in (None, str(work.pid))
            and fault.asked_seconds <= work.ended_seconds
            and work.began_seconds <= fault.ends_seconds
            for fault in self.find(work.session, *OUT_OF_TOUCH)
        )

    def find(self, session: str, *kinds: str) -> Sequence[Call]:
        """The calls of these kinds that bear on `session`, in order."""
        found = self._found.setdefault(session, {})
        if kinds not in found:
            sessions = (session, EVERY_SESSION)
            found[kinds] = [c for c in self.calls if c.kind in kinds and c.session in sessions]
        return found[kinds]

    def run_of(self, session: str, key: str) -> Message:
        """The run that the runtime names. A follow-up enters the ledger when first heard of."""
        if (session, key) not in self.messages:
            wait, call = self.waits[key.removeprefix(_FOLLOW_UP)], self.ask("follow-up", session)
            self.tell(call, "new")
            asked = [each for each in self.decisions(wait) if not each.changed_nothing]
            first = asked[0] if asked and not self.may_have_expired(wait, call) else wait.since
            call.asked, call.asked_seconds = first.asked, first.asked_seconds
            message = Message(self.new_tag("m", session), session, key, "", True, 0)
            message.follows, message.is_racing, message.sends = wait, True, [call]
            self.messages[session, key] = message
        return self.messages[session, key]

    def may_be_paused(self, message: Message) -> bool:
        """Whether a person may have had the session at some time while the run lived."""
        hand_backs = self.find(message.session, "hand-back")
        return any(
            pause.asked < message.ending_told
            and not any(pause.over < c.asked and c.told < message.earliest for c in hand_backs)
            for pause in self.find(message.session, "pause")
        )

    def decisions(self, wait: Pending) -> list[Call]:
        return [call for call in self.find(wait.session, *DECISIONS) if call.value == wait.id]

    def may_have_expired(self, wait: Pending, by: Call) -> bool:
        jumps = self.find(wait.session, "day", "month")
        lived_seconds = by.asked_seconds - wait.since.asked_seconds
        has_jumped = any(wait.since.asked < jump.asked < by.asked for jump in jumps)
        return has_jumped or lived_seconds >= self.wait_seconds - 0.001

    def may_come_from_any_node(self, message: Message) -> bool:
        """The follow-up of an expiry does, so only what was acknowledged is sure to be ahead."""
        wait = message.follows
        return self.nodes > 1 and wait is not None and message.earliest == wait.since.asked

    def may_be_behind(self, message: Message, other: Message) -> bool:
        arrived = message.acknowledged if self.may_come_from_any_node(other) else message.latest
        return arrived >= other.earliest

    def opener_of(self, wait: Pending) -> Message | None:
        """The run that opened it. An approved job is started by the follow-up of its approval."""
        first = next(each for each in self.waits.values() if each.order is wait.order)
        key = wait.order.asked_in.key if first is wait else first.follow_up_key
        return self.messages.get((wait.session, key))

    def messages_of(self, session: str) -> list[Message]:
        return [message for message in self.messages.values() if message.session == session]

    def lineage(self, session: str) -> list[str]:
        """It, and those that it was forked from."""
        return (
            [session, *self.lineage(self.parents[session])]
            if session in self.parents
            else [session]
        )

    def refused_tags(self, before: float = NEVER) -> set[str]:
        """Those that a filter refused before any model had answered them. They may be left out."""
        return {
            tag
            for work in self.work
            if work.fault == "filtered" and work.began < before
            for said in takewhile(lambda said: not said.is_an_answer, reversed(work.request))
            for tag in tags_in(said.text)
            if tag.islower()
        }

    def may_be_erased(self, session: str, tick: float) -> bool:
        """Whether an erasure may have taken what the session was given at `tick`."""
        return any(tick < erase.over for erase in self.find(session, "erase"))

    def erased_by(self, erase: Call) -> set[str]:
        """The tags that the session surely held before `erase`, if it ever held them."""
        late = {c.value for c in self.find(erase.session, "append") if c.told > erase.asked}
        return {
            tag
            for tag, tick in self.tagged_at.items()
            if tick < erase.asked and self.owners[tag] == erase.session and tag not in late
            if not (tag[0] == "n" and erase.session.endswith(":main"))  # The workspace's notes.
        }

    def may_be_cleaned_up(self, session: str, tick: float) -> bool:
        """By default only a program's session goes, and only after 30 days.

        A jump of the clock counts for nothing until it has lasted an hour, unless someone asks for
        a clean-up. A runtime that starts can doubt only the latest jump, and only by earlier runs.
        """
        jumps = self.find(session, "day", "month")
        ended = (
            m.ending_told
            for m in self.messages.values()
            if not self.may_be_erased(m.session, m.earliest)
        )
        return ":cron:" in session and any(
            any(jump.asked < asked.over for asked in self.find(session, "clean-up"))
            or len(jumps) > 1
            or not any(told < jump.asked for told in ended)
            for jump in jumps
            if jump.kind == "month" and tick < jump.asked
        )
