import pytest

from turnkeeper.compaction.budget import Budget
from turnkeeper.config.schema import CompactionConfig


@pytest.mark.parametrize(
    ("window", "settings", "reserve", "keep"),
    [
        (200_000, {}, 20_000, 20_000),
        (200_000, {"reserve_tokens_floor": 0}, 16_384, 20_000),
        (200_000, {"reserve_tokens": 1000}, 20_000, 20_000),
        (200_000, {"reserve_tokens": 1000, "reserve_tokens_floor": 0}, 1000, 20_000),
        (200_000, {"keep_recent_tokens": 0}, 20_000, 0),
        (8192, {}, 2048, 3072),
        (8192, {"reserve_tokens": 50_000}, 4096, 2048),
        (8192, {"keep_recent_tokens": 50_000}, 2048, 3072),
    ],
)
def test_the_reserve_and_the_tail_are_capped_by_the_window(window, settings, reserve, keep):
    assert Budget.of(window, CompactionConfig(**settings)) == Budget(window, reserve, keep)


def test_compaction_is_needed_only_above_the_trigger():
    budget = Budget.of(8192, CompactionConfig())
    assert not budget.needs_compaction(6144)
    assert budget.needs_compaction(6145)


@pytest.mark.parametrize(
    ("window", "settings", "is_chosen", "trigger"),
    [
        (1_000_000, {}, False, 272_000),
        (200_000, {}, False, 180_000),
        (1_000_000, {}, True, 980_000),
        (1_000_000, {"reserve_tokens": 50_000}, False, 950_000),
        (1_000_000, {"reserve_tokens_floor": 20_000}, False, 980_000),
    ],
)
def test_the_trigger_is_capped_unless_the_config_sizes_it(window, settings, is_chosen, trigger):
    budget = Budget.of(window, CompactionConfig(**settings), is_chosen=is_chosen)
    assert budget.trigger_tokens == trigger
