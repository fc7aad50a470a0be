from datetime import datetime

import pytest

from turnkeeper.config.schema import Prices
from turnkeeper.models.prices import priced
from turnkeeper.models.published import UNKNOWN_WINDOW, look_up
from turnkeeper.transcript.messages import Usage


def dollars(published, usage, when="2027-01-01T12:00Z"):
    now_ms = int(datetime.fromisoformat(when).timestamp() * 1000)
    return priced(usage, published.prices, now_ms).cost.total


@pytest.mark.parametrize(
    ("provider", "model", "window"),
    [
        ("anthropic", "claude-sonnet-4-5-20250929", 200_000),
        ("anthropic", "Claude-Sonnet-5-5", 1_000_000),
        ("openai", "gpt-4o", 128_000),
        ("openai", "gpt-5", 272_000),  # 400,000 less the part that is for output.
        ("openai", "gpt-5.2-20251211", 272_000),
        ("azure", "gpt-5.2", 272_000),
        ("google", "gemini-2.5-pro", 1_048_576),
        ("moonshot", "kimi-k2.5", 262_144),
        ("xai", "grok-4.5", 500_000),
        ("openrouter", "openai/gpt-5", 272_000),
        ("company-proxy", "anthropic/claude-haiku-4-5", 200_000),
        ("openai", "not-released-yet", UNKNOWN_WINDOW),
        ("", "", UNKNOWN_WINDOW),
    ],
)
def test_windows(provider, model, window):
    assert look_up(provider, model).context_window == window


def test_each_kind_of_token_has_its_price():
    usage = Usage(input=1000, output=100, cache_read=10_000, cache_write=2000)
    cost = priced(usage, look_up("anthropic", "claude-haiku-4-5").prices, 0).cost
    assert (cost.input, cost.output, cost.cache_read, cost.cache_write) == pytest.approx(
        (0.001, 0.0005, 0.001, 0.0025)
    )
    for_an_hour = look_up("anthropic", "claude-haiku-4-5", caches_for_an_hour=True)
    assert dollars(for_an_hour, Usage(cache_write=2000)) == pytest.approx(0.004)


def test_cached_tokens_count_towards_a_tier_which_then_prices_the_whole_call():
    model = look_up("openai", "gpt-5.5")
    assert dollars(model, Usage(2000, 1000, 270_000)) == pytest.approx(0.01 + 0.03 + 0.135)
    assert dollars(model, Usage(2001, 1000, 270_000)) == pytest.approx(0.02001 + 0.045 + 0.27)


@pytest.mark.parametrize(
    ("when", "price"),
    [("2026-08-16T12:00Z", 0.435), ("2027-01-01T03:59Z", 1.32), ("2027-01-01T04:00Z", 0.66)],
)
def test_a_price_follows_the_date_and_the_hour(when, price):
    model = look_up("deepseek", "deepseek-v4-pro")
    assert dollars(model, Usage(1_000_000), when) == pytest.approx(price)


def test_a_listed_address_outranks_the_providers_name():
    at_groq = look_up("openai", "llama-3.3-70b-versatile", "https://api.groq.com/openai/v1")
    assert at_groq == look_up("groq", "llama-3.3-70b-versatile")
    assert at_groq.prices.input > 0


def test_an_unlisted_server_charges_only_for_what_it_cannot_host_itself():
    url = "http://127.0.0.1:8000/v1"
    assert look_up("mine", "gpt-4o", url).prices == look_up("openai", "gpt-4o").prices != Prices()
    for name in ("gpt-oss-20b", "deepseek-r1", "mistral-7b"):
        assert look_up("mine", name, url).prices == look_up("ollama", name).prices == Prices()
