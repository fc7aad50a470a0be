"""Checks of outcomes, aborts and deliveries. They need only the ledger."""

from collections import Counter

from turnkeeper.testing.chaos.checker.ledger import (
    CLEARS,
    NEVER,
    OUT_OF_TOUCH,
    SUMMARISED_NAVIGATION,
    TURN_SECONDS,
    Call,
    Ending,
    Ledger,
    Message,
    Work,
    tags_in,
)
from turnkeeper.testing.chaos.checker.outages import PASSING_KINDS, may_fail_for_outage
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict
from turnkeeper.testing.chaos.checker.waits import may_be_cancelled

_DISK = ("disk full", "I/O error")
_WAITS = (
    "lock holder",
    "frozen runtime",
    "disk full",
    "hung model",
    "slow tool",
    "429",
    *OUT_OF_TOUCH,
)
_RIVAL_TICKS = 3  # What a racing message's rival adds to the trace, just before it.
_CAUSES = {
    "busy": ("lock holder", "frozen runtime", *OUT_OF_TOUCH),
    "storage": _DISK,
    "disk_full": _DISK,
    "timeout": _WAITS,
    "overflow": ("bad summary", "provider error", "hung model", "refused call", "overflow"),
    "refused": ("refused call",),
    "crashed": ("actor crash",),
    "unavailable": ("actor crash", *OUT_OF_TOUCH),
    "internal": ("actor crash",),
}
"""The faults, in its own session or in all, for which a run may end with each kind of error.

One counts only if it was in effect while the run lived.
"""


def check_runs(ledger: Ledger, verdict: Verdict) -> None:
    for message in ledger.messages.values():
        _check_sends(ledger, verdict, message)
        if message.ending:
            _check_ending(ledger, verdict, message, message.ending)
            _check_delivery(ledger, verdict, message, message.ending)
    _check_work(ledger, verdict)
    for call in ledger.calls:
        if call.kind in ("abort", *CLEARS) and call.told < NEVER and not call.was_needless:
            _check_abort(ledger, verdict, call)


def _check_sends(ledger: Ledger, verdict: Verdict, message: Message) -> None:
    tag, require = message.tag, verdict.require
    new = [send for send in message.sends if send.result == "new"]
    require(Promise.ONCE_IN_ORDER, len(new) <= 1, f"{tag} was accepted as new {len(new)} times")
    for send in new:
        is_first = send.asked <= message.acknowledged
        require(Promise.ONCE_IN_ORDER, is_first, f"the key of {tag} was forgotten")
    if message.sends[0].told < NEVER:
        is_new = message.sends[0].result == "new"
        require(Promise.ONCE_IN_ORDER, is_new, f"{tag} was taken for another message")
    require(Promise.ONCE_IN_ORDER, not message.is_awaited, f"{tag} has no outcome")
    heard = [c for c in ledger.find(message.session, "final event") if c.value == tag]
    # A node that was out of touch publishes late, and so may reach a process that started since.
    may_be_late = heard and ledger.faults_during(message, *OUT_OF_TOUCH, until=heard[-1].asked)
    hearers = Counter(pid if may_be_late else node for node, pid in (c.result for c in heard))
    events = max(hearers.values(), default=0)
    require(Promise.ONCE_IN_ORDER, events <= 1, f"{tag} had {events} final events")


def _check_ending(ledger: Ledger, verdict: Verdict, message: Message, ending: Ending) -> None:
    tag, session, require = message.tag, message.session, verdict.require
    key = ending.answered_by or message.key
    calls = [w for w in ledger.work if (w.kind, w.session, w.key) == ("turn", session, key)]
    if message.is_said:
        is_sent = (ending.status, ending.text) == ("reply", message.text) and not calls
        require(Promise.DURABLE, is_sent, f"the colleague's {tag} ended as {ending}")
    elif ending.status == "aborted":
        causes = ledger.find(session, "abort", *CLEARS, "row deleted", "interrupting")
        since = message.earliest - _RIVAL_TICKS * message.is_racing
        asked = any(
            since < cause.asked < message.ending_told and not cause.was_needless for cause in causes
        )
        asked = asked or bool(message.follows and may_be_cancelled(ledger, message.follows, NEVER))
        require(Promise.OWN_TROUBLE, asked, f"{tag} was aborted, and nobody had asked for that")
    elif ending.status == "error":
        _check_error(ledger, verdict, message, ending, calls)
    elif not message.respond:
        is_quiet = ending.status == "silence" and not calls
        require(Promise.ONCE_IN_ORDER, is_quiet, f"{tag} was only to be stored, and was answered")
    elif not (message.is_command or (ending.status == "silence" and ledger.may_be_paused(message))):
        earlier = (*_inherited(ledger, message), *_retried(ledger, message))
        answered = [c for c in dict.fromkeys((*calls, *earlier)) if c.answer is not None]
        if ending.answered_by:
            shown = {t.lower() for c in answered for said in c.request for t in tags_in(said.text)}
            holds = (
                ending.status == "silence" and message.asking_tag in shown | ledger.refused_tags()
            )
        else:
            holds = any(call.answer == (ending.paragraphs[-1] or "NO_REPLY") for call in answered)
            if ending.status == "reply":
                _check_text_beside_calls(ledger, verdict, message, ending, answered)
        require(Promise.ONCE_IN_ORDER, holds, f"no model gave {tag} its outcome, {ending}")


