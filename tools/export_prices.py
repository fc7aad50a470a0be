"""Export windows and prices from genai-prices to the table that Turnkeeper ships.

The package itself imports Pydantic and takes 0.4 s to load, so it is not a dependency. To update
the table, raise the pin in the `prices` group of pyproject.toml, and run:

    uv run --group prices tools/export_prices.py

`pytest -m prices` checks the shipped table against the pinned version.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, time
from decimal import Decimal
from importlib.metadata import version
from typing import Any

import msgspec
from genai_prices import types
from genai_prices.data import providers

from turnkeeper.models.prices import Rate
from turnkeeper.models.published import TABLE_PATH, ModelRow, Names, ProviderRow, Table

DAY_MS = 86_400_000
OPENAI_OUTPUT_TOKENS = 128_000
ROUTER = next(provider for provider in providers if provider.id == "openrouter")


def export() -> bytes:
    """The table as JSON, with one model on each line so that an update can be reviewed."""
    source = (
        f"genai-prices {version('genai-prices')}, https://github.com/pydantic/genai-prices, "
        "MIT licence, copyright Pydantic Services Inc. Exported by tools/export_prices.py."
    )
    rows = {provider.id: provider_row(provider) for provider in providers}
    return msgspec.json.encode(Table(source, rows)) + b"\n"


def provider_row(provider: types.Provider) -> ProviderRow:
    models = (
        ModelRow(names(model.match), window(provider, model), tuple(rates(model)))
        for model in provider.models
    )
    return ProviderRow(
        aliases=names(provider.provider_match),
        url_pattern=provider.api_pattern,
        makes=names(provider.model_match),
        resells=tuple(provider.fallback_model_providers or ()),
        models=msgspec.Raw(b"[\n%b\n]" % b",\n".join(map(msgspec.json.encode, models))),
    )


def window(provider: types.Provider, model: types.ModelInfo) -> int | None:
    """The most tokens in a prompt. OpenRouter's figure fills a gap in the maker's."""
    tokens = model.context_window
    if not tokens and provider.model_match:
        maker = {"mistral": "mistralai"}.get(provider.id, provider.id)
        routed = ROUTER.find_model(f"{maker}/{model.id}")
        tokens = routed.context_window if routed else None
    # From GPT-5 on, a part of the window can only be used for output.
    if tokens and tokens >= 400_000 and re.search(r"\bgpt-[5-9]", model.id):
        return tokens - OPENAI_OUTPUT_TOKENS
    return tokens


def rates(model: types.ModelInfo) -> Iterator[Rate]:
    """A rate for each tier of each period, in the order in which later ones win."""
    periods = model.prices
    if isinstance(periods, types.ModelPrice):
        periods = [types.ConditionalPrice(prices=periods)]
    for period in periods:
        listed = period.prices
        # A cached token with no price of its own costs what any other input token does.
        cache_read, cache_write = (
            listed.input_mtok if price is None else price
            for price in (listed.cache_read_mtok, listed.cache_write_mtok)
        )
        prices = {
            "input": listed.input_mtok,
            "output": listed.output_mtok,
            "cache_read": cache_read,
            "cache_write": cache_write,
            "cache_write_hour": listed.cache_write_1h_mtok,
        }
        tiered = [price for price in prices.values() if isinstance(price, types.TieredPrices)]
        for size in sorted({0, *(tier.start + 1 for price in tiered for tier in price.tiers)}):
            dollars = {key: at_size(p, size) for key, p in prices.items() if p is not None}
            yield Rate(**dollars, min_prompt_tokens=size, **conditions(period.constraint))


def at_size(price: Decimal | types.TieredPrices, prompt_tokens: int) -> float:
    if isinstance(price, types.TieredPrices):
        passed = [tier.price for tier in price.tiers if prompt_tokens > tier.start]
        price = passed[-1] if passed else price.base
    return float(price)


def conditions(constraint: object) -> dict[str, Any]:
    match constraint:
        case None:
            return {}
        case types.StartDateConstraint(day):
            return {"since_ms": int(datetime.combine(day, time(), UTC).timestamp()) * 1000}
        case types.TimeOfDateConstraint(start, end):
            start_ms, end_ms = after_midnight_ms(start), after_midnight_ms(end)
            return {"daily_ms": (start_ms, (end_ms - start_ms) % DAY_MS)}
    raise NotImplementedError(constraint)


def after_midnight_ms(moment: time) -> int:
    on_a_day = datetime.combine(datetime(2000, 1, 1), moment, moment.tzinfo or UTC)
    return int(on_a_day.timestamp()) * 1000 % DAY_MS


def names(clause: object) -> Names:
    exact, prefixes, parts, patterns = [], [], [], []
    for choice in choices(clause):
        match choice:
            case types.ClauseEquals(text):
                exact.append(text.lower())
            case types.ClauseStartsWith(text):
                prefixes.append(text.lower())
            case types.ClauseContains(text):
                parts.append(text.lower())
            case _:
                patterns.append(pattern(choice))
    return Names(tuple(exact), tuple(prefixes), tuple(parts), "|".join(patterns) or None)


def choices(clause: object) -> list[object]:
    if isinstance(clause, types.ClauseOr):
        return [choice for inner in clause.or_ for choice in choices(inner)]
    return [] if clause is None else [clause]


def pattern(clause: object) -> str:
    """The clause as a pattern to search for in a lower-case name."""
    match clause:
        case types.ClauseEquals(text):
            return f"^{re.escape(text.lower())}$"
        case types.ClauseStartsWith(text):
            return f"^{re.escape(text.lower())}"
        case types.ClauseEndsWith(text):
            return f"{re.escape(text.lower())}$"
        case types.ClauseContains(text):
            return re.escape(text.lower())
        case types.ClauseRegex(regex):
            return regex
        case types.ClauseOr(clauses):
            return "|".join(map(pattern, clauses))
        case types.ClauseAnd(clauses):
            return "^" + "".join(f"(?=.*(?:{pattern(inner)}))" for inner in clauses)
    raise NotImplementedError(clause)


if __name__ == "__main__":
    TABLE_PATH.write_bytes(export())
