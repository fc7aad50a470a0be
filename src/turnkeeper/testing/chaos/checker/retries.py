"""Checks of `retry`. Its run is checked like any other, as a `Message` with no text."""

from turnkeeper.testing.chaos.checker.ledger import (
    CLEARS,
    NEVER,
    REWINDS,
    SUMMARISED_NAVIGATION,
    Ledger,
    Message,
)
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

_MOVES_ON = (*CLEARS, *REWINDS, SUMMARISED_NAVIGATION, "compact", "append", "row deleted")
_HIDES_THE_MESSAGE = ("day", "month", "lock holder", "damaged line", "pause")


def check_retries(ledger: Ledger, verdict: Verdict) -> None:
    for retry in ledger.messages.values():
        if failed := retry.retries:
            _check_retry(ledger, verdict, retry, failed)


def _check_retry(ledger: Ledger, verdict: Verdict, retry: Message, failed: Message) -> None:
    """A retry is refused once a later message has been answered, and never for no reason."""
    others = [m for m in ledger.messages_of(retry.session) if m not in (retry, failed)]
    if retry.acknowledged < NEVER:
        rewinds = ledger.find(retry.session, *REWINDS, SUMMARISED_NAVIGATION)
        if any(failed.earliest < call.over and call.asked < retry.latest for call in rewinds):
            return  # The failed run may be the end of the conversation again.
        later = [
            other.tag
            for other in others
            if failed.latest < other.earliest and other.is_answered_by(retry.earliest)
            if not other.is_command
        ]
        verdict.require(Promise.ONCE_IN_ORDER, not later, f"{failed.tag} was retried after {later}")
    elif (refused := retry.sends[0]).refusal == "invalid_request":
        since, until = failed.earliest, refused.over
        has_moved_on = any(
            call.asked < until and (call.over > since or call.kind in _HIDES_THE_MESSAGE)
            for call in ledger.find(retry.session, *_MOVES_ON, *_HIDES_THE_MESSAGE)
        ) or any(other.earliest < until and other.ending_told > since for other in others)
        was_asked = any(
            (work.session, work.key) == (failed.session, failed.key) for work in ledger.work
        )
        verdict.require(
            Promise.OUTAGE, has_moved_on or not was_asked, f"{failed.tag} could not be retried"
        )
