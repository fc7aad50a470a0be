"""Retries of one model, and then the next model of the chain."""

import random
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio
from msgspec.structs import replace

from turnkeeper.errors import ModelError
from turnkeeper.models.model import Model

T = TypeVar("T")

ATTEMPTS = 3
FIRST_BACK_OFF_SECONDS = 0.5
PATIENCE_SECONDS = 10
"""How long `Retry-After` is waited for in place, in all. Then a run falls back or is parked."""

_TRANSIENT = {"rate_limit", "overloaded", "server_error", "timeout", "unreachable", "empty_reply"}


class NotAskedError(ModelError):
    """No request was sent, as the model is known to be out. `cause` is what it last failed with."""

    def __init__(self, cause: ModelError) -> None:
        super().__init__(cause.kind, str(cause), retry_after_seconds=cause.retry_after_seconds)


class ChainError(ModelError):
    """Every model of a chain has failed. It has the first model's kind, and names every cause."""

    def __init__(self, failures: Sequence[tuple[Model, ModelError]]) -> None:
        causes = [
            str(error) if model.info.ref in str(error) else f"{model.info.ref}: {error}"
            for model, error in failures
        ]
        _, first = failures[0]
        super().__init__(
            first.kind,
            causes[0] if len(causes) == 1 else "Every model failed. " + " | ".join(causes),
            retry_after_seconds=first.retry_after_seconds,
            waiting_helps=any(error.waiting_helps for _, error in failures),
            filtered=first.filtered,
        )
        self.failures = {model.info.ref: error for model, error in failures}
        """Each model's last error, by `provider/model`, in the order that they were asked."""


async def call_with_fallback(
    chain: Sequence[Model],
    attempt: Callable[[Model], Awaitable[T]],
    *,
    on_fallback: Callable[[Model, ModelError], None] | None = None,
    last_patience_seconds: float = PATIENCE_SECONDS,
) -> T:
    """Return what `attempt` returns for the first model of `chain` that answers.

    `on_fallback` is given the model that failed and its error, before the next one is tried.
    `last_patience_seconds` is how long the last model's `Retry-After` is waited for, in all.
    Raises `ChainError`; or an overflow at once, because only the caller can shrink the request.
    """
    failures: list[tuple[Model, ModelError]] = []
    for model in chain:
        is_last = len(failures) == len(chain) - 1
        try:
            try:
                return await attempt(model)
            except ModelError as error:
                patience = last_patience_seconds if is_last else PATIENCE_SECONDS
                if not _is_worth_waiting_for(error, patience):
                    raise
                await trio.sleep(_back_off_seconds(error, 1))
                patience -= error.retry_after_seconds or 0
            return await _retry(model, attempt, patience)
        except ModelError as error:
            if error.kind == "overflow":
                _correct_window(model, error)
                raise
            await trio.lowlevel.checkpoint_if_cancelled()  # An abort wins over the next model.
            failures.append((model, error))
            if on_fallback and not is_last:
                on_fallback(model, error)
    raise ChainError(failures)


async def _retry(model: Model, attempt: Callable[[Model], Awaitable[T]], patience: float) -> T:
    """The attempts after the first, which is made without tenacity because its set-up is slow."""
    import tenacity

    def wait_seconds(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, ModelError)
        return _back_off_seconds(error, state.attempt_number + 1)

    async def next_attempt() -> T:
        return await attempt(model)

    retrying = tenacity.AsyncRetrying(
        sleep=trio.sleep,
        retry=tenacity.retry_if_exception(lambda error: _is_worth_waiting_for(error, patience)),
        stop=tenacity.stop_after_attempt(ATTEMPTS - 1),
        wait=wait_seconds,
        reraise=True,
    )
    return await retrying(next_attempt)


def _is_worth_waiting_for(error: BaseException, patience: float) -> bool:
    return (
        isinstance(error, ModelError)
        and not isinstance(error, NotAskedError)
        and error.kind in _TRANSIENT
        and error.waiting_helps
        and (error.retry_after_seconds or 0) <= patience
    )


def _back_off_seconds(error: ModelError, failures: int) -> float:
    back_off = FIRST_BACK_OFF_SECONDS * 2.0 ** (failures - 1)
    return max(error.retry_after_seconds or 0, back_off / 2) + random.uniform(0, back_off)


def _correct_window(model: Model, overflow: ModelError) -> None:
    if overflow.limit_tokens and overflow.limit_tokens < model.info.context_window:
        model.info = replace(model.info, context_window=overflow.limit_tokens)
