"""Checks of promise 9: a passing outage fails nothing, and its waiting is cheap and in plain sight.

That order is kept through an outage is checked with promise 2, as at any other time.
"""

from turnkeeper.testing.chaos.checker.ledger import (
    BOTH_MODELS,
    EVERY_SESSION,
    OUT_OF_TOUCH,
    Call,
    Ledger,
    Message,
    Work,
)
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

PASSING_KINDS = ("server_error", "unreachable", "overloaded", "rate_limit", "timeout")

_FIRST_REQUESTS = 20
_SECONDS_A_REQUEST = 4
"""With `_FIRST_REQUESTS`, what a model that is known to be out may get: 170 in ten minutes."""
_TELLING_SECONDS = 45
"""A run has used up its attempts, and said that it waits, this long after its first failure."""
_NOTING_SECONDS = 10
"""The runtime has stored that an address answers this long after it did."""
_MACHINE_FAULTS = ("kill", "power cut", "cancel", "clean stop", "disk full", "I/O error")
_DELAYS = (*_MACHINE_FAULTS, *OUT_OF_TOUCH, "frozen runtime", "lock holder", "actor crash")


def check_outages(ledger: Ledger, verdict: Verdict) -> None:
    for parking in ledger.calls:
        if parking.kind == "parked":
            has_cause = ledger.outage_seconds and _was_a_model_out(ledger, parking)
            verdict.require(Promise.OUTAGE, has_cause, f"{parking.value} waited for no outage")
    if ledger.outage_seconds:
        for outage in ledger.find(EVERY_SESSION, "outage"):
            _check_requests(ledger, verdict, outage)
            _check_telling(ledger, verdict, outage)


def may_fail_for_outage(ledger: Ledger, message: Message, calls: list[Work]) -> bool:
    """Whether a model's outage was a reason to fail this run, whose own calls are `calls`.

    Messages that share a turn share the deadline of its first.
    """
    leader_key = (message.ending and message.ending.answered_by) or message.key
    leader = ledger.messages[message.session, leader_key]
    lived_seconds = message.ending_seconds - leader.first_send.asked_seconds
    outages = ledger.faults_during(leader, "outage")
    met = [
        work for work in ledger.work if work.outage in outages and work.began < message.ending_told
    ]
    return bool(
        lived_seconds >= ledger.outage_seconds - 0.001  # The runtime's clock counts milliseconds.
        or ledger.faults_during(leader, "day", "month")
        or any(call.fault and not call.is_passing for call in calls)
        or any(call.fault == "unreachable" and not _had_answered(ledger, call) for call in met)
    )


def _had_answered(ledger: Ledger, failed: Work) -> bool:
    """Whether the runtime must know that this model's address is not a mistake."""
    faults = ledger.find(failed.session, *_DELAYS)

    def was_noted(work: Work) -> bool:
        noted_by = work.ended_seconds + _NOTING_SECONDS
        return noted_by < failed.began_seconds and not any(
            fault.asked_seconds < noted_by and fault.ends_seconds >= work.ended_seconds
            for fault in faults
        )

    return any(
        was_noted(work) or (work.pid == failed.pid and not faults)
        for work in ledger.work
        if work.name == failed.name and work.answer is not None and work.kind != "probe"
        if work.ended_seconds < failed.began_seconds
    )


def _was_a_model_out(ledger: Ledger, parking: Call) -> bool:
    """A model had failed for a passing reason, and no probe that was sent since had passed."""
    calls = [w for w in ledger.work if w.began < parking.asked]
    passed = [w for w in calls if w.kind == "probe" and w.answer is not None]
    return any(
        not any(
            probe.name == failed.name
            and failed.ended_seconds < probe.began_seconds
            and probe.ended_seconds + _TELLING_SECONDS < parking.asked_seconds
            for probe in passed
        )
        for failed in calls
        if failed.is_passing
    )


def _check_requests(ledger: Ledger, verdict: Verdict, outage: Call) -> None:
    """Once a process has seen a probe fail, it asks that model seldom, however many runs wait."""
    counts: dict[tuple[int, str], int] = {}
    for work in ledger.work:
        if work.outage is outage and (work.kind == "probe" or (work.pid, work.name) in counts):
            counts[work.pid, work.name] = counts.get((work.pid, work.name), 0) + 1
    allowed = _FIRST_REQUESTS + outage.lasts_seconds / _SECONDS_A_REQUEST
    for (_, model), count in counts.items():
        verdict.require(Promise.OUTAGE, count <= allowed, f"{model} got {count} calls while out")


def _check_telling(ledger: Ledger, verdict: Verdict, outage: Call) -> None:
    """A run that has found both models out soon says that it waits."""
    for work in ledger.work if outage.value == BOTH_MODELS else ():
        if work.outage is outage and work.kind == "turn":
            message = ledger.messages[work.session, work.key]
            due_seconds = work.ended_seconds + _TELLING_SECONDS
            if due_seconds < min(outage.ends_seconds, message.ending_seconds):
                told = any(c.value == message.tag for c in ledger.find(work.session, "parked"))
                verdict.require(
                    Promise.OUTAGE,
                    told or ledger.faults_during(message, *_DELAYS),
                    f"{message.tag} waited through an outage, and did not say so",
                )
