from hypothesis import given
from hypothesis import strategies as st

from tests.compaction.conversations import calls, prose, reply, result, user
from turnkeeper.compaction.budget import total_tokens
from turnkeeper.compaction.pruning import prune
from turnkeeper.config.schema import HardClear, PruningConfig, ToolPolicy
from turnkeeper.transcript.messages import Image, Text, ToolResultMessage

ON = PruningConfig(mode="cache-ttl")
TTL_MS = 300_000


def turn(at_ms, name="lookup"):
    return [
        user("Look.", timestamp=at_ms),
        calls("a", name=name, timestamp=at_ms),
        result("a", prose(2000), name, timestamp=at_ms),
        reply("Seen.", timestamp=at_ms),
    ]


def after_a_pause(turns, pause_ms=TTL_MS):
    return [*turns, user("Back.", timestamp=1000 + pause_ms)]


def trimmed(messages):
    results = [message for message in messages if isinstance(message, ToolResultMessage)]
    return [len(message.text) < 8000 for message in results]


def test_old_results_are_trimmed_after_a_pause_and_the_last_ones_spared():
    messages = after_a_pause(turn(1000) * 4)
    pruned = prune(messages, ON, 20_000)
    assert trimmed(pruned) == [True, True, True, False]
    assert "[trimmed: 5000 characters left out]" in pruned[2].text


def test_nothing_is_pruned_when_off_or_warm_or_small():
    cold, warm = after_a_pause(turn(1000) * 4), after_a_pause(turn(1000) * 4, TTL_MS - 1)
    assert prune(cold, PruningConfig(), 20_000) == cold
    assert prune(warm, ON, 20_000) == warm
    assert prune(cold, ON, 200_000) == cold


def test_the_oldest_results_are_cleared_until_half_the_window_is_free():
    messages = after_a_pause(turn(1000) * 30)
    pruned = prune(messages, ON, 30_000)
    assert pruned[2].text == ON.hard_clear.placeholder
    assert "[trimmed" in pruned[-7].text
    assert 14_000 < total_tokens(pruned) < 15_000
    no_clearing = PruningConfig(mode="cache-ttl", hard_clear=HardClear(enabled=False))
    assert "[trimmed" in prune(messages, no_clearing, 30_000)[2].text


def test_pictures_and_denied_tools_are_left_alone():
    pictured = turn(1000)
    pictured[2] = ToolResultMessage((Text(prose(2000)), Image("AAAA", "image/png")), "a")
    messages = after_a_pause([*pictured, *turn(1000, "read_file"), *turn(1000) * 2])
    config = PruningConfig(mode="cache-ttl", tools=ToolPolicy(deny=("read_*",)))
    assert trimmed(prune(messages, config, 20_000)) == [False, False, True, False]


@given(st.lists(st.sampled_from([1000, TTL_MS - 1, TTL_MS]), max_size=30))
def test_while_the_cache_is_warm_each_request_is_a_prefix_of_the_next(pauses):
    messages, previous, now = [], [], 1
    for pause in pauses:
        now += pause
        asked, called, answered, replied = turn(now)
        first = prune([*messages, asked], ON, 20_000)
        second = prune([*messages, asked, called, answered], ON, 20_000)
        assert pause == TTL_MS or first[: len(previous)] == previous
        assert second[: len(first)] == first
        messages, previous = [*messages, asked, called, answered, replied], second
