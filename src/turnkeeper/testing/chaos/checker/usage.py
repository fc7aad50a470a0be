"""The usage ledger against the provider's bill. The two are equal but for what a fault can hide."""

from collections import Counter

from turnkeeper.testing.chaos.checker.ledger import EVERY_SESSION, OUT_OF_TOUCH, Ledger, Work
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

SAVED_WITHIN_SECONDS = 2.5
"""The ledger's two seconds, and a commit on a slow disk."""

_LOSING = ("kill", "power cut", "I/O error", "disk full", *OUT_OF_TOUCH)
_BACK_IN_TOUCH_SECONDS = 5


def check_usage(ledger: Ledger, verdict: Verdict) -> None:
    """Each reading of the ledger must lie between what is surely saved and what was billed."""
    for reading in ledger.find(EVERY_SESSION, "usage"):
        if reading.result is None:
            continue
        billed, sure = Counter[str](), Counter[str]()
        for work in (work for work in ledger.work if work.billed_tokens):
            model, is_old = f"chaos/{work.name}", _saved_by(ledger, work) <= reading.asked_seconds
            billed[model] += work.billed_tokens * (work.ended_seconds <= reading.told_seconds)
            sure[model] += work.billed_tokens * (is_old and not _may_be_hidden(ledger, work))
        for model in {*billed, *reading.result}:
            counted = reading.result.get(model, 0)
            verdict.require(
                Promise.OWN_TROUBLE,
                sure[model] <= counted <= billed[model],
                f"the usage ledger has {counted} tokens of {model}, which billed {billed[model]}; "
                f"faults can hide only {billed[model] - sure[model]}",
            )


def _saved_by(ledger: Ledger, work: Work) -> float:
    """A frozen runtime can write nothing, so its time to save starts again when it thaws."""
    since = work.ended_seconds
    for freeze in ledger.find(EVERY_SESSION, "frozen runtime"):
        if freeze.asked_seconds <= since + SAVED_WITHIN_SECONDS:
            since = max(since, freeze.ends_seconds)
    return since + SAVED_WITHIN_SECONDS


def _may_be_hidden(ledger: Ledger, work: Work) -> bool:
    """Whether a fault came before the call had to be saved, and before its outcome was told."""
    faults = [
        fault
        for fault in ledger.find(EVERY_SESSION, *_LOSING)
        if fault.asked_seconds <= _saved_by(ledger, work)
        if work.ended_seconds
        <= fault.ends_seconds + _BACK_IN_TOUCH_SECONDS * (fault.kind in OUT_OF_TOUCH)
    ]
    if not faults:
        return False
    return work.kind != "turn" or not any(
        (message.session, message.key) == (work.session, work.key)
        and message.is_answered_by(min(fault.asked for fault in faults))
        for message in ledger.messages.values()
    )
