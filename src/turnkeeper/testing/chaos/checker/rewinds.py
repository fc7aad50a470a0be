"""Checks of the calls that take a session back: `navigate`, `trim` and `restore`.

Each is checked at the instant that it is told, against the transcripts that are durable then. The
tags that it left in the context become the call's `kept`, which later requests are held to.
"""

from collections.abc import Sequence

from turnkeeper.testing.chaos.checker.ledger import Call
from turnkeeper.testing.chaos.checker.transcripts import Transcript, visible_tags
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
