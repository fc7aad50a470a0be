"""Checks of promise 10. A follow-up is also checked like any run, as a `Message` with no text.

Each `seen` call records a wait's status as a client or a tool was told it. At the end of a trial
every wait is read once more, and those that are still open are settled.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from turnkeeper.testing.chaos.checker.ledger import (
    CLEARS,
    NEVER,
    OUT_OF_TOUCH,
    REWINDS,
    SUMMARISED_NAVIGATION,
    Call,
    Ledger,
    Order,
    Pending,
    Work,
    tags_in,
)
from turnkeeper.testing.chaos.checker.transcripts import read_transcripts, text_of
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

GONE = "gone"
"""What is seen of a wait that storage does not have."""

_ENDINGS = ("reset", "delete", "erase")
_CRASHES = ("start", "actor crash", *OUT_OF_TOUCH)
_HIDES_A_CALL = (*REWINDS, SUMMARISED_NAVIGATION, *_ENDINGS, "row deleted", "day", "month")
_DAMAGE = ("filter", "damaged line", "lock holder")
_TOLD_AS = {
    "approved": "was approved",
    "resolved": "has finished",
    "denied": "The reason: no",
    "expired": "in time",
}


def check_waits(ledger: Ledger, verdict: Verdict, files: Mapping[str, bytes]) -> None:
    results = defaultdict[str, dict[str, str]](dict)
    for transcript in read_transcripts(files) if ledger.waits else ():
        for entry in transcript.entries:
            results[entry.get("message", {}).get("toolCallId", "")][entry["id"]] = text_of(entry)
    for order in ledger.orders.values():
        _check_order(ledger, verdict, order)
    for wait in ledger.waits.values():
        seen = [call for call in ledger.find(wait.session, "seen") if call.value == wait.id]
        _check_settled_once(ledger, verdict, wait, seen)
        _check_kept(ledger, verdict, wait, seen)
        _check_cancellations(ledger, verdict, wait, seen)
        _check_follow_up(ledger, verdict, wait, seen)
        _check_remembered(ledger, verdict, wait, seen)
        _check_told(ledger, verdict, wait, seen, results.get(wait.id, {}))


def _runs_of(ledger: Ledger, order: Order) -> list[Work]:
    return [work for work in ledger.work if (work.kind, work.name) == ("tool", order.tag)]


def _check_order(ledger: Ledger, verdict: Verdict, order: Order) -> None:
    """Only an idempotent call runs again, after a crash. None runs before it is approved."""
    tag, runs, require = order.tag, _runs_of(ledger, order), verdict.require
    if not runs:
        return
    crashes = [c for c in ledger.find(order.session, *_CRASHES) if c.asked < runs[-1].began]
    allowed = 1 + len(crashes) * (order.tool == "charge")
    require(Promise.WAITS, len(runs) <= allowed, f"{tag} ran {len(runs)} times")
    require(Promise.WAITS, len({run.call_id for run in runs}) == 1, f"{tag} changed its call_id")
    require(Promise.WAITS, order.asked_in.is_whole, f"the unfinished call {tag} ran")
    if order.approver:
        approvals = [
            call
            for wait in ledger.waits.values()
            if wait.order is order
            for call in ledger.decisions(wait)
            if call.kind == "approved" and call.refusal != "invalid_request"
        ]
        is_approved = any(call.asked < runs[0].began for call in approvals)
        require(Promise.WAITS, is_approved, f"{tag} ran, and nobody had approved it")


def _check_settled_once(
    ledger: Ledger, verdict: Verdict, wait: Pending, seen: Sequence[Call]
) -> None:
    """All who heard of a verdict heard the same, which someone had asked for or time had given."""
    require, decisions = verdict.require, ledger.decisions(wait)
    settled = [call for call in seen if call.result not in ("open", GONE)]
    verdicts = {call.result for call in settled}
    require(Promise.WAITS, len(verdicts) <= 1, f"{wait} was {sorted(verdicts)}")
    new = [call for call in decisions if call.result == "new"]
    require(Promise.WAITS, len(new) <= 1, f"{wait} was settled {len(new)} times")
    if not settled:
        return
    first = settled[0]
    reopened = [c for c in seen if c.result == "open" and c.since > first.asked]
    require(Promise.WAITS, not reopened, f"{wait} was {first.result}, and then open")
    has_cause = {
        "expired": ledger.may_have_expired(wait, first),
        "failed": wait.order.has_failed,
        "cancelled": may_be_cancelled(ledger, wait, first.asked),
    }.get(first.result) or any(
        call.kind == first.result and call.asked < first.asked and not call.changed_nothing
        for call in decisions
    )
    require(Promise.WAITS, has_cause, f"{wait} was {first.result} for no reason")


def _check_kept(ledger: Ledger, verdict: Verdict, wait: Pending, seen: Sequence[Call]) -> None:
    """A wait that anyone knew of stays, and can be settled, until it is erased or a month old."""
    require = verdict.require
    known_at = min((call.asked for call in seen if call.result != GONE), default=NEVER)
    may_be_gone = ledger.may_be_erased(wait.session, wait.since.asked) or any(
        jump.asked > wait.since.asked for jump in ledger.find(wait.session, "month")
    )
    lost = [call for call in seen if call.result == GONE and call.since > known_at]
    require(Promise.WAITS, may_be_gone or not lost, f"{wait} is lost")
    require(Promise.WAITS, not seen or seen[-1].result != "open", f"{wait} cannot be settled")
    for call in ledger.decisions(wait):
        if call.refusal == "invalid_request" and call.asked > known_at and not may_be_gone:
            after = {each.result for each in seen if each.since > call.over}
            is_right = not after & {"open", call.kind} or ledger.find(wait.session, "row deleted")
            require(Promise.WAITS, is_right, f"{wait} could not be {call.kind} at {call.asked}")


def may_be_cancelled(ledger: Ledger, wait: Pending, by: float) -> bool:
    if (opener := ledger.opener_of(wait)) and (not opener.ending or opener.ending[0] == "aborted"):
        return True
    causes = ledger.find(wait.session, *_ENDINGS, *REWINDS, SUMMARISED_NAVIGATION, "row deleted")
    return any(
        call.asked < by and _may_follow(call, wait) and not call.was_needless
        for call in causes
        if call.kind != "trim" and _withdraws(ledger, call, wait) is not False
    )


def _may_follow(call: Call, wait: Pending) -> bool:
    """A navigation is a run, so it resumes after a restart that its caller did not outlive."""
    is_run = call.kind in ("navigate", SUMMARISED_NAVIGATION)
    return (call.told if is_run else call.over) > wait.since.asked


def _withdraws(ledger: Ledger, call: Call, wait: Pending) -> bool | None:
    """Whether a call takes the session back to before the wait's own, if the ledger can tell."""
    if call.kind in _ENDINGS:
        return True
    shown = {tag.lower() for said in wait.order.asked_in.request for tag in tags_in(said.text)}
    opened_by = opener.ending_told if (opener := ledger.opener_of(wait)) else NEVER
    if call.kind == "edit" and call.replaced:
        is_later = ledger.tagged_at[call.replaced] > opened_by
        return False if is_later else (call.replaced in shown or None)
    if call.kind not in ("navigate", "restore") or call.kept is None:
        return None
    if any(ledger.tagged_at[tag] > opened_by for tag in call.kept):
        return False
    own = {tag for tag in shown if tag[0] == "m"} - ledger.refused_tags()
    newest = max(own, key=ledger.tagged_at.__getitem__, default=None)
    hidden = ledger.find(wait.session, "trim", "day", "month", *_DAMAGE)
    return True if newest and newest not in call.kept and not hidden else None


