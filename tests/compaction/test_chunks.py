from hypothesis import given
from hypothesis import strategies as st

from tests.compaction.conversations import calls, prose, reply, result, user
from turnkeeper.compaction.chunks import Passage, passages_of, take_chunk
from turnkeeper.transcript.messages import AssistantMessage, Image, Text, Thinking, UserMessage
from turnkeeper.transcript.tokens import estimate_tokens


def chunks_of(passages, max_tokens):
    chunks, rest = [], list(passages)
    while rest:
        chunk, rest = take_chunk(rest, max_tokens)
        chunks.append(chunk)
    return chunks


def test_a_summariser_reads_text_calls_and_results_but_no_pictures_or_thinking():
    messages = [
        UserMessage((Text("What is this?"), Image("AAAA", "image/png"))),
        calls("a", arguments={"q": "猫"}),
        result("a", "offline", is_error=True),
        AssistantMessage((Thinking("Hm."), Text("A cat."))),
    ]
    assert chunks_of(passages_of(messages), 1000) == [
        'User: What is this? [image] \n\nTool lookup: {"q":"猫"}\nError: offline\n\n'
        "Assistant: A cat."
    ]


def test_a_boundary_inside_a_tool_step_moves_back_to_its_call():
    messages = [user(prose(100)), calls("a", "b"), result("a", prose(60)), result("b", prose(60))]
    first, second = chunks_of(passages_of([*messages, reply("Done.")]), 200)
    assert "Tool" not in first
    assert second.count("Result:") == 2


def test_a_step_too_large_for_any_chunk_is_parted_between_its_calls():
    messages = [calls("a", "b"), result("a", prose(150)), result("b", prose(150))]
    chunks = chunks_of(passages_of(messages), 200)
    assert [chunk.count("Tool lookup: {}\nResult:") for chunk in chunks] == [1, 1]


@given(
    unit=st.text("ab 語😀\nQ9/", min_size=1, max_size=12),
    repeats=st.integers(1, 400),
    max_tokens=st.integers(64, 300),
)
def test_a_long_message_loses_nothing_and_each_piece_fits(unit, repeats, max_tokens):
    chunks = chunks_of([Passage("User", unit * repeats)], max_tokens)
    assert all(estimate_tokens(chunk) <= max_tokens for chunk in chunks)
    rejoined = "".join(chunk.partition(": ")[2] for chunk in chunks)
    assert rejoined.replace("\n", "") == (unit * repeats).replace("\n", "")
