"""Checks of the calls that take a session back: `navigate`, `trim`, `restore` and an edit.

Each is checked at the instant that it is told, against the transcripts that are durable then. The
tags that it left in the context become the call's `kept`, which later requests are held to.
"""

from collections.abc import Sequence

from turnkeeper.testing.chaos.checker.ledger import (
    NEVER,
    REWINDS,
    SUMMARISED_NAVIGATION,
    Call,
    Ledger,
    Message,
    tags_in,
)
from turnkeeper.testing.chaos.checker.transcripts import Transcript, tag_of, visible_tags
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict


def check_navigation(
    verdict: Verdict, transcripts: Sequence[Transcript], call: Call, entry_id: str
) -> None:
    """`call.value` is the target, and `entry_id` the entry that `navigate` returned.

    That entry is not stored if the target was the leaf already.
    """
    own = [each for each in transcripts if each.may_be_of(call.session)]
    branches = [each.branch_to(entry_id) for each in own if each.wrote(entry_id)] or [
        each.branch_to(call.value)
        for each in sorted(own, key=lambda each: each.created, reverse=True)
        if any(entry["id"] == call.value for entry in each.branch)
    ]
    if verdict.require(Promise.DURABLE, branches, f"{call} was told before it was durable"):
        last = [entry["id"] for entry in branches[0] if entry["id"] != entry_id][-1:]
        verdict.require(Promise.DURABLE, last == [call.value], f"{call} led to {last}")
        call.kept = visible_tags(branches[0])


def check_edit(
    verdict: Verdict, transcripts: Sequence[Transcript], call: Call, message: Message
) -> None:
    """The context goes on from just before the replaced entry, in its oldest transcript."""
    replaced = str(message.replaces)
    holders = [t for t in transcripts if t.may_be_of(call.session) and t.branch_to(replaced)]
    if verdict.require(Promise.DURABLE, holders, f"{call} replaced an entry that is not durable"):
        oldest = min(holders, key=lambda each: (not each.wrote(replaced), each.created))
        call.kept = visible_tags(oldest.branch_to(replaced)[:-1]) | {message.asking_tag}
        ids = [entry["id"] for entry in oldest.entries]
        later = [e for e in oldest.entries[ids.index(replaced) :] if e.get("runId") != message.key]
        call.withdrawn = set(filter(None, map(tag_of, later))) - call.kept


def check_withdrawn(ledger: Ledger, verdict: Verdict) -> None:
    """No model is sent withdrawn text, until another call may have gone back to it."""
    for edit in (call for call in ledger.calls if call.withdrawn):
        others = ledger.find(edit.session, *REWINDS, SUMMARISED_NAVIGATION)
        until = min(
            (c.asked for c in others if c is not edit and c.over > edit.asked), default=NEVER
        )
        # A thread or a fork that is removed begins anew from its parent, whose text stands.
        removals = ledger.find(edit.session, "delete", "erase", "row deleted")
        for work in ledger.work:
            if work.session == edit.session and edit.told < work.began < until:
                sent = {tag.lower() for said in work.request for tag in tags_in(said.text)}
                if any(edit.asked < c.over and c.asked < work.began for c in removals):
                    sent = {tag for tag in sent if ledger.owners[tag] == edit.session}
                back = [] if ledger.was_out_of_touch(work) else sorted(sent & edit.withdrawn)
                where = f"the {work.kind} request at {work.began}"
                verdict.require(
                    Promise.NO_LOSS_OR_LEAK, not back, f"{where} holds withdrawn {back}"
                )


def check_trim(verdict: Verdict, transcripts: Sequence[Transcript], call: Call, lines: int) -> None:
    """The new transcript has a header, an entry that names it, and the last of the old branch."""
    by_name = {each.name: each for each in transcripts}
    found = [
        each
        for each in transcripts
        if each.session == call.session and (old := by_name.get(each.parent))
        if [e["id"] for e in each.copied] == [e["id"] for e in old.conversation[2 - lines :]]
    ]
    if verdict.require(Promise.DURABLE, found, f"{call} did not keep the last {lines} lines"):
        call.kept = visible_tags(max(found, key=lambda each: each.created).copied)


def check_restore(
    verdict: Verdict,
    transcripts: Sequence[Transcript],
    call: Call,
    session_id: str,
    *,
    before: bool,
) -> None:
    """`call.value` is a compaction's entry, and `session_id` that of the new transcript."""
    new = [each for each in transcripts if each.name.startswith(session_id)]
    old = [each for each in transcripts if each.wrote(str(call.value))]
    if verdict.require(Promise.DURABLE, new and old, f"{call} was told before it was durable"):
        branch = old[0].branch_to(str(call.value))
        due, call.kept = (
            visible_tags(branch[:-1] if before else branch),
            visible_tags(new[0].copied),
        )
        verdict.require(Promise.DURABLE, call.kept == due, f"{call} gave {call.kept}, not {due}")
