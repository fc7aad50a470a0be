from hypothesis import given, settings
from hypothesis import strategies as st

from turnkeeper import jsontext
from turnkeeper.models.history import History
from turnkeeper.models.model import ModelInfo
from turnkeeper.models.rules import Rules
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Image,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)

PICTURE = (Image("QUJD", "image/png"),)
STEPS = st.lists(st.lists(st.sampled_from(["a", "b", "not valid!"]), max_size=2), max_size=4)


def conversation(steps):
    messages = [UserMessage("hi")]
    for ids in steps:
        messages.append(AssistantMessage(tuple(ToolCall(each, "find", {}) for each in ids)))
        messages += [ToolResultMessage(PICTURE if each == "b" else "ok", each) for each in ids]
    return messages


def history(encode=jsontext.encode):
    return History(ModelInfo("p", "m"), Rules(binds_thinking=True), encode, 0)


@settings(max_examples=50, deadline=None)
@given(st.lists(st.tuples(STEPS, st.integers(1, 13)), min_size=2, max_size=4))
def test_kept_work_never_changes_what_is_sent(requests):
    kept = history()
    for steps, length in requests:
        messages, fresh = conversation(steps)[:length], history()
        assert kept.encoded(messages, messages[0]) == fresh.encoded(messages, messages[0])
        assert kept.checksum == fresh.checksum


def test_only_new_messages_are_encoded():
    encoded = []
    kept, messages = history(lambda m: encoded.append(m) or b"{}"), conversation([["a"], ["a"]])
    for length in 3, 5:
        kept.encoded(messages[:length], messages[0])
    assert len(encoded) == 5
