import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeeper.config.units import ByteSize, Duration, Retention, RunRetention

SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


@pytest.mark.parametrize(
    ("kind", "written", "expected"),
    [
        (Duration, "1h30m", 5400),
        (Duration, " 1.5 H ", 5400),
        (Duration, "5", 300),
        (Duration, "0m", 0),
        (Retention, 30, 30 * 86_400),
        (Retention, 0.5, 43_200),
        (Retention, "7", 7 * 86_400),
        (Retention, False, math.inf),
        (RunRetention, "7", 7 * 3600),
        (RunRetention, False, math.inf),
        (ByteSize, "20mb", 20 * 2**20),
        (ByteSize, "1.5 K", 1536),
        (ByteSize, 500.0, 500),
        (ByteSize, "500", 500),
    ],
)
def test_a_quantity_is_read_in_its_unit(kind, written, expected):
    parsed = kind.parse(written)
    assert (type(parsed), parsed) == (kind, expected)


@pytest.mark.parametrize("kind", [Duration, Retention, RunRetention, ByteSize])
@pytest.mark.parametrize(
    "written",
    ["", "-1", "-5m", "1,5m", "1m30", "3mo", "m", "9" * 400, -1, True, [], math.nan, math.inf],
    ids=lambda written: repr(written)[:10],
)
def test_nonsense_is_refused(kind, written):
    with pytest.raises(ValueError, match="expected"):
        kind.parse(written)


@given(st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from(list(SECONDS))), min_size=1))
def test_a_duration_is_the_sum_of_its_terms(terms):
    text = "".join(f"{count}{unit}" for count, unit in terms)
    assert Duration.parse(text) == pytest.approx(sum(n * SECONDS[unit] for n, unit in terms))


@given(st.integers(0, 8000), st.sampled_from(list(enumerate(["b", "KB", "mb", " Gb", "t"]))))
def test_sizes_go_in_powers_of_1024(count, unit):
    power, name = unit
    assert ByteSize.parse(f"{count}{name}") == count * 1024**power


@given(st.text("019.-+ emshd") | st.text() | st.floats() | st.integers())
def test_a_retention_is_refused_or_is_a_positive_finite_time(written):
    with suppress(ValueError):
        assert 0 < Retention.parse(written) < math.inf
