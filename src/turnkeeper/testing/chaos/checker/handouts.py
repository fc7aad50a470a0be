"""Checks of how deliveries and notices are shared among nodes. They need only the ledger.

A call of the kind `handout` begins when an adapter gets an item, and is told when the adapter
starts to confirm it, or leaves.
"""

from collections import defaultdict
from typing import NamedTuple

from turnkeeper.testing.chaos.checker.ledger import OUT_OF_TOUCH, Call, Ledger
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict


class Handout(NamedTuple):
    pid: int
    chat: str
    """A delivery's peer. A notice has its wait's id here."""
    steady: list[int]
    """The processes that were alive then, and not about to stop."""


def check_handouts(ledger: Ledger, verdict: Verdict) -> None:
    """No node gets an item, or any other of its chat, while a living node's adapter has it."""
    by_chat = defaultdict[str, list[Call]](list)
    for call in ledger.calls:
        if call.kind == "handout":
            for earlier in by_chat[call.result.chat]:
                if earlier.result.pid != call.result.pid:
                    verdict.require(
                        Promise.ONCE_IN_ORDER,
                        not _is_still_held(ledger, earlier, call),
                        f"{call.result.pid} got {call.value} of {call.result.chat}, "
                        f"while {earlier.result.pid} had {earlier.value}",
                    )
            by_chat[call.result.chat].append(call)


def _is_still_held(ledger: Ledger, earlier: Call, later: Call) -> bool:
    """An item that has expired or was erased, and a node that lost touch, hold nothing up."""
    if earlier.told < later.asked or earlier.result.pid not in later.result.steady:
        return False
    is_another = earlier.value != later.value
    if is_another and any(
        call.asked < later.asked and (call.kind == "month" or call.over >= earlier.asked)
        for call in ledger.find(earlier.session, "month", "erase")
    ):
        return False
    return not any(
        fault.asked < later.asked and fault.ends_seconds >= earlier.asked_seconds
        for fault in ledger.find("", *OUT_OF_TOUCH, "power cut")
    )
