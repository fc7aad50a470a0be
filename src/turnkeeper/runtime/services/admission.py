"""Which turns may run now: a limit on all, and suspects of a crash one at a time."""

import resource
from collections.abc import Sequence

import trio

from turnkeeper.runtime.handles.run import LiveRun

DESCRIPTORS_PER_TURN = 3  # The transcript, its lock and the model's connection.
QUARANTINE_SECONDS = 120


class Admission:
    def __init__(self, max_concurrent: int) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptors != resource.RLIM_INFINITY:  # Half of them are left for clients.
            max_concurrent = min(max_concurrent, max(descriptors // 2 // DESCRIPTORS_PER_TURN, 1))
        self.slots = trio.CapacityLimiter(max_concurrent)
        self._suspects: Sequence[LiveRun] = ()
        self._quarantine_ends = 0.0

    def quarantine(self, suspects: Sequence[LiveRun]) -> None:
        """These run first, each alone, so that a crash tells which of them is to blame."""
        if suspects:
            self._suspects = [*self._suspects, *suspects]
            self._quarantine_ends = trio.current_time() + QUARANTINE_SECONDS

    async def wait_for_suspects(self, run: LiveRun) -> bool:
        """Returns whether `run` is a suspect that now has the runtime to itself."""
        if not (suspects := self._suspects):
            return False
        with trio.move_on_at(self._quarantine_ends):
            for suspect in suspects:
                if suspect is run:
                    return True
                while not suspect.ended.given:
                    await suspect.changed.park()
        if self._suspects is suspects:
            self._suspects = ()
        return False
