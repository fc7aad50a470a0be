import pytest

from turnkeeper.transcript.markup import MarkupFilter
from turnkeeper.transcript.silence import deliverable, streamable

SILENT = [
    "NO_REPLY",
    "no_reply",
    " NO_REPLY\n",
    "NO_REPLY.",
    "**NO_REPLY**",
    "NO_REPLY NO_REPLY",
    "```\nNO_REPLY\n```",
    '```json\n{"action": "NO_REPLY"}\n```',
    '{"action":"NO_REPLY"}',
    '{ "action": "NO_REPLY" }',
    "<think>Nothing to add.</think>\nNO_REPLY",
]
SPOKEN = {
    "NO": "NO",
    "Set the sender to `no_reply`.": "Set the sender to `no_reply`.",
    "no_reply: true\nfoo: 1": "no_reply: true\nfoo: 1",
    "Train at 9.\nno_reply": "Train at 9.",
    "Train at 9. NO_REPLY": "Train at 9.",
    "No thanks": "No thanks",
    "NOTICE: lift closed": "NOTICE: lift closed",
    "Write to no_reply@example.test": "Write to no_reply@example.test",
    "no_reply@example.test is unread": "no_reply@example.test is unread",
    "NO_REPLY_NEEDED is the flag": "NO_REPLY_NEEDED is the flag",
    "Say NO_REPLY to be quiet": "Say NO_REPLY to be quiet",
    "Train at 9.\n\nNO_REPLY": "Train at 9.",
    "NO_REPLY\n\nTrain at 9.": "Train at 9.",
    "<think>Hm.</think> Train at 9.": "Train at 9.",
}


def previews(text):
    markup = MarkupFilter()
    return [streamable(markup.visible(text[:end])) for end in range(len(text) + 1)]


@pytest.mark.parametrize("text", SILENT)
def test_silence_shows_nothing_at_any_split(text):
    assert deliverable(text) == ""
    assert set(previews(text)) == {""}


@pytest.mark.parametrize(("text", "delivered"), SPOKEN.items())
def test_anything_else_is_delivered_and_previews_never_overshoot(text, delivered):
    assert deliverable(text) == delivered
    assert all(map(delivered.startswith, previews(text)))


@pytest.mark.parametrize("text", ["Train at 9.\n\nNO_REPLY", "NO_REPLY I saved it."])
def test_a_background_turn_with_the_token_is_silent(text):
    assert deliverable(text, background=True) == ""
