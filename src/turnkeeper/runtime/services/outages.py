"""Telling an outage from a failure, and waiting for its end. `models.health` tracks each model."""

from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import cast

import trio

from turnkeeper.errors import ModelError, ModelFault, TurnkeeperError
from turnkeeper.models.fallback import ChainError, NotAskedError
from turnkeeper.models.health import (
    GuardedModel,
    ModelHealth,
    ModelStatus,
    asks_for_quiet,
    may_be_outage,
)
from turnkeeper.models.model import Model
from turnkeeper.models.ramp import CAREFUL_FOR_SECONDS
from turnkeeper.runs.record import Outage
from turnkeeper.runs.usage import Account
from turnkeeper.runtime.services.meter import Meter
from turnkeeper.storage.interface import Storage
from turnkeeper.turn.spans import traced

_SET_UP_WRONGLY = ("auth", "billing", "model_not_found")
_PROBES = Account("", "", "", "probe")


class Outages:
    """The health of every model that this runtime has used. Probes run in `nursery`."""

    def __init__(self, storage: Storage, meter: Meter, nursery: trio.Nursery) -> None:
        self._storage, self._meter, self._nursery = storage, meter, nursery
        self._health: dict[str, ModelHealth] = {}
        self._addresses: dict[str, str] = {}
        self._guarded: dict[int, GuardedModel] = {}
        self._answered: set[str] = set()
        self._expected: dict[str, ModelError] = {}

    def guarded(self, models: Iterable[Model], account: Account) -> Sequence[Model]:
        """The catalog's `models`, in the form in which sessions may call them, on `account`."""
        guards = (self._guarded.get(id(model)) or self._guard(model) for model in models)
        return [g.around(traced(self._meter.around(g.inner, account), account)) for g in guards]

    def statuses(self) -> list[ModelStatus]:
        """How each model was last seen. One that no run has needed yet is not listed."""
        return [health.status() for health in self._health.values()]

    def expect(self, outage: Outage) -> None:
        """Probe these models before their first call, as they were out before a restart."""
        for ref in outage.models:
            self._expected[ref] = ModelError(cast(ModelFault, outage.kind), outage.reason)

    async def explain(self, error: ChainError) -> Outage | None:
        """The outage that made a chain fail, or `None` if waiting would not help.

        The first model that is set up rightly decides. If that one has rejected this very request,
        the run does not wait for a fallback that happens to be out as well.
        """
        out = []
        for ref, failure in error.failures.items():
            if failure.kind in _SET_UP_WRONGLY or await self._is_wrong_address(ref, failure):
                continue
            if await self._is_out(ref, failure):
                out.append(ref)
            elif not out:
                return None
        return Outage(tuple(out), error.failures[out[0]].kind, str(error)) if out else None

    def was_down(self, error: ChainError, asked_at: float, failed_before: Container[str]) -> bool:
        """Whether a model that is up now may have been down, or shaky, when it failed this chain.

        An outage can end between a run's last call and the probe. So a model's first failure is
        never the run's own. `failed_before` names the models that have had theirs.
        """
        return any(
            isinstance(failure, NotAskedError)
            or self._health[ref].came_back_at + CAREFUL_FOR_SECONDS > asked_at
            or (
                ref not in failed_before
                and (failure.kind != "unreachable" or self._addresses[ref] in self._answered)
            )
            for ref, failure in error.failures.items()
            if may_be_outage(failure) and not self._health[ref].cause
        )

    async def has_just_ended(self, error: ChainError) -> bool:
        """Whether a model that this chain passed over, on an earlier probe's word, answers now."""
        for ref, failure in error.failures.items():
            is_unasked = isinstance(failure, NotAskedError) and not asks_for_quiet(failure)
            if is_unasked and await self._health[ref].has_just_come_back():
                return True
        return False

    async def wait_for_end(self, outage: Outage, deadline: float) -> bool:
        """Return `True` once any of its models answers, or `False` if none does by the deadline."""
        is_over = False

        async def wait_for(health: ModelHealth) -> None:
            nonlocal is_over
            if await health.wait_until_back(deadline):
                is_over = True
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for ref in outage.models:
                nursery.start_soon(wait_for, self._health[ref])
        return is_over

    async def _is_out(self, ref: str, failure: ModelError) -> bool:
        if not may_be_outage(failure):
            return False
        health = self._health[ref]
        if asks_for_quiet(failure) or not isinstance(failure, NotAskedError):
            health.suspect(failure)
        return asks_for_quiet(failure) or await health.is_out()

    async def _is_wrong_address(self, ref: str, failure: ModelError) -> bool:
        address = self._addresses[ref]
        if failure.kind != "unreachable" or address in self._answered:
            return False
        with suppress(TurnkeeperError):  # If storage is away as well, the run is better kept.
            if not await self._storage.has_answered(address):
                return True
            self._answered.add(address)
        return False

    def _guard(self, model: Model) -> GuardedModel:
        ref = model.info.ref
        if ref not in self._health:
            self._health[ref] = ModelHealth(
                self._meter.around(model, _PROBES), self._nursery.start_soon
            )
            self._addresses[ref] = getattr(model, "address", ref)
            if cause := self._expected.pop(ref, None):
                self._health[ref].suspect(cause)
        on_answer = partial(self._on_answer, self._addresses[ref])
        self._guarded[id(model)] = guarded = GuardedModel(model, self._health[ref], on_answer)
        return guarded

    def _on_answer(self, address: str) -> None:
        if address not in self._answered:
            self._answered.add(address)
            self._nursery.start_soon(self._remember, address)

    async def _remember(self, address: str) -> None:
        try:
            if not await self._storage.has_answered(address):
                await self._storage.note_answered(address)
        except TurnkeeperError:
            self._answered.discard(address)  # The next answer tries again.
