"""Reads every flowing reply on one short tick, so that no task wakes for a token or a piece.

Invariants:

- While any task waits here, exactly one of them is the leader. It sleeps from tick to tick and
  works for all. So the poller has no task of its own, and costs nothing while no reply flows.
- A tick asks once which sockets have something, reads those, and then passes on the pieces that
  are due. A waiter leaves at the tick that finds its reply ended, silent, or in need of its task.
- A reply is *steady* while every tick finds more of it. In a crowd, such a reply is read only when
  a piece is due, or when a tick finds no more: it has not ended before that.
- The times of long waits are rounded up to the end of a round of ticks, so that pieces share sends
  and crossings to other threads. But one tick passes on only a share of a crowd's pieces, oldest
  first, because a reply that has ended waits until the tick is over.
- A leader that leaves, for whatever reason, hands over to the newest waiter.
"""

import fcntl
import math
import select
from array import array
from collections.abc import Callable
from operator import attrgetter
from termios import FIONREAD

import trio

TICK_SECONDS = 0.014
"""How late the end of a reply may be noticed; twice this for a steady reply in a crowd."""
ROUND_SECONDS = 4 * TICK_SECONDS
_TICK_SECONDS_PER_WAITER = 0.00005
"""Past some 300 replies the tick grows, so that reading never takes over a tenth of the core."""
_PIECES_PER_TICK = 24
_SHARE_PER_TICK = 1 / 8
CROWD = 16
STEADY_TICKS = 4


class _Waiter:
    __slots__ = (
        "due_at",
        "fd",
        "pass_on",
        "receive",
        "seen_at",
        "steady_from",
        "unread_bytes",
        "woken",
    )

    def __init__(
        self, fd: int, receive: Callable[[], bool], pass_on: Callable[[], float], due_at: float
    ) -> None:
        self.fd, self.receive, self.pass_on, self.due_at = fd, receive, pass_on, due_at
        self.woken = trio.Event()
        """Is set when the waiter may leave, or must lead."""
        self.seen_at = self.steady_from = -1
        """The last tick that found more, and the one from which the reply counts as steady."""
        self.unread_bytes = 0
        """What the last tick left in the socket."""

    def is_steady(self, tick: int, count: "array[int]") -> bool:
        """Call this at each tick that finds the socket readable. `count` is scratch space."""
        if self.seen_at != tick - 1:
            self.steady_from = tick + STEADY_TICKS
        if tick >= self.steady_from:
            fcntl.ioctl(self.fd, FIONREAD, count)
            if count[0] == self.unread_bytes:
                return False
            self.unread_bytes = count[0]
        self.seen_at = tick
        return tick >= self.steady_from

    def read(self) -> bool:
        self.unread_bytes = 0
        return self.receive()


class Poller:
    """One serves all the connections of a runtime."""

    def __init__(self) -> None:
        self._waiters: dict[int, _Waiter] = {}
        self._sockets = select.poll()
        self._leader: _Waiter | None = None
        self._ticks = 0

    async def poll(
        self, fd: int, receive: Callable[[], bool], pass_on: Callable[[], float], seconds: float
    ) -> None:
        """Have `receive` called on each tick at which `fd` is readable, until it returns `True`.

        `pass_on` is called after `seconds`. It returns the seconds until its next call, or 0 to
        end the wait. Both are called from any task, so they must neither wait nor raise.
        """
        due_at = _due_at(trio.current_time(), seconds)
        self._waiters[fd] = waiter = _Waiter(fd, receive, pass_on, due_at)
        self._sockets.register(fd, select.POLLIN)
        try:
            if self._leader:
                await waiter.woken.wait()
            else:
                self._leader = waiter
            while fd in self._waiters:
                tick = max(TICK_SECONDS, len(self._waiters) * _TICK_SECONDS_PER_WAITER)
                now = trio.current_time()
                next_tick = _rounded_up(now + tick / 10, tick)
                is_alone = len(self._waiters) == 1
                await trio.sleep_until(min(next_tick, waiter.due_at) if is_alone else next_tick)
                self._tick()
        finally:
            if fd in self._waiters:
                self._let_go(waiter)
            if self._leader is waiter:
                self._leader = next(reversed(self._waiters.values()), None)
                if self._leader:
                    self._leader.woken.set()

    def _tick(self) -> None:
        waiters, now = self._waiters, trio.current_time()
        self._ticks += 1
        is_crowd, count = len(waiters) > CROWD, array("i", [0])
        for fd, _ in self._sockets.poll(0):
            waiter = waiters[fd]
            if not (is_crowd and waiter.is_steady(self._ticks, count)) and waiter.read():
                self._let_go(waiter)
        due = [waiter for waiter in waiters.values() if waiter.due_at <= now]
        due.sort(key=attrgetter("due_at"))
        for waiter in due[: max(_PIECES_PER_TICK, int(len(waiters) * _SHARE_PER_TICK))]:
            must_leave = waiter.unread_bytes and waiter.read()
            if not must_leave and (seconds := waiter.pass_on()):
                waiter.due_at = _due_at(now, seconds)
            else:
                self._let_go(waiter)

    def _let_go(self, waiter: _Waiter) -> None:
        del self._waiters[waiter.fd]
        self._sockets.unregister(waiter.fd)
        waiter.woken.set()


def _due_at(now: float, seconds: float) -> float:
    is_long = seconds >= ROUND_SECONDS / 2
    return _rounded_up(now + seconds, ROUND_SECONDS) if is_long else now + seconds


def _rounded_up(time: float, step: float) -> float:
    return math.ceil(time / step) * step