def _check_text_beside_calls(
    ledger: Ledger, verdict: Verdict, message: Message, ending: Ending, answered: list[Work]
) -> None:
    """A reply holds what was said beside each call that ran: once, in order, and nothing else."""
    ran = {work.name for work in ledger.work if work.kind == "tool"}
    told = ending.paragraphs[:-1]
    due = [
        call.answer
        for call in sorted(answered, key=lambda call: call.began)
        if call.answer
        and call.tool_tags
        and (call.answer in told or (call.key == message.key and call.tool_tags[0] in ran))
    ]
    verdict.require(Promise.NO_LOSS_OR_LEAK, told == due, f"{message.tag} got {told}, not {due}")


def _check_error(
    ledger: Ledger, verdict: Verdict, message: Message, ending: Ending, calls: list[Work]
) -> None:
    kind = ending.error_kind or ""
    is_own = any(call.fault == kind and not call.is_passing for call in calls)
    has_cause = is_own or _had_cause(ledger, message, kind)
    failure = f"{message.tag} failed with {kind}: {ending.text}"
    met_outage = ledger.faults_during(message, "outage", "429") or any(c.is_passing for c in calls)
    if not has_cause and met_outage and kind in (*PASSING_KINDS, "overflow"):
        may_fail = may_fail_for_outage(ledger, message, calls)
        verdict.require(Promise.OUTAGE, may_fail, f"{failure}, and should have waited")
    else:
        verdict.require(Promise.OWN_TROUBLE, has_cause, f"with no cause in its session, {failure}")


def _inherited(ledger: Ledger, message: Message) -> list[Work]:
    """The calls that were shown this message, of runs that were given up before they could tell."""
    given_up = {
        other.key
        for other in ledger.messages_of(message.session)
        if other.ending and other.ending.error_kind == "interrupted"
    }
    return [
        work
        for work in ledger.work
        if (work.kind, work.session) == ("turn", message.session)
        and work.key in given_up
        and any(message.tag in map(str.lower, tags_in(said.text)) for said in work.request)
    ]


def _retried(ledger: Ledger, message: Message) -> list[Work]:
    """The calls that a retry goes on from: of the failed turn, and of its other retries."""
    if not message.retries:
        return []
    turn = _first_turn(ledger, message)
    runs = [m for m in ledger.messages_of(message.session) if _first_turn(ledger, m) is turn]
    runs += [  # A follow-up adds no person's message, so a retry also goes on from one that failed.
        other
        for other in ledger.messages_of(message.session)
        if _first_turn(ledger, other).follows and not other.is_answered_by(NEVER)
        if turn.earliest < other.ending_told <= message.ending_told
    ]
    keys = {run.key for run in runs}
    own = [
        w for w in ledger.work if (w.kind, w.session) == ("turn", turn.session) and w.key in keys
    ]
    inherited = [work for run in runs for work in _inherited(ledger, run)]
    return [work for work in (*inherited, *own) if work.began < message.ending_told]


def _first_turn(ledger: Ledger, message: Message) -> Message:
    """The run that led the first turn for this one's text."""
    if leader := message.ending and message.ending.answered_by:
        return _first_turn(ledger, ledger.messages[message.session, leader])
    return _first_turn(ledger, message.retries) if message.retries else message


def _had_cause(ledger: Ledger, message: Message, error_kind: str) -> bool:
    if error_kind == "timeout":
        if leader := message.ending and message.ending.answered_by:  # They share one time limit.
            return _had_cause(ledger, ledger.messages[message.session, leader], error_kind)
        lived_seconds = message.ending_seconds - message.first_send.asked_seconds
        if lived_seconds < TURN_SECONDS - 1e-6:  # The subtraction rounds.
            return False
    if error_kind != "interrupted":
        return bool(ledger.faults_during(message, *_CAUSES.get(error_kind, ())))
    faults = ledger.faults_during(
        message, "kill", "power cut", "day", "month", *_DISK, *OUT_OF_TOUCH
    )
    since = Counter(fault.kind for fault in faults)
    days = since.pop("day", 0)
    return days > 1 or "month" in since or since.total() >= 3


