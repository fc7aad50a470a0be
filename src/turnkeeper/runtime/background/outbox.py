"""This runtime's events of the last seconds, and which of them each other runtime is due.

The outbox does no I/O. Its user asks storage who has subscribed to `topics_to_look_up`, and sends
the `letters` for the answer. These invariants hold:

- An event is encoded only if another runtime has subscribed to one of its topics.
- A subscription reaches storage a moment after it is made. So a batch's topics are looked up again
  at each of `LOOK_SECONDS`, and a new subscription gets all that has happened since it was made.
- A runtime gets an event once at most, and a letter has its events in their order.
- Only the latest `TextStreamed` of a run is kept, since it holds all of the text so far.
- A runtime that hears of a run under way gets that run's `RunStarted` first and its `RunEnded`
  last, whenever it subscribed or left. So it can keep a state for each run.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from itertools import count

import msgspec

from turnkeeper.runtime.background.cron.reports import CronEvent
from turnkeeper.runtime.services import topics
from turnkeeper.runtime.services.events import (
    KINDS,
    OF_A_RUN,
    Event,
    RunEnded,
    RunStarted,
    TextStreamed,
    topic_of,
)
from turnkeeper.storage.ownership import Subscription

LOOK_SECONDS = (0.15, 0.75, 4)
"""The ages at which a batch's topics are looked up again. After the last, it is dropped."""

_ALL_KINDS = frozenset(map(topic_of, KINDS))


class CronNews(msgspec.Struct, frozen=True, tag="CronNews"):
    event: CronEvent


News = Event | CronNews

_Run = tuple[str, str]
"""A session's key and a run's id."""


class _Batch:
    """The events that came between two look-ups, by numbers that grow."""

    def __init__(self, events: dict[int, News], made_at: float) -> None:
        self.events, self.made_at = events, made_at
        self.topics: set[str] = set()
        self.stored_time = math.inf
        """Storage's clock at the first look-up, which is after all of the events."""
        self.sent: set[tuple[str, int]] = set()
        """Which node has been sent which number."""
        self.endings: dict[int, _Run] = {}
        """The runs that end in it, by the number of their `RunEnded`."""

    @cached_property
    def numbers_by_topic(self) -> dict[str, list[int]]:
        numbers = defaultdict[str, list[int]](list)
        for number, event in self.events.items():
            for topic in _topics_of(event):
                numbers[topic].append(number)
        return numbers


class _Running:
    """A run that has started and not ended."""

    __slots__ = ("number", "start", "told")

    def __init__(self, number: int, start: RunStarted) -> None:
        self.number, self.start = number, start
        self.told: tuple[str, ...] = ()
        """The nodes that have been sent `start`."""


