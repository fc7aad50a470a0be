"""Real files with no threads, so that trio's `MockClock` can tell when every task is waiting."""

from collections.abc import Callable
from typing import TypeVar

import trio

from turnkeeper.disk import Disk

T = TypeVar("T")


class InlineDisk(Disk):
    """Does real file operations on the event loop, so that mock time cannot pass during one."""

    async def _off_loop(self, job: Callable[[], T]) -> T:
        await trio.lowlevel.cancel_shielded_checkpoint()
        try:
            return job()
        finally:
            await trio.lowlevel.cancel_shielded_checkpoint()
