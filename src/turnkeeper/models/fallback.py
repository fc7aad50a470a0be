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
"""The longest `Retry-After` that is waited for while another model could answer."""
LAST_PATIENCE_SECONDS = 60

_TRANSIENT = {"rate_limit", "overloaded", "server_error", "timeout", "unreachable", "empty_reply"}


async def call_with_fallback(
    chain: Sequence[Model],
    attempt: Callable[[Model], Awaitable[T]],
    *,
    on_fallback: Callable[[Model, ModelError], None] | None = None,
) -> T:
    """What `attempt` returns for the first model of `chain` that answers.

    `on_fallback` is given the model that failed and its error, before the next one is tried.
    An overflow is raised at once, because only the caller can shrink the request.
    """
    failures: list[tuple[Model, ModelError]] = []
    for model in chain:
        is_last = len(failures) == len(chain) - 1
        try:
            try:
                return await attempt(model)
            except ModelError as error:
                patience = LAST_PATIENCE_SECONDS if is_last else PATIENCE_SECONDS
                return await _retry(model, attempt, error, patience)
        except ModelError as error:
            if error.kind == "overflow":
                _correct_window(model, error)
                raise
            failures.append((model, error))
            if on_fallback and not is_last:
                on_fallback(model, error)
    raise _chain_failure(failures)


async def _retry(
    model: Model, attempt: Callable[[Model], Awaitable[T]], first: ModelError, patience: float
) -> T:
    """Carry on after a first attempt that was made without tenacity, whose set-up is slow."""
    import tenacity

    latest = first

    def is_worth_waiting_for(error: BaseException) -> bool:
        return (
            isinstance(error, ModelError)
            and error.kind in _TRANSIENT
            and error.waiting_helps
            and (error.retry_after_seconds or 0) <= patience
        )

    def wait_seconds(state: tenacity.RetryCallState) -> float:
        back_off = FIRST_BACK_OFF_SECONDS * 2.0 ** (state.attempt_number - 1)
        return max(latest.retry_after_seconds or 0, back_off / 2) + random.uniform(0, back_off)

    async def next_attempt() -> T:
        nonlocal latest
        if retrying.statistics["attempt_number"] == 1:
            raise first
        try:
            return await attempt(model)
        except ModelError as error:
            latest = error
            raise

    retrying = tenacity.AsyncRetrying(
        sleep=trio.sleep,
        retry=tenacity.retry_if_exception(is_worth_waiting_for),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=wait_seconds,
        reraise=True,
    )
    try:
        return await retrying(next_attempt)
    except ModelError:
        await trio.lowlevel.checkpoint_if_cancelled()  # An abort wins over the next model.
        raise


def _correct_window(model: Model, overflow: ModelError) -> None:
    if overflow.limit_tokens and overflow.limit_tokens < model.info.context_window:
        model.info = replace(model.info, context_window=overflow.limit_tokens)


def _chain_failure(failures: Sequence[tuple[Model, ModelError]]) -> ModelError:
    """One error of the first model's kind, which names every model and its cause."""
    causes = [
        str(error) if model.info.ref in str(error) else f"{model.info.ref}: {error}"
        for model, error in failures
    ]
    _, first = failures[0]
    return ModelError(
        first.kind,
        causes[0] if len(causes) == 1 else "Every model failed. " + " | ".join(causes),
        retry_after_seconds=first.retry_after_seconds,
        waiting_helps=any(error.waiting_helps for _, error in failures),
    )
