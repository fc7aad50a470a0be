"""Charging each model call to the usage ledger. Every call of a runtime passes through here.

A call that the provider counted is charged by that count, even if its answer was of no use. A call
that it may bill but did not count is charged by an estimate: one that was cancelled, one that broke
off after it had streamed text, and any call to a server that reports no usage. A call that failed
before it said anything is free.
"""

from collections.abc import Callable

import trio

from turnkeeper.clock import Clock
from turnkeeper.compaction.budget import total_tokens
from turnkeeper.errors import ModelError
from turnkeeper.models.model import Completion, Model, ModelRequest
from turnkeeper.models.prices import priced
from turnkeeper.models.wrapper import ModelWrapper
from turnkeeper.runs.usage import Account
from turnkeeper.runtime.services.statistics import Statistics
from turnkeeper.storage.sql.usage import Ledger
from turnkeeper.transcript.messages import AssistantMessage, Usage
from turnkeeper.transcript.tokens import estimate_tokens


class Meter:
    """Prices calls, for the ledger and for the runtime's statistics."""

    def __init__(self, ledger: Ledger, statistics: Statistics, clock: Clock) -> None:
        self._ledger, self._statistics, self._clock = ledger, statistics, clock

    def around(self, model: Model, account: Account) -> Model:
        """`model`, with each of its calls charged to `account`."""
        return _MeteredModel(model, self, account)

    def charge(self, model: Model, account: Account, usage: Usage, *, estimated: bool) -> None:
        """Record one call."""
        usage = priced(usage, model.info.prices, self._clock.now_ms())
        self._ledger.charge(account, model.info.ref, usage, estimated=estimated)
        self._statistics.count_call(model.info.ref, usage)


class _MeteredModel(ModelWrapper):
    def __init__(self, inner: Model, meter: Meter, account: Account) -> None:
        super().__init__(inner)
        self._meter, self._account = meter, account

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        pieces: list[str] = []

        def show(piece: str) -> None:
            on_text(piece)
            pieces.append(piece)

        try:
            completion = await self.inner.complete(request, show)
        except BaseException as error:
            counted = error.usage if isinstance(error, ModelError) else None
            if counted or pieces or isinstance(error, trio.Cancelled):
                self._charge(request, counted, lambda: estimate_tokens("".join(pieces)))
            raise
        self._charge(request, completion.usage, lambda: AssistantMessage(completion.content).tokens)
        return completion

    def _charge(
        self, request: ModelRequest, counted: Usage | None, said: Callable[[], int]
    ) -> None:
        if counted and (counted.prompt_tokens or counted.output):
            self._meter.charge(self.inner, self._account, counted, estimated=False)
        else:
            asked = estimate_tokens(request.system) + total_tokens(request.messages)
            self._meter.charge(self.inner, self._account, Usage(asked, said()), estimated=True)
