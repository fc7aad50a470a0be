"""Long work on the loop, done so that other sessions hardly notice."""

import trio

from turnkeeper.transcript.context import Context

_WORK_SECONDS = 0.001
_PAUSE_SECONDS = 0.001


class Pace:
    def __init__(self) -> None:
        self._rested_at = trio.current_time()

    async def rest(self) -> None:
        """Call it often. It waits only when a pause is due."""
        if trio.current_time() - self._rested_at > _WORK_SECONDS:
            await trio.sleep(_PAUSE_SECONDS)  # A checkpoint would not give disk threads the GIL.
            self._rested_at = trio.current_time()


async def read_through(context: Context) -> None:
    """Estimate each message. That is remembered, so planning and measuring are then quick."""
    pace = Pace()
    for entry in context.entries:
        if entry.for_model and entry.for_model.tokens:
            await pace.rest()
