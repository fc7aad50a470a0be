"""One timer for all actors. A cancel scope for each wait would cost more than a step does."""

import heapq
import math
from collections.abc import Callable
from itertools import count

import trio


class Alarms:
    def __init__(self) -> None:
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._sleep = trio.CancelScope()

    def set(self, deadline: float, ring: Callable[[], None]) -> None:
        heapq.heappush(self._due, (deadline, next(self._order), ring))
        if deadline < self._sleep.deadline:
            self._sleep.deadline = deadline

    async def serve(self) -> None:
        while True:
            with trio.move_on_at(self._due[0][0] if self._due else math.inf) as self._sleep:
                await trio.sleep_forever()
            while self._due and self._due[0][0] <= trio.current_time():
                heapq.heappop(self._due)[2]()
