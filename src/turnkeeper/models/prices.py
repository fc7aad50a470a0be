"""What a model call cost, from its tokens and the model's prices."""

from msgspec.structs import replace

from turnkeeper.config.schema import Prices
from turnkeeper.transcript.messages import Cost, Usage

_DAY_MS = 86_400_000
_FREE = Cost(0.0, 0.0, 0.0, 0.0, 0.0)


class Rate(Prices, frozen=True, omit_defaults=True):
    """Prices that apply to a whole call, if it meets every condition."""

    cache_write_hour: float | None = None
    """The price of writing to a cache that is kept for an hour, where that is offered."""
    min_prompt_tokens: int = 0
    """Cached tokens count towards this."""
    since_ms: int = 0
    daily_ms: tuple[int, int] = (0, _DAY_MS)
    """The start of a daily period, after midnight UTC, and its length."""

    def applies(self, prompt_tokens: int, now_ms: int) -> bool:
        """Whether a call with a prompt of this size, made at this time, meets the conditions."""
        start_ms, length_ms = self.daily_ms
        return (
            prompt_tokens >= self.min_prompt_tokens
            and now_ms >= self.since_ms
            and (now_ms - start_ms) % _DAY_MS < length_ms
        )


class VaryingPrices(Prices, frozen=True):
    """Prices that depend on the prompt's size, the date or the hour."""

    rates: tuple[Rate, ...] = ()
    """The last one that applies is charged, in place of the plain prices."""


def priced(usage: Usage, prices: Prices, now_ms: int) -> Usage:
    """Return `usage` with its total and its cost, for a call that was made at `now_ms`."""
    prompt_tokens = usage.prompt_tokens
    if isinstance(prices, VaryingPrices):
        rates = (rate for rate in reversed(prices.rates) if rate.applies(prompt_tokens, now_ms))
        prices = next(rates, prices)
    parts = (
        usage.input * prices.input / 1e6,
        usage.output * prices.output / 1e6,
        usage.cache_read * prices.cache_read / 1e6,
        usage.cache_write * prices.cache_write / 1e6,
    )
    cost = Cost(*parts, sum(parts)) if any(parts) else _FREE
    return replace(usage, total_tokens=prompt_tokens + usage.output, cost=cost)
