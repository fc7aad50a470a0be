"""The limit on turns at work, which bounds model calls and file descriptors.

A turn holds a slot while it asks a model, and through quick tools. It gives the slot back during a
slow tool and while it is parked, so no number of waiting turns can starve the sessions that they
wait for.

People are served ahead of cron and heartbeats. Within each of those two classes, principals take
turns, so one sender's hundred messages delay another's by at most one.
"""

import resource
from collections import OrderedDict
from collections.abc import Hashable

import trio

DESCRIPTORS_PER_TURN = 3  # The transcript, its lock and the model's connection.

_Line = OrderedDict[Hashable, OrderedDict["Slot", trio.Event]]
"""The principals in the order that they will be served, each with its waiting turns."""


class Slots:
    def __init__(self, max_concurrent: int) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptors != resource.RLIM_INFINITY:  # Half of them are left for clients.
            max_concurrent = min(max_concurrent, max(descriptors // 2 // DESCRIPTORS_PER_TURN, 1))
        self.total = max_concurrent
        self._holders: set[Slot] = set()
        self._people: _Line = OrderedDict()
        self._background: _Line = OrderedDict()

    @property
    def taken(self) -> int:
        return len(self._holders)

    async def _take(self, slot: "Slot") -> None:
        if len(self._holders) < self.total:
            self._holders.add(slot)
            return
        line = self._people if slot.is_for_a_person else self._background
        waiting = line.setdefault(slot.principal, OrderedDict())
        waiting[slot] = served = trio.Event()
        try:
            await served.wait()
        finally:
            if waiting.pop(slot, None) is not None and not waiting:
                del line[slot.principal]

    def _give_back(self, slot: "Slot") -> None:
        self._holders.remove(slot)
        if line := self._people or self._background:
            principal, waiting = line.popitem(last=False)
            following, served = waiting.popitem(last=False)
            if waiting:
                line[principal] = waiting
            self._holders.add(following)
            served.set()


class Slot:
    """One turn's claim. Whoever calls `take` must call `give_back`, even if cancelled."""

    def __init__(self, slots: Slots, principal: Hashable, *, is_for_a_person: bool) -> None:
        self._slots, self.principal, self.is_for_a_person = slots, principal, is_for_a_person

    @property
    def is_held(self) -> bool:
        return self in self._slots._holders

    async def take(self) -> None:
        if not self.is_held:
            await self._slots._take(self)

    def give_back(self) -> None:
        if self.is_held:
            self._slots._give_back(self)
