import pytest

from turnkeeper.transcript.background import heartbeat_id, unanswered_announcements
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import (
    AssistantMessage,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from turnkeeper.transcript.silence import deliverable

LOOKS = [
    AssistantMessage((ToolCall("a", "look", {}),), usage=Usage(input=900)),
    ToolResultMessage("dry", "a", "look"),
]


def run(run_id, *messages):
    return [
        Entry("message", f"{run_id}/{n}", run_id=run_id, message=m) for n, m in enumerate(messages)
    ]


def beat(number, last):
    return run(heartbeat_id(number), UserMessage("Check."), *LOOKS, last)


CHAT = run("k1", UserMessage("Hello"), AssistantMessage("Hi.", usage=Usage(input=100), timestamp=9))


@pytest.mark.parametrize(
    "last",
    [
        AssistantMessage("NO_REPLY"),
        AssistantMessage("All is well.\n\nHEARTBEAT_OK", usage=Usage(input=950)),
        AssistantMessage((), stop_reason="error"),
        AssistantMessage((), stop_reason="aborted"),
    ],
)
def test_a_heartbeat_with_nothing_to_say_leaves_the_context_and_its_size_as_they_were(last):
    before = Context.of(CHAT)
    assert before.messages
    for after in (Context.of([*CHAT, *beat(1, last)]), before.extended(beat(1, last))):
        assert (after.messages, after.size()) == (before.messages, before.size())


def test_a_heartbeat_that_spoke_stays_and_so_does_a_persons_silent_turn():
    silent = run("k2", UserMessage("Thanks"), AssistantMessage("NO_REPLY"))
    texts = [m.text for m in Context.of([*beat(1, AssistantMessage("Dry!")), *silent]).messages]
    assert texts == ["Check.", "", "dry", "Dry!", "Thanks"]


@pytest.mark.parametrize("text", ["HEARTBEAT_OK", "**HEARTBEAT_OK**", "Fine. HEARTBEAT_OK"])
def test_heartbeat_ok_is_silence_only_on_a_background_turn_and_only_at_an_end(text):
    assert (deliverable(text, background=True), deliverable(text)) == ("", text)
    inside = "I cannot say HEARTBEAT_OK today."
    assert deliverable(inside, background=True) == inside


def test_only_what_was_said_lately_and_since_the_person_wrote_is_unanswered():
    def said(number, text):
        return beat(number, AssistantMessage(text, timestamp=number))

    entries = [*said(8, "Answered."), *CHAT, *said(2, "Old."), *said(10, "A?")]
    entries += [*said(11, "NO_REPLY"), *said(12, "B?")]
    kept = unanswered_announcements(entries, since_ms=5)
    assert [entry.message.text for entry in kept] == ["Check.", "A?", "Check.", "B?"]


def test_openclaws_quiet_heartbeats_are_left_out_too():
    poll = UserMessage("[OpenClaw heartbeat poll]")
    stored = [poll, *LOOKS, AssistantMessage("HEARTBEAT_OK"), poll, AssistantMessage("Dry!")]
    entries = [Entry("message", str(n), message=each) for n, each in enumerate(stored)]
    assert [message.text for message in Context.of(entries).messages] == [poll.text, "Dry!"]
