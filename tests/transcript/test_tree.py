import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.parse import parse_entry
from turnkeeper.transcript.tokens import estimate_tokens, shorten
from turnkeeper.transcript.tree import active_branch


def node(entry_id, *parent, **fields):
    return Entry("message", entry_id, *parent, **fields)


def leaf(entry_id, target, **fields):
    return Entry("leaf", entry_id, target_id=target, **fields)


@pytest.mark.parametrize(
    ("rest", "branch"),
    [
        ([node("c", "a")], "ac"),
        ([node("c")], "abc"),
        ([leaf("L", "a")], "a"),
        ([leaf("L", None)], ""),
        ([leaf("L", "unknown")], "ab"),
        ([leaf("L", "a"), node("c", "L")], "ac"),
        ([leaf("L", "a", append_parent_id="b"), node("c", "b")], "ac"),
        ([node("s", "b", append_mode="side")], "ab"),
        ([node("s", "b", append_mode="side"), node("c", "s")], "abc"),
        ([Entry("novel", "n", "b"), node("c", "n")], "abc"),
    ],
)
def test_the_active_branch_follows_openclaws_rules(rest, branch):
    entries = [node("a", None), node("b", "a"), *rest]
    assert "".join(entry.id for entry in active_branch(entries, whole=True).entries) == branch


@st.composite
def trees(draw):
    entries = [node("0", None)]
    for number in range(1, draw(st.integers(1, 12))):
        earlier = st.sampled_from([entry.id for entry in entries])
        side = st.sampled_from([None, None, "side"])
        as_node = st.builds(node, st.just(str(number)), earlier, append_mode=side)
        entries.append(draw(as_node | st.builds(leaf, st.just(str(number)), earlier)))
    return entries


@given(trees(), st.integers(0, 12))
def test_reading_only_the_end_of_a_file_gives_the_end_of_its_branch(entries, start):
    whole = active_branch(entries, whole=True).entries
    tail = active_branch(entries[start:], whole=False).entries
    assert whole[len(whole) - len(tail) :] == tail


FIELDS = st.sampled_from(
    ["type", "id", "parentId", "message", "role", "content", "summary", "usage"]
)
WORDS = st.sampled_from(
    ["message", "user", "assistant", "toolResult", "text", "compaction", "\ud83e"]
)
JSON = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELDS, inner, max_size=5),
)


@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_any_line_is_an_entry_or_is_passed_over(line):
    entry = parse_entry(line)
    assert entry is None or entry.for_model is None or entry.for_model.tokens > 0


def test_dense_text_is_not_estimated_as_prose():
    assert estimate_tokens("會議紀錄" * 2500) >= 6000
    assert estimate_tokens("aGk9Zm9vYmFy" * 8334) >= 50_000
    assert estimate_tokens("word " * 2000) == 2500


@given(st.text("a \U0001f914會", max_size=2000), st.integers(20, 200))
def test_shortened_text_fits_and_is_valid(text, limit):
    assert estimate_tokens(shorten(text, limit).encode().decode()) <= limit
