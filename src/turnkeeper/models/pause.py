"""One session's 429 or 529 holds back every session's requests to that model."""

import random
from collections.abc import Callable

import trio

from turnkeeper.errors import ModelError
from turnkeeper.models.fallback import PATIENCE_SECONDS
from turnkeeper.models.model import Completion, Model, ModelInfo, ModelRequest

DEFAULT_PAUSE_SECONDS = 1.0
MAX_PAUSE_SECONDS = 300.0
"""A provider may ask for hours. Asking again now and then notices a limit that was raised."""
_SPREAD_SECONDS = 0.25


class Pausing:
    """A model that sends nothing while its provider has asked for quiet.

    A caller waits out a short pause. A long one is raised, so that the caller can fall back.
    """

    def __init__(self, model: Model) -> None:
        self.inner = model
        self._cause: ModelError | None = None
        self._until = 0.0

    @property
    def info(self) -> ModelInfo:
        return self.inner.info

    @info.setter
    def info(self, info: ModelInfo) -> None:
        self.inner.info = info

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        if self._cause:
            await self._wait(self._cause)
        # An abort can pass unnoticed during a write, and a model may send before it first waits.
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            return await self.inner.complete(request, on_text)
        except ModelError as error:
            if _asks_for_quiet(error):
                asked = error.retry_after_seconds
                seconds = DEFAULT_PAUSE_SECONDS if asked is None else min(asked, MAX_PAUSE_SECONDS)
                until = trio.current_time() + seconds
                self._until = max(self._until, until) if self._cause else until
                self._cause = error
            raise

    async def _wait(self, cause: ModelError) -> None:
        limit = trio.current_time() + PATIENCE_SECONDS
        while (left := self._until - trio.current_time()) > 0:
            if self._until > limit:
                raise ModelError(cause.kind, str(cause), retry_after_seconds=left)
            await trio.sleep(left + random.uniform(0, _SPREAD_SECONDS))
        self._cause = None


def _asks_for_quiet(error: ModelError) -> bool:
    """A request that is too large for any minute's allowance is that session's own trouble."""
    return error.kind in ("rate_limit", "overloaded") and error.waiting_helps
