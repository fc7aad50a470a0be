"""Checks of rows: as clients read them, and as `sessions.json` holds them in the end."""

from turnkeeper.testing.chaos.checker.ledger import NEVER, Call, Ledger
from turnkeeper.testing.chaos.checker.transcripts import parse
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

UNKNOWN_FIELD = "addedByHand"


def check_rows(ledger: Ledger, verdict: Verdict, store: bytes) -> None:
    """`store` is what a clean stop left."""
    require = verdict.require
    for read in ledger.calls:
        if read.kind == "read" and read.told < NEVER:
            _check_category(ledger, verdict, read)
    rows = parse(store)
    if not require(Promise.DURABLE, rows is not None, "sessions.json does not parse") or not rows:
        rows = {}
    for session in dict.fromkeys(message.session for message in ledger.messages.values()):
        row, end = rows.get(session, {}), len(ledger.trace) + 1
        require(Promise.DURABLE, row, f"sessions.json has no row for {session}")
        read = Call("read", session, None, end, told=end, result=row.get("category"))
        _check_category(ledger, verdict, read)
        edits = list(ledger.find(session, "field added", "stale save", "broken save"))
        if edits and edits[-1].kind == "field added" and not _deletions(ledger, session):
            is_kept = row.get(UNKNOWN_FIELD) == edits[-1].value
            require(Promise.NO_LOSS_OR_LEAK, is_kept, f"a hand edit of {session} is lost")


def _check_category(ledger: Ledger, verdict: Verdict, read: Call) -> None:
    """It is that of the last acknowledged patch, or of a later one that may have happened."""
    patches = [call for call in ledger.find(read.session, "patch") if call.asked < read.told]
    last = max((call.asked for call in patches if call.told < read.asked), default=0)
    possible = [call.value for call in patches if call.asked >= last and not call.changed_nothing]
    if not last or any(last < tick < read.told for tick in _deletions(ledger, read.session)):
        possible.append(None)
    verdict.require(
        Promise.DURABLE,
        read.result in possible,
        f"at {read.asked}, {read.session} has category {read.result}, not one of {possible}",
    )


def _deletions(ledger: Ledger, session: str) -> list[int]:
    kinds = ["delete", "erase", "row deleted", *["month"] * ledger.may_be_cleaned_up(session, 0)]
    return [call.asked for call in ledger.find(session, *kinds)]
