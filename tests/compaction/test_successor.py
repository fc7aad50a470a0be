import json

import msgspec
import pytest

from tests.compaction.conversations import chat, context_of, entries_of, reply, user
from turnkeeper.compaction.successor import successor_entries
from turnkeeper.transcript.context import Context
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import Image, Sender, Text

LONG = "Please send the café's invoice again"


def compaction(entry_id, first_kept):
    return Entry("compaction", entry_id, summary=entry_id, first_kept_entry_id=first_kept)


def reloaded(entries):
    return [msgspec.json.decode(entry.line, type=Entry) for entry in entries]


def user_turns(*messages):
    kept = successor_entries(context_of(messages))
    return sum(type(entry.message).__name__ == "UserMessage" for entry in kept)


def test_the_successor_is_one_chain_with_the_same_ids_and_context():
    old = entries_of(chat(4, tokens=1))
    branch = [*old[:4], compaction("first", old[0].id), *old[4:6], compaction("second", old[2].id)]
    context = Context.of([*branch, *old[6:]])

    entries = reloaded(successor_entries(context))

    ids = [entry.id for entry in entries]
    assert ids == [*(entry.id for entry in old[2:6]), "second", old[6].id, old[7].id]
    assert [entry.parent_id for entry in entries] == [None, *ids[:-1]]
    assert Context.of(entries).messages == context.messages


def test_a_hard_checkpoint_is_followed_by_its_summary_alone():
    context = Context.of([*entries_of(chat(2)), compaction("c", "c")])
    assert Context.of(reloaded(successor_entries(context))).messages == context.messages


def test_unknown_fields_survive_the_relinking():
    line = (
        b'{"type":"message","id":"a","parentId":"gone","appendMode":"side","mine":[1.10],'
        b'"message":{"role":"user","content":"hi","__openclaw":{"senderIsOwner":true}}}'
    )
    entry = Entry("message", "a", "gone", message=user("hi"), append_mode="side").stored_as(line)
    [moved] = successor_entries(Context.of([entry]))
    assert json.loads(moved.line) == json.loads(line) | {"parentId": None, "appendMode": None}
    assert b"1.10" in moved.line


def test_a_retried_message_is_dropped_and_every_reply_stays():
    again = "  please send the cafe\u0301's\ninvoice AGAIN"
    messages = [
        user(LONG, timestamp=1),
        reply("One."),
        user(again, timestamp=60_001),
        reply("Two."),
    ]
    kept = successor_entries(context_of(messages))
    assert [entry.message.text for entry in kept] == [LONG, "One.", "Two."]


def test_the_first_kept_entry_is_never_the_duplicate():
    entries = entries_of([user(LONG, timestamp=1), user(LONG, timestamp=2), reply("Sent.")])
    context = Context.of([*entries, compaction("c", entries[1].id)])
    assert Context.of(successor_entries(context)).messages == context.messages


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (user("yes", timestamp=1), user("yes", timestamp=2)),
        (user(LONG, timestamp=1), user(LONG, timestamp=60_002)),
        (user(LONG, timestamp=1, sender=Sender("a")), user(LONG, timestamp=2, sender=Sender("b"))),
        (user(LONG, timestamp=1), user((Text(LONG), Image("AAAA", "image/png")), timestamp=2)),
    ],
    ids=["short", "a minute apart", "two senders", "with a picture"],
)
def test_other_repeats_stay(first, second):
    assert user_turns(first, reply("One."), second, reply("Two.")) == 2


def test_a_repeat_that_awaits_its_reply_stays():
    assert user_turns(user(LONG, timestamp=1), reply("One."), user(LONG, timestamp=2)) == 2