def _check_cancellations(
    ledger: Ledger, verdict: Verdict, wait: Pending, seen: Sequence[Call]
) -> None:
    """Once a cancellation is acknowledged, the wait is not open and its call does not start."""
    known_at = min((call.asked for call in seen if call.result != GONE), default=NEVER)
    ticks = [
        call.told
        for call in ledger.find(wait.session, *_ENDINGS, *REWINDS)
        if known_at < call.asked and not call.was_needless and _withdraws(ledger, call, wait)
    ]
    ticks += [call.asked for call in seen if call.result == "cancelled"]
    opener = ledger.opener_of(wait)
    if opener and opener.ending and opener.ending.status == "aborted":
        ticks.append(opener.ending_told)
    cancelled_at = min(ticks, default=NEVER)
    still_open = [call for call in seen if call.result == "open" and call.since > cancelled_at]
    decided = [c for c in ledger.decisions(wait) if c.result == "new" and c.asked > cancelled_at]
    verdict.require(Promise.WAITS, not (still_open or decided), f"{wait} outlived its cancellation")
    for work in _runs_of(ledger, wait.order):
        is_late = work.began > cancelled_at and not ledger.was_out_of_touch(work)
        verdict.require(Promise.WAITS, not is_late, f"{wait} ran after it was cancelled")


