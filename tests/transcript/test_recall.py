from datetime import UTC
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Sender,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.recall import Hit, answer, packed, packed_around, passages


def kept(message):
    return [(hit.role, hit.text) for hit in passages(Entry("message", "m", message=message))]


def test_tool_calls_and_results_are_kept_but_not_recalls_own_nor_thoughts():
    calls = (ToolCall("1", "find", {"n": 7}), ToolCall("2", "history_search", {"query": "x"}))
    reply = AssistantMessage((Thinking("hm"), Text("Looking."), *calls))
    assert kept(reply) == [("assistant", "Looking."), ("toolCall", 'find {"n":7}')]
    assert kept(ToolResultMessage("shipped", "1", "find")) == [("toolResult", "shipped")]
    assert kept(ToolResultMessage("old hits", "2", "history_search")) == []
    assert kept(AssistantMessage("NO_REPLY")) == []


def test_a_groups_message_names_its_speaker():
    message = UserMessage("hello", sender=Sender("1", "Ann"), in_group=True)
    assert kept(message) == [("user", "Ann: hello")]


@pytest.mark.parametrize("filler", ["word ", "x"])
@given(before=st.integers(0, 3000))
def test_an_identifier_is_whole_in_some_passage_wherever_it_falls(filler, before):
    url = "https://example.com/" + "a/b" * 60
    text = (filler * 3000)[:before] + url + filler * 900
    assert any(url in piece for _, piece in kept(UserMessage(text)))


@given(st.lists(st.text("ab \n", min_size=1, max_size=9), max_size=60), st.integers(1, 110))
def test_an_answer_never_passes_its_limit(texts, times):
    hits = [Hit("m", "user", text * times, 0, place) for place, text in enumerate(texts)]
    assert len(answer(packed(hits), UTC)) <= 8000
    stretch = packed_around(hits, len(hits) // 2)
    assert len(answer(stretch, UTC)) <= 8000
    if hits:
        assert hits[len(hits) // 2] in stretch
        assert stretch == hits[stretch[0].place : stretch[-1].place + 1]


def test_a_hit_is_dated_in_the_users_zone_and_cannot_pose_as_two():
    hit = Hit("m", "user", "a\n#2 1970-01-01 assistant: b", 0, 1)
    expected = "#1 1969-12-31 user: a\n #2 1970-01-01 assistant: b"
    assert hit.line(ZoneInfo("America/New_York")) == expected


def test_an_absurd_timestamp_still_gives_a_date():
    (hit,) = passages(Entry("message", "m", message=UserMessage("x", timestamp=10**30)))
    assert hit.line() == "#0 9999-01-01 user: x"
