"""The windows and prices that providers publish, for models that the config does not describe.

`table.json` is exported from genai-prices by `tools/export_prices.py`; `LICENSE` is its licence.
The file is read at the first look-up, and a provider's models are decoded only when asked for.
"""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from turnkeeper.config.schema import Prices
from turnkeeper.models.prices import Rate, VaryingPrices

UNKNOWN_WINDOW = 128_000
TABLE_PATH = Path(__file__).with_name("table.json")

# Nobody else can host these, so an unlisted server that offers one is a proxy for its maker.
_PROPRIETARY = r"claude-|gemini-|grok-|gpt-\d|o\d"


class Published(msgspec.Struct, frozen=True):
    """What is published about one model."""

    context_window: int = UNKNOWN_WINDOW
    """The most tokens that a prompt may have."""
    prices: Prices = Prices()


class Names(msgspec.Struct, frozen=True, omit_defaults=True):
    """A set of lower-case names. Most need no pattern, which is slow to compile."""

    exact: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    pattern: str | None = None

    def __contains__(self, name: str) -> bool:
        return (
            name in self.exact
            or name.startswith(self.prefixes)
            or any(part in name for part in self.parts)
            or bool(self.pattern and re.search(self.pattern, name))
        )


class ModelRow(msgspec.Struct, frozen=True, array_like=True):
    """One model as one provider sells it."""

    names: Names
    window: int | None
    rates: tuple[Rate, ...]
    """The first has no conditions."""


class ProviderRow(msgspec.Struct, frozen=True):
    """One provider in the table."""

    aliases: Names
    url_pattern: str
    makes: Names
    """The models of which it is the maker."""
    resells: tuple[str, ...]
    """The providers whose models it also offers, at their prices."""
    models: msgspec.Raw
    """A list of `ModelRow`, in which the first match wins."""


class Table(msgspec.Struct, frozen=True):
    """The whole of `table.json`."""

    source: str
    providers: dict[str, ProviderRow]


@functools.lru_cache(maxsize=1024)
def look_up(
    provider: str, model_id: str, base_url: str | None = None, *, caches_for_an_hour: bool = False
) -> Published:
    """Find a model's window and prices.

    Args:
        provider: The provider's name in the config.
        model_id: The name by which the provider knows the model.
        base_url: The provider's address, if one is configured. A listed address outranks the name.
        caches_for_an_hour: Whether requests ask for the longer cache, whose writes cost more.

    Returns:
        The provider's own figures, or else the maker's. A model that is not listed has a window
        of `UNKNOWN_WINDOW`. It costs nothing, and nor does an open model on an unlisted server.
    """
    name = model_id.lower()
    bare_name = name.rpartition("/")[2]  # Routers put the maker first.
    sold = _find(_sellers(provider.lower(), base_url), name)
    made = None if sold and sold.window else _find(_makers(bare_name), bare_name)
    window = (sold and sold.window) or (made and made.window) or UNKNOWN_WINDOW
    charged = sold or (made if re.match(_PROPRIETARY, bare_name) else None)
    return Published(window, _prices(charged.rates, caches_for_an_hour) if charged else Prices())


def _sellers(provider: str, base_url: str | None) -> tuple[str, ...]:
    rows = _table().providers
    found = [key for key, row in rows.items() if base_url and re.match(row.url_pattern, base_url)]
    if provider in rows:
        found.append(provider)
    seller = next(iter(found or (k for k, row in rows.items() if provider in row.aliases)), None)
    return (seller, *rows[seller].resells) if seller else ()


def _makers(name: str) -> Iterable[str]:
    return (key for key, row in _table().providers.items() if name in row.makes)


def _find(providers: Iterable[str], name: str) -> ModelRow | None:
    # Routers write a snapshot's date as 20251211 where its maker writes 2025-12-11.
    spellings = dict.fromkeys((name, re.sub(r"-(20\d\d)(\d\d)(\d\d)\b", r"-\1-\2-\3", name)))
    rows = (
        row
        for provider in providers
        for spelling in spellings
        for row in _models(provider)
        if spelling in row.names
    )
    return next(rows, None)


def _prices(rates: tuple[Rate, ...], caches_for_an_hour: bool) -> Prices:
    if caches_for_an_hour:
        rates = tuple(replace(r, cache_write=r.cache_write_hour or r.cache_write) for r in rates)
    usual, others = rates[0], rates[1:]
    plain = (usual.input, usual.output, usual.cache_read, usual.cache_write)
    return VaryingPrices(*plain, others) if others else Prices(*plain)


@functools.cache
def _table() -> Table:
    return msgspec.json.decode(TABLE_PATH.read_bytes(), type=Table)


@functools.cache
def _models(provider: str) -> list[ModelRow]:
    return msgspec.json.decode(_table().providers[provider].models, type=list[ModelRow])