def _check_follow_up(ledger: Ledger, verdict: Verdict, wait: Pending, seen: Sequence[Call]) -> None:
    """A verdict has a run, which tells the model that verdict and runs the call if it allows."""
    require, order = verdict.require, wait.order
    status = next((call.result for call in seen if call.result in _TOLD_AS), None)
    follow_up = ledger.messages.get((wait.session, wait.follow_up_key))
    runs = _runs_of(ledger, order)
    if wait.kind == "approval" and status not in (None, "approved"):
        require(Promise.WAITS, not runs, f"{wait} ran, though it was {status}")
    if not (status and follow_up and follow_up.ending):
        return
    if follow_up.ending.status not in ("reply", "silence"):
        return
    has_crashed = any(
        call.asked < follow_up.ending_told
        and (call.asked > follow_up.earliest or call.kind in OUT_OF_TOUCH)
        for call in ledger.find(wait.session, *_CRASHES, "disk full", "I/O error")
    )
    if status == "approved":  # A crash between the mark that it starts and the call leaves doubt.
        may_be_in_doubt = has_crashed and wait.has_started and order.tool != "charge"
        require(Promise.WAITS, runs or may_be_in_doubt, f"{wait} was approved, and never ran")
    for work in ledger.work:
        if (work.kind, work.session, work.key) == ("turn", wait.session, follow_up.key):
            told = [s.text for s in work.request if s.role == "tool" and s.call_ids == (wait.id,)]
            is_summarised = any(f"[{order.tag.upper()}]" in said.text for said in work.request)
            is_told = _TOLD_AS[status] in told[0] if told else is_summarised
            is_damaged = ledger.find(wait.session, "filter")
            require(Promise.WAITS, is_told or is_damaged, f"{wait} was {status}, but {told=}")


def _check_told(
    ledger: Ledger,
    verdict: Verdict,
    wait: Pending,
    seen: Sequence[Call],
    results: Mapping[str, str],
) -> None:
    """However its follow-up ends, a verdict is stored for the model. `results` are by entry id."""
    require, has_run = verdict.require, wait.kind == "approval" and _runs_of(ledger, wait.order)
    if not (status := next((call.result for call in seen if call.result in _TOLD_AS), None)):
        return
    for text in results.values():
        is_true = _TOLD_AS[status] in text and not (has_run and "Not run" in text)
        require(Promise.WAITS, is_true, f"{wait} was {status}, and is stored as {text[:200]!r}")
    follow_up = ledger.messages.get((wait.session, wait.follow_up_key))
    if follow_up and follow_up.ending and follow_up.ending.status in ("reply", "silence"):
        require(Promise.WAITS, len(results) <= 1, f"{wait} has {len(results)} outcomes stored")
    may_be_lost = may_be_cancelled(ledger, wait, NEVER) or ledger.may_be_cleaned_up(wait.session, 0)
    is_in_doubt = wait.has_started or (status == "approved" and seen[-1].result == GONE)
    require(Promise.WAITS, results or is_in_doubt or may_be_lost, f"{wait} was never told")


def _check_remembered(
    ledger: Ledger, verdict: Verdict, wait: Pending, seen: Sequence[Call]
) -> None:
    """While a wait is open, each request names it, however often the context is summarised."""
    opener = ledger.opener_of(wait)
    if not (opener and opener.ending and opener.ending.status == "reply"):
        return
    open_until = max((call.since for call in seen if call.result == "open"), default=0)
    for call in ledger.find(wait.session, *_HIDES_A_CALL, *CLEARS, *_DAMAGE):
        if _may_follow(call, wait):
            open_until = min(open_until, call.asked)
    if ledger.faults_during(opener, "kill", "power cut", "cancel", "clean stop", *_CRASHES):
        return  # The call's result may be of unknown outcome.
    for work in ledger.work:
        is_turn = (work.kind, work.session) == ("turn", wait.session)
        if is_turn and opener.ending_told < work.began < open_until:
            names = (f"result for {wait.id}", f"\n- {wait.id}: ")
            is_named = any(name in said.text for said in work.request for name in names)
            verdict.require(Promise.WAITS, is_named, f"the request at {work.began} lacks {wait}")
