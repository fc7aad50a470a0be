"""The shipped table, checked against the version of genai-prices that is pinned."""

import itertools
from datetime import datetime

import pytest

from turnkeeper.models.prices import priced
from turnkeeper.models.published import TABLE_PATH, look_up
from turnkeeper.transcript.messages import Usage

pytestmark = pytest.mark.prices

USAGES = (Usage(900, 70, 5000, 300), Usage(150_000, 2000, 130_000, 9000))
TIMES = [datetime.fromisoformat(when) for when in ("2026-03-01T17:00Z", "2027-01-01T02:30Z")]


def test_the_table_is_what_the_script_exports():
    from tools.export_prices import export

    assert TABLE_PATH.read_bytes() == export(), "Run tools/export_prices.py."


def test_every_model_costs_what_genai_prices_says():
    import genai_prices
    from genai_prices.data import providers

    compared = 0
    for provider in providers:
        for name in (model.id for model in provider.models):
            if not (model := provider.find_model(name)):
                continue  # Its id in the list is not a name that the provider takes.
            prices = look_up(provider.id, name).prices
            for usage, when in itertools.product(USAGES, TIMES):
                counts = genai_prices.Usage(
                    input_tokens=usage.prompt_tokens,
                    output_tokens=usage.output,
                    cache_read_tokens=usage.cache_read,
                    cache_write_tokens=usage.cache_write,
                )
                theirs = model.calc_price(counts, provider, genai_request_timestamp=when)
                ours = priced(usage, prices, int(when.timestamp() * 1000)).cost.total
                expected = float(theirs.input_price + theirs.output_price)
                assert ours == pytest.approx(expected), (provider.id, name, usage, when)
                compared += 1
    assert compared > 8000
