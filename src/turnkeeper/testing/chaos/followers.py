"""Listeners that come and go on one node, and what they must hear of the other's events."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import trio

from turnkeeper.runtime.runtime import Runtime
from turnkeeper.runtime.services.events import EntryStored, Event, RunEnded, topic_of
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.stage import Node, Stage

_ARRIVAL_SECONDS = 5
"""An event reaches a listener within this time, even through the slowest database of the seeds."""
_COMMIT_SECONDS = 0.5
"""A node may read a run's outcome from storage this long before the owner publishes it."""


class _Published(NamedTuple):
    node: Node
    seconds: float
    session: str
    name: str
    is_entry: bool


class Followers:
    """`was_calm` says whether no fault got between the nodes, from one time to another."""

    def __init__(self, stage: Stage, was_calm: Callable[[float, float], bool]) -> None:
        self._stage, self._was_calm = stage, was_calm
        self._published: list[_Published] = []

    def watch(self, node: Node, runtime: Runtime) -> None:
        """Record the events that `runtime` itself publishes."""
        pass_on = runtime._events.on_own_event

        def record(event: Event) -> None:
            if node.is_up and (name := _name_of(event)):
                now, is_entry = trio.current_time(), isinstance(event, EntryStored)
                self._published.append(_Published(node, now, event.session_key, name, is_entry))
            pass_on(event)

        runtime._events.on_own_event = record

    async def follow(
        self, node: Node, runtime: Runtime, session: str | None, seconds: float
    ) -> None:
        """Listen to one session, or to all. Of the first `seconds`, nothing may be missed."""
        heard, first, events = list[str | None](), len(self._published), runtime._events
        began = trio.current_time()
        topics = [session] if session else [topic_of(EntryStored), topic_of(RunEnded)]
        self._stage.ledger.note(f"{node.process.pid} follows {session or 'every session'}")
        with (
            events.listen_here(lambda event: heard.append(_name_of(event))),
            events.subscribed(*topics),
        ):
            await trio.sleep(seconds)
            published = self._published[first:]
            await trio.sleep(_ARRIVAL_SECONDS)
        times_published = Counter(each.name for each in self._published)
        due = [
            each
            for each in published
            if each.node is not node
            and session in (None, each.session)
            and times_published[each.name] == 1  # An erased run's id may be used again.
            and (each.is_entry or each.seconds > began + _COMMIT_SECONDS)
            and self._was_calm(each.seconds, each.seconds + _ARRIVAL_SECONDS)
        ]
        self._check(node, due, heard)

    def _check(self, node: Node, due: Sequence[_Published], heard: Sequence[str | None]) -> None:
        last_place: dict[str, int] = {}
        for each in due:
            times = heard.count(each.name)
            node.require(Promise.ONCE_IN_ORDER, times == 1, f"{each.name} was heard {times} times")
            if times and each.is_entry:
                in_order = (place := heard.index(each.name)) > last_place.get(each.session, -1)
                node.require(Promise.ONCE_IN_ORDER, in_order, f"{each.name} was heard too early")
                last_place[each.session] = place


def _name_of(event: Event) -> str | None:
    if isinstance(event, EntryStored):
        return f"entry {event.entry.id} of {event.session_key}"
    if isinstance(event, RunEnded):
        return f"the end of {event.run_id} of {event.session_key}"
    return None
