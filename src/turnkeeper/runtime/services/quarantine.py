"""After a crash, runs that may have caused it go first and one at a time, to tell which did."""

from collections.abc import Sequence

import trio

from turnkeeper.runtime.services.run_feed import RunFeed

QUARANTINE_SECONDS = 120
"""The longest that suspects may hold up everything else."""


class Quarantine:
    def __init__(self) -> None:
        self._suspects: Sequence[RunFeed] = ()
        self._ends_at = 0.0

    def add(self, suspects: Sequence[RunFeed]) -> None:
        if suspects:
            self._suspects = [*self._suspects, *suspects]
            self._ends_at = trio.current_time() + QUARANTINE_SECONDS

    async def wait_for_suspects(self, run: RunFeed) -> bool:
        """Return whether `run` is a suspect that now has the runtime to itself.

        A sub-agent goes with the run that waits for it.
        """
        if not (suspects := self._suspects):
            return False
        above = [(p.session_key, p.run_id) for p in run.asked.parents] if run.asked else []
        with trio.move_on_at(self._ends_at):
            for suspect in suspects:
                if suspect is run:
                    return True
                if (suspect.session_key, suspect.id) in above:
                    return run in suspects
                while not (suspect.ended.given or suspect.parked):
                    await suspect.changed.park()
        if self._suspects is suspects:
            self._suspects = ()
        return False
