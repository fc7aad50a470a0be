from hypothesis import given
from hypothesis import strategies as st

from turnkeeper.transcript.context import Context, with_doubt_of_open_calls
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import (
    GATEWAY_PROVIDER,
    AssistantMessage,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.stand_ins import UNKNOWN_OUTCOME

CALL_IDS = st.sampled_from("ab")
MESSAGES = st.one_of(
    st.sampled_from(["hi", "/status", " "]).map(UserMessage),
    st.sampled_from(["hello", "NO_REPLY"]).map(AssistantMessage),
    st.just(AssistantMessage("status", provider=GATEWAY_PROVIDER)),
    st.lists(CALL_IDS, min_size=1, max_size=3).map(
        lambda ids: AssistantMessage(tuple(ToolCall(each, "tool", {}) for each in ids))
    ),
    CALL_IDS.map(lambda call_id: ToolResultMessage("done", call_id)),
)


@given(st.lists(MESSAGES, max_size=12))
def test_a_context_that_grew_reads_as_one_read_whole_and_its_snapshots_stay(messages):
    entries = [Entry("message", f"e{n}", message=each) for n, each in enumerate(messages)]
    snapshots = [Context()]
    assert not snapshots[0].messages
    for entry in entries:
        snapshots.append(snapshots[-1].extended([entry]))
    for count, grown in enumerate(snapshots):
        whole = Context.of(entries[:count])
        assert not grown.is_new
        assert (grown.messages, grown.recent_ids) == (whole.messages, whole.recent_ids)


def test_a_branch_that_is_cut_among_its_calls_denies_none_of_them():
    asking = AssistantMessage((ToolCall("a", "tool", {}), ToolCall("b", "tool", {})))
    asked = Entry("message", "e0", message=UserMessage("hi"))
    start = with_doubt_of_open_calls([asked, Entry("message", "e1", run_id="r", message=asking)])
    assert [each.text for each in Context.of(start).messages[2:]] == [UNKNOWN_OUTCOME] * 2
    assert with_doubt_of_open_calls([asked]) == [asked]
