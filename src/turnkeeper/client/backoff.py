"""How long to wait before connecting again, and when to give up."""

import logging
import random

import trio

from turnkeeper.client.link import Dialling
from turnkeeper.errors import UnavailableError

logger = logging.getLogger(__name__)

FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.1, 10


class Backoff:
    """The waits between attempts to connect. They double, with jitter, for `reconnect_seconds`."""

    def __init__(self, dialling: Dialling) -> None:
        self._dialling = dialling
        self._give_up_at: float | None = None
        self._seconds = FIRST_WAIT_SECONDS

    def connected(self) -> None:
        if self._give_up_at is not None:
            logger.info("Connected to %s again.", self._dialling)
        self._give_up_at, self._seconds = None, FIRST_WAIT_SECONDS

    async def wait(self, error: UnavailableError) -> None:
        """Raises `error` when it is time to give up."""
        now = trio.current_time()
        if self._give_up_at is None:
            self._give_up_at = now + self._dialling.reconnect_seconds
            if self._dialling.reconnect_seconds:
                logger.warning("%s Reconnecting.", error)
        if now >= self._give_up_at:
            raise error
        await trio.sleep_until(min(now + self._seconds * random.uniform(0.5, 1), self._give_up_at))
        self._seconds = min(self._seconds * 2, LONGEST_WAIT_SECONDS)