class Outbox:
    """Its times are seconds by any steady clock."""

    def __init__(self) -> None:
        self._numbers = count()
        self._new: dict[int, News] = {}
        self._texts: dict[_Run, tuple[dict[int, News], int]] = {}
        """Where each run's latest `TextStreamed` is kept."""
        self._fresh: list[_Batch] = []
        """The batches whose topics have not been looked up yet."""
        self._waiting = tuple(deque[_Batch]() for _ in LOOK_SECONDS)
        """The other batches, by the look-up that each waits for."""
        self._running: dict[_Run, _Running] = {}
        self._served: set[Subscription] = set()
        """The subscriptions that have had all that they are due, except from `_fresh`."""
        self._tidied_at = -math.inf

    def add(self, event: News) -> None:
        self._new[number := next(self._numbers)] = event
        if type(event) is TextStreamed or type(event) is RunEnded:  # An outcome has the text too.
            if earlier := self._texts.pop(run := (event.session_key, event.run_id), None):
                del earlier[0][earlier[1]]
            if type(event) is TextStreamed:
                self._texts[run] = (self._new, number)

    @property
    def next_look_at(self) -> float:
        """When there are topics to look up, unless an event is added before."""
        if self._new or self._fresh:
            return -math.inf
        waits = zip(self._waiting, LOOK_SECONDS, strict=True)
        return min((each[0].made_at + age for each, age in waits if each), default=math.inf)

    def topics_to_look_up(self, now: float, owns: Callable[[str], bool]) -> set[str]:
        """Close the batch of new events. If the look-up fails, call this again later.

        `owns` says whether a session's runs are still this runtime's to end.
        """
        if self._new:
            self._fresh.append(self._closed(now))
        while self._fresh and self._fresh[0].made_at < now - LOOK_SECONDS[-1]:
            del self._fresh[0]  # Storage is away.
        if now > self._tidied_at + LOOK_SECONDS[-1]:
            self._tidy(now, owns)
        wanted = set[str]().union(*(batch.topics for batch in self._fresh))
        for batches, age in zip(self._waiting, LOOK_SECONDS, strict=True):
            for batch in batches:
                if batch.made_at + age > now:
                    break
                wanted |= batch.topics
        # A subscriber to several kinds must be found with all of them, to get its events in order.
        return wanted and wanted | _ALL_KINDS

    def letters(
        self, now: float, stored_time: int, subscriptions: Collection[Subscription]
    ) -> list[tuple[list[str], list[News]]]:
        """Return lists of events, each with the nodes that it is for. They count as sent.

        Args:
            now: As it was given to `topics_to_look_up`.
            stored_time: Storage's clock at the look-up.
            subscriptions: What the look-up found.
        """
        for batch in self._fresh:
            batch.stored_time = stored_time
        due = defaultdict[str, dict[int, News]](dict)
        for node, batch, number in self._matches(subscriptions):
            if (node, number) not in batch.sent and (event := batch.events.get(number)):
                batch.sent.add((node, number))
                self._put(due[node], node, number, event)
        for batch in self._fresh:
            for number, run in batch.endings.items():
                running = self._running.pop(run, None)
                for node in running.told if running else ():
                    batch.sent.add((node, number))
                    due[node][number] = batch.events[number]
        self._move_on(now)
        shared: dict[tuple[int, ...], tuple[list[str], list[News]]] = {}
        for node, events in due.items():
            if numbers := tuple(sorted(events)):
                shared.setdefault(numbers, ([], [events[each] for each in numbers]))[0].append(node)
        return list(shared.values())

    def _closed(self, now: float) -> _Batch:
        batch, self._new = _Batch(self._new, now), {}
        for number, event in batch.events.items():
            batch.topics.update(_topics_of(event))
            if type(event) is RunStarted:
                self._running[event.session_key, event.run_id] = _Running(number, event)
            elif type(event) is RunEnded:
                batch.endings[number] = (event.session_key, event.run_id)
        return batch

    def _matches(
        self, subscriptions: Collection[Subscription]
    ) -> Iterator[tuple[str, _Batch, int]]:
        new = [each for each in subscriptions if each not in self._served]
        self._served.update(new)
        pairs = [(batch, new) for batches in self._waiting for batch in batches] if new else []
        for batch, some in pairs + [(batch, [*subscriptions]) for batch in self._fresh]:
            for topic, node, since in some:
                if topic in batch.topics and since <= batch.stored_time:
                    for number in batch.numbers_by_topic.get(topic, ()):
                        yield node, batch, number

    def _put(self, due: dict[int, News], node: str, number: int, event: News) -> None:
        if isinstance(event, OF_A_RUN) and not isinstance(event, RunEnded):
            running = self._running.get((event.session_key, event.run_id))
            if running and node not in running.told:
                running.told += (node,)
                due[running.number] = running.start
            if running and event is running.start:
                return
        due[number] = event

    def _move_on(self, now: float) -> None:
        """Have each batch that was looked up wait for its next look-up."""
        looked_up, self._fresh = self._fresh, []
        for batches, age in zip(self._waiting, LOOK_SECONDS, strict=True):
            batches.extend(looked_up)
            looked_up = []
            while batches and batches[0].made_at + age <= now:
                looked_up.append(batches.popleft())

    def _tidy(self, now: float, owns: Callable[[str], bool]) -> None:
        """Forget the subscriptions, which may have ended, and the runs that another runtime has."""
        self._served, self._tidied_at = set(), now
        ending = {run for batch in self._fresh for run in batch.endings.values()}
        for run in (self._running.keys() | self._texts.keys()) - ending:
            if not owns(run[0]):
                self._running.pop(run, None)
                self._texts.pop(run, None)


def _topics_of(event: News) -> tuple[str, ...]:
    if isinstance(event, CronNews):
        is_a_change = event.event.action in ("added", "updated")
        return (topics.CRON, topics.SCHEDULE) if is_a_change else (topics.CRON,)
    if type(event) is RunEnded and event.origin == "heartbeat":
        return event.session_key, topic_of(RunEnded), topics.HEARTBEATS
    return event.session_key, topic_of(type(event))
