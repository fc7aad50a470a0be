"""Which of a runtime's events each other runtime is due."""

import math

from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.background.outbox import LOOK_SECONDS, Outbox
from turnkeeper.runtime.services.events import Notice, RunEnded, RunStarted, TextStreamed, topic_of
from turnkeeper.storage.ownership import Subscription

START = RunStarted("k", "r", "transcript", "person")
END = RunEnded("k", "r", Outcome("reply", "ab"), "person")


def look(outbox, now, *subscriptions, add=(), owns=lambda key: True):
    """Storage's clock is the outbox's here."""
    for event in add:
        outbox.add(event)
    topics = outbox.topics_to_look_up(now, owns)
    found = [Subscription(*each) for each in subscriptions if each[0] in topics]
    return outbox.letters(now, now, found)


def test_each_node_gets_its_topics_once_and_nodes_with_the_same_events_share_a_letter():
    outbox, one, other = Outbox(), Notice("k", "1"), Notice("other", "2")
    wishes = [("k", "b", 0), (topic_of(Notice), "c", 0), ("k", "c", 0), ("k", "d", 0)]
    assert look(outbox, 1, *wishes, add=[one, other]) == [
        (["b", "d"], [one]),
        (["c"], [one, other]),
    ]
    assert [look(outbox, 1 + age, *wishes) for age in LOOK_SECONDS] == [[]] * len(LOOK_SECONDS)
    assert outbox.next_look_at == math.inf


def test_a_subscription_that_is_stored_late_gets_all_since_it_was_made_and_nothing_older():
    outbox, notices = Outbox(), [Notice("k", str(n)) for n in range(3)]
    for second, notice in enumerate(notices):
        assert look(outbox, second, add=[notice]) == []
    assert look(outbox, outbox.next_look_at, ("k", "b", 0.5)) == [(["b"], notices[1:])]


def test_a_late_subscriber_to_several_kinds_gets_them_in_their_order():
    outbox, notice = Outbox(), Notice("k", "1")
    look(outbox, 0, add=[notice])
    wishes = [(topic_of(kind), "b", 0) for kind in (Notice, RunEnded)]
    assert look(outbox, 0.01, *wishes, add=[END]) == [(["b"], [notice, END])]


def test_only_the_latest_text_of_a_run_is_kept():
    outbox, texts = Outbox(), [TextStreamed("k", "r", text) for text in ("a", "ab", "abc")]
    look(outbox, 0, add=texts[:1])
    assert look(outbox, 0.1, ("k", "b", 0), add=texts[1:]) == [(["b"], texts[2:])]


def test_a_node_that_hears_part_of_a_run_hears_its_start_and_its_end():
    outbox, text = Outbox(), TextStreamed("k", "r", "a")
    look(outbox, 0, add=[START])
    assert look(outbox, 60, ("k", "b", 59), add=[text]) == [(["b"], [START, text])]
    assert look(outbox, 120, add=[END]) == [(["b"], [END])]


def test_events_outlast_a_look_up_that_failed():
    outbox = Outbox()
    outbox.add(END)
    outbox.topics_to_look_up(0, lambda key: True)
    assert look(outbox, 1, ("k", "b", 0)) == [(["b"], [END])]


def test_nothing_is_kept_of_a_run_that_another_node_took_over():
    outbox = Outbox()
    look(outbox, 0, ("k", "b", 0), add=[START, TextStreamed("k", "r", "a")])
    look(outbox, 60, owns=lambda key: False)
    assert (outbox._running, outbox._texts, outbox.next_look_at) == ({}, {}, math.inf)
