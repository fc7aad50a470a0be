"""Checks that a search of all sessions finds what was said, and only where it was said."""

from collections.abc import Sequence

from turnkeeper.testing.chaos.checker.ledger import Call, Ledger, Message
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

_REMOVALS = ("delete", "erase", "edit", "row deleted", "damaged line", "stale save", "month")


def check_search(
    ledger: Ledger, verdict: Verdict, call: Call, message: Message, keys: Sequence[str]
) -> None:
    """`call` sought the tag of `message`, and found it in the sessions `keys`."""
    session = message.session
    strangers = [key for key in keys if session not in ledger.lineage(key)]
    verdict.require(Promise.NO_LOSS_OR_LEAK, not strangers, f"{call} found it in {strangers}")
    for erase in ledger.find(session, "erase"):
        if erase.told < call.asked and message.tag in ledger.erased_by(erase):
            verdict.require(Promise.NO_LOSS_OR_LEAK, session not in keys, f"{call} undid {erase}")
    may_be_gone = ledger.find(session, *_REMOVALS) or ledger.may_be_cleaned_up(session, 0)
    if message.is_answered_by(call.asked) and not may_be_gone:
        verdict.require(Promise.DURABLE, session in keys, f"{call} did not find it")