def _check_delivery(ledger: Ledger, verdict: Verdict, message: Message, ending: Ending) -> None:
    tag, session, require = message.tag, message.session, verdict.require
    found = [call for call in ledger.find(session, "delivery") if call.value == tag]
    is_due = session in ledger.peers and ending.status in ("reply", "error")
    if not is_due or ending.answered_by or not (message.respond or message.is_said):
        require(Promise.NO_LOSS_OR_LEAK, not found, f"{tag} was delivered, and should not be")
        return
    too_old = any(jump.asked > message.earliest for jump in ledger.find(session, "month"))
    is_gone = too_old or ledger.may_be_erased(session, message.earliest)
    is_gone = is_gone or (ending.status == "error" and ledger.may_be_paused(message))
    require(Promise.DURABLE, found or is_gone, f"the outcome of {tag} was never delivered")
    confirmations = (call.told for call in ledger.find(session, "confirm") if call.value == tag)
    confirmed = min(confirmations, default=NEVER)
    for call in found:
        peer, status, text = call.result
        # A node may take a delivery, freeze past its lease, and only then hand it out.
        was_frozen = any(
            fault.asked < confirmed and call.asked_seconds <= fault.ends_seconds
            for fault in ledger.find("", "frozen node")
            if fault.value == str(call.pid)
        )
        is_in_time = call.asked < confirmed or was_frozen
        require(Promise.DURABLE, is_in_time, f"{tag} came again once confirmed")
        shows_own_text = status == "reply" or message.is_command
        is_right = text == ending.text if shows_own_text else ending.text not in text
        require(
            Promise.NO_LOSS_OR_LEAK,
            is_right and (peer, status) == (ledger.peers[session], ending.status),
            f"{tag} ended as {ending}, and was delivered as {call.result}",
        )


def _check_work(ledger: Ledger, verdict: Verdict) -> None:
    require = verdict.require
    for tag, count in Counter(work.name for work in ledger.work if work.kind == "tool").items():
        is_once = count == 1 or tag in ledger.orders  # Those are checked with promise 10.
        require(Promise.ONCE_IN_ORDER, is_once, f"tool call {tag} ran {count} times")
    unfinished = {tag for work in ledger.work if not work.is_whole for tag in work.tool_tags}
    for work in ledger.work:
        is_forbidden = work.kind == "tool" and work.name in unfinished
        require(Promise.ONCE_IN_ORDER, not is_forbidden, f"the unfinished call {work.name} ran")
    newest: dict[str, Message] = {}
    limited = [work for work in ledger.work if work.quiet_seconds]
    for work in ledger.work:
        for cause in limited:
            if (cause.name, cause.pid) == (work.name, work.pid):
                since = work.began_seconds - cause.ended_seconds
                is_early = 0 < since < cause.quiet_seconds - 1e-6
                require(Promise.OWN_TROUBLE, not is_early, f"{work.name} was called in its pause")
        if work.kind not in ("turn", "tool") or ledger.was_out_of_touch(work):
            continue
        message = ledger.messages[work.session, work.key]
        was_aborted = message.ending and message.ending.status == "aborted"
        require(
            Promise.ABORT_WINS if was_aborted else Promise.ONCE_IN_ORDER,
            work.began < message.ending_told,
            f"{message.tag} was still worked on after its outcome was told",
        )
        last = newest.setdefault(work.session, message)
        is_in_order = ledger.may_be_behind(message, last)
        require(Promise.ONCE_IN_ORDER, is_in_order, f"{message.tag} ran after {last.tag}")
        newest[work.session] = max(last, message, key=lambda each: each.earliest)


def _check_abort(ledger: Ledger, verdict: Verdict, abort: Call) -> None:
    """An abort names one run's key, or stops all that came before it, housekeeping included."""
    session, require = abort.session, verdict.require
    messages = ledger.messages_of(session)
    stopped = {m.key for m in messages if m.latest < abort.asked and abort.value in (None, m.key)}
    for key in abort.result if abort.kind == "abort" else ():
        if message := ledger.messages.get((session, key)):
            stopped.add(key)
            status = message.ending.status if message.ending else "aborted"
            require(Promise.ABORT_WINS, status == "aborted", f"{message.tag} ended as {status}")
    later = (
        call.asked
        for call in ledger.find(
            session, "send", "retry", "follow-up", "new text", "compact", SUMMARISED_NAVIGATION
        )
        if call.asked > abort.asked or call.told > abort.told
    )
    resumed = max(min(later, default=NEVER), abort.asked) if abort.value is None else 0
    for work in ledger.work:
        is_stopped = work.key in stopped if work.kind in ("turn", "tool") else work.began < resumed
        if work.session == session and is_stopped and not ledger.was_out_of_touch(work):
            require(
                Promise.ABORT_WINS,
                work.began < abort.told and work.ended_seconds <= abort.told_seconds,
                f"a {work.kind} call of {session} went on after the {abort.kind} at {abort.asked}",
            )
