"""The life of a run, as one pure function: `step(state, event) -> (state, effects)`.

A run's state has two independent parts.

Its *phase* says how far the work has got:

    Queued ──▶ Running ◀──▶ Parked
      │ ╲         │           │
      │  Joined   │           │
      ▼    ▼      ▼           ▼
      Ending ◀────────────────┘
        │
        ▼
      Ended

Its *placement* says where its message is: not yet in the transcript, in it, or, after a crash,
possibly either. A run can end before its message is stored, as when it is aborted while it waits.

These invariants hold:

- A run gets one outcome. `Ending` holds an outcome that is not durable, which only an abort may
  replace. `Ended` holds the committed one, and no event changes it.
- Callers hear of an outcome only as an effect of reaching `Ended`.
- A turn's task is stopped in the very step that takes its run out of the working phases, so no
  model call or tool starts after an abort.
- Only `Queued`, `Parked` and `Ended` are stored. An interruption therefore sends every other phase
  back to `Queued`, with its message `UNKNOWN`, and the transcript decides what is left to do.
- A message is appended only while it is `PENDING`, and so never twice.

`step` raises on any pair that is not in the tables below. `RunQueue` is its only caller.
"""

from enum import Enum, auto

import msgspec

from turnkeeper.runs.record import Outcome


class Queued(msgspec.Struct, frozen=True):
    """The run is durable, and waits for its turn."""


class Running(msgspec.Struct, frozen=True):
    """The run leads the session's turn."""


class Joined(msgspec.Struct, frozen=True):
    """The turn of another run answers this message too: it was collected, or it steered."""

    leader_id: str


class Parked(msgspec.Struct, frozen=True):
    """The run's models are out. It holds no slot and no lock, and fails at `until_ms`."""

    kind: str
    reason: str
    until_ms: int


class Ending(msgspec.Struct, frozen=True):
    """The outcome is decided, and waits for its commit."""

    outcome: Outcome


class Ended(msgspec.Struct, frozen=True):
    """The outcome is committed."""

    outcome: Outcome


Phase = Queued | Running | Joined | Parked | Ending | Ended


class Placement(Enum):
    """Where a run's message is."""

    PENDING = auto()
    """Only in the run's record."""
    UNKNOWN = auto()
    """Perhaps in the transcript, which has to be searched before anything is appended."""
    WRITTEN = auto()
    """In the transcript, where a power cut may still lose it."""
    STORED = auto()
    """Durably in the transcript, so the record no longer needs a copy."""
    NONE = auto()
    """The run has no message, or there is no transcript left to put it in."""


class RunState(msgspec.Struct, frozen=True):
    phase: Phase
    placement: Placement


class Start(msgspec.Struct, frozen=True):
    """The run is at the head of the queue, and has a slot."""


class Join(msgspec.Struct, frozen=True):
    """A turn has taken the message in."""

    leader_id: str


class Park(msgspec.Struct, frozen=True):
    """Every model that could answer is out for a passing reason."""

    parked: Parked


class Resume(msgspec.Struct, frozen=True):
    """A model answers again."""


class Finish(msgspec.Struct, frozen=True):
    """A reply, an error or a time-out, of the run's own turn or of its leader's."""

    outcome: Outcome


class Abort(msgspec.Struct, frozen=True):
    """A caller has stopped the run, or has reset or deleted its session."""

    outcome: Outcome


class Commit(msgspec.Struct, frozen=True):
    """Storage has the outcome."""


class EndElsewhere(msgspec.Struct, frozen=True):
    """Another runtime has committed an outcome."""

    outcome: Outcome


class Interrupt(msgspec.Struct, frozen=True):
    """The actor has crashed, or this runtime has lost the session to another."""


class MessageEvent(Enum):
    WRITE = auto()
    """The message was appended."""
    SYNC = auto()
    """The transcript was synced."""
    DOUBT = auto()
    """An append failed partway, or the row now names another transcript."""
    FIND = auto()
    """The transcript was searched, and has the message."""
    MISS = auto()
    """The transcript was searched, and lacks it."""
    DISCARD = auto()
    """The session has no transcript any more."""


Event = (
    Start | Join | Park | Resume | Finish | Abort | Commit | EndElsewhere | Interrupt | MessageEvent
)


class Effect(Enum):
    """What the queue must do at once, before any other task runs."""

    STOP_TURN = auto()
    """Dismiss the turn's task, if this run leads it."""
    TELL_PARKED = auto()
    TELL_RESUMED = auto()
    TELL_ENDED = auto()
    """Wake those who wait for the run, count it, and publish its end."""
    REPEAT_ENDED = auto()
    """Wake those who wait, and tell this runtime's listeners what another runtime published."""


Effects = tuple[Effect, ...]


class ImpossibleEventError(Exception):
    """The event cannot happen in that state. This is a bug, and crashes the session's actor."""


_PLACEMENTS = {
    (Placement.PENDING, MessageEvent.WRITE): Placement.WRITTEN,
    (Placement.WRITTEN, MessageEvent.SYNC): Placement.STORED,
    (Placement.UNKNOWN, MessageEvent.FIND): Placement.WRITTEN,
    (Placement.UNKNOWN, MessageEvent.MISS): Placement.PENDING,
    **{(placement, MessageEvent.DOUBT): Placement.UNKNOWN for placement in Placement},
    (Placement.NONE, MessageEvent.DOUBT): Placement.NONE,
    **{(placement, MessageEvent.DISCARD): Placement.NONE for placement in Placement},
}


def step(state: RunState, event: Event) -> tuple[RunState, Effects]:
    """Return the state after `event`, and its effects. Raises `ImpossibleEventError`."""
    phase, placement = state.phase, state.placement
    if isinstance(event, MessageEvent):
        if placed := _PLACEMENTS.get((placement, event)):
            return RunState(phase, placed), ()
    elif following := _next_phase(phase, event):
        if isinstance(event, Interrupt):
            placement = _PLACEMENTS[placement, MessageEvent.DOUBT]
        return RunState(following[0], placement), following[1]
    raise ImpossibleEventError(f"{event} cannot happen to a run that is {phase}, {placement}.")


def _next_phase(phase: Phase, event: Event) -> tuple[Phase, Effects] | None:
    match event, phase:
        case Start(), Queued():
            return Running(), ()
        case Finish(outcome), Queued() | Running() | Joined() | Parked():
            return Ending(outcome), (Effect.STOP_TURN,)
        case Commit(), Ending(outcome):
            return Ended(outcome), (Effect.TELL_ENDED,)
        case Join(leader_id), Queued():
            return Joined(leader_id), ()
        case Park(parked), Running():
            return parked, (Effect.TELL_PARKED,)
        case Resume(), Parked():
            return Running(), (Effect.TELL_RESUMED,)
        case Abort(), Ending(Outcome(status="aborted")):
            return phase, ()
        case Abort(outcome), Queued() | Running() | Joined() | Parked() | Ending():
            return Ending(outcome), (Effect.STOP_TURN,)
        case Interrupt() | EndElsewhere(), Ended():
            return phase, ()
        case Interrupt(), _:
            return Queued(), (Effect.STOP_TURN,)
        case EndElsewhere(outcome), _:
            return Ended(outcome), (Effect.STOP_TURN, Effect.REPEAT_ENDED)
    return None
