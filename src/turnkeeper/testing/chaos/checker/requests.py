"""Checks of what models were sent."""

from collections.abc import Sequence

from turnkeeper.testing.chaos.checker.ledger import (
    NEVER,
    OUT_OF_TOUCH,
    REASONING,
    REWINDS,
    SUMMARISED_NAVIGATION,
    Call,
    Ledger,
    Message,
    Said,
    Work,
    tags_in,
)
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

ENDS_A_CONVERSATION = ("reset", "delete", "erase", "row deleted")


def check_requests(ledger: Ledger, verdict: Verdict) -> None:
    ran = {(work.session, f"call-{work.name}") for work in ledger.work if work.kind == "tool"}
    for work in ledger.work:
        if work.kind in ("tool", "probe"):
            continue
        where = f"the {work.kind} request of {work.session} at {work.began}"
        flaw = flaw_of(work.request)
        verdict.require(Promise.VALID_REQUEST, not flaw, f"{where} {flaw}")
        has_markup = any(REASONING in said.text for said in work.request)
        verdict.require(Promise.NO_LOSS_OR_LEAK, not has_markup, f"{where} holds markup")
        denied = {
            (work.session, s.call_ids[0])
            for s in work.request
            if s.role == "tool" and s.text.startswith("Not run")
        }
        verdict.require(Promise.ONCE_IN_ORDER, not denied & ran, f"{where} denies a call that ran")
        lineage = ledger.lineage(work.session)
        tags = {tag.lower() for said in work.request for tag in tags_in(said.text)}
        leaked = sorted(tag for tag in tags if ledger.owners[tag] not in lineage)
        verdict.require(Promise.NO_LOSS_OR_LEAK, not leaked, f"{where} holds others' {leaked}")
        if ledger.was_out_of_touch(work):
            continue
        for erase in ledger.find(work.session, "erase"):
            back = sorted(tags & ledger.erased_by(erase)) if erase.told < work.began else []
            verdict.require(Promise.NO_LOSS_OR_LEAK, not back, f"{where} holds erased {back}")
        if work.kind == "turn":
            _check_context(ledger, verdict, work, where)


def flaw_of(request: Sequence[Said]) -> str | None:
    """Why a strict provider would refuse it."""
    unanswered: list[str] = []
    previous = None
    for role, text, call_ids in request:
        if role == "tool":
            if call_ids[0] not in unanswered:
                return f"has a result for {call_ids[0]}, which nothing called"
            unanswered.remove(call_ids[0])
        elif unanswered:
            break
        elif not (text.strip() or call_ids):
            return "has an empty message"
        elif role == previous == "assistant":
            return "has two assistant messages in a row"
        else:
            unanswered = list(call_ids)
        previous = role
    if unanswered:
        return f"has no result for {unanswered}"
    return None if previous in ("user", "tool") else "leaves the model nothing to answer"


def _check_context(ledger: Ledger, verdict: Verdict, work: Work, where: str) -> None:
    session, require = work.session, verdict.require
    message = ledger.messages[session, work.key]
    spoken = [said.text for said in work.request if said.role != "tool"]
    shown = {tag.lower() for text in spoken for tag in tags_in(text)}
    due = _remembered(ledger, session, message.earliest, work.began)
    if not message.follows:
        due.add(message.asking_tag)
    elif ledger.may_come_from_any_node(message):
        # Any node may expire a wait, so its follow-up can pass a send that is still on its way.
        due = _remembered(ledger, session, message.earliest, work.began, acknowledged=True)
    for fork in ledger.find(session, "fork"):
        if fork.told < message.earliest and _fresh_since(ledger, session, work.began) < fork.asked:
            first = ledger.find(session, "fork")[0].asked
            due |= _remembered(ledger, ledger.parents[session], first, fork.told, ended=True)
    rewind = _last_rewind(ledger, session, work.began)
    kept = rewind.kept if rewind else None
    due = (due | (kept or set())) - ledger.refused_tags(work.began)
    require(Promise.DURABLE, due <= shown, f"{where} lacks {sorted(due - shown)}")

    commands = [text for text in spoken if text.startswith("/") or "memory_append" in text]
    require(Promise.NO_LOSS_OR_LEAK, not commands, f"{where} holds a command or a flush")
    has_navigated = any(c.asked < work.began for c in ledger.find(session, SUMMARISED_NAVIGATION))
    if any(call.asked < work.began for call in ledger.find(session, "search")):
        # Summaries quote what a search found, and that of a short branch does not use capitals.
        shown = set() if has_navigated else {tag for text in spoken for tag in tags_in(text)}
    if rewind and kept is not None and not has_navigated:
        past = {m.tag for m in ledger.messages_of(session) if m.is_answered_by(rewind.asked)}
        back = sorted(past & shown - kept)
        require(Promise.DURABLE, not back, f"{where} holds {back}, which {rewind} left out")
    resets = [call.asked for call in ledger.find(session, "reset") if call.told < work.began]
    last_reset = max(resets, default=0)
    old = [m.tag for m in ledger.messages_of(session) if m.latest < last_reset and m.tag in shown]
    require(Promise.DURABLE, not old, f"{where} holds {old}, from before a reset")


def _rewinds(ledger: Ledger, session: str, now: float) -> list[Call]:
    return [c for c in ledger.find(session, *REWINDS) if c.asked < now and not c.was_needless]


def _last_rewind(ledger: Ledger, session: str, now: float) -> Call | None:
    """The rewind that the context goes on from, unless something else may have come after it."""
    if not (rewinds := _rewinds(ledger, session, now)):
        return None
    *earlier, last = rewinds
    if last.told > now or any(call.over > last.asked for call in earlier):
        return None
    return last if _last_start(ledger, session, now) < last.asked else None


def _remembered(
    ledger: Ledger,
    session: str,
    arrived_by: int,
    now: float,
    *,
    ended: bool = False,
    acknowledged: bool = False,
) -> set[str]:
    """The messages and replies that must be in the context, themselves or summarised."""
    since = _fresh_since(ledger, session, now)

    def is_due(message: Message) -> bool:
        if ended and not message.is_answered_by(arrived_by):
            return False
        if acknowledged and message.acknowledged > arrived_by:
            return False
        if ledger.may_come_from_any_node(message) and any(
            end.asked < message.ending_told and end.over > message.earliest
            for end in ledger.find(session, *ENDS_A_CONVERSATION)
        ):
            return False  # It may have passed a reset that was still on its way.
        return not message.is_command and since <= message.earliest and message.latest < arrived_by

    tags = set()
    for message in filter(is_due, ledger.messages_of(session)):
        if message.has_text:
            tags.add(message.tag)
        if message.ending and message.ending.status == "reply":
            tags.update(tags_in(message.ending.text))
    return tags


def _fresh_since(ledger: Ledger, session: str, now: float) -> float:
    """A message that arrived since this tick is surely part of the current context."""
    rewinds = [call.over for call in _rewinds(ledger, session, now)]
    return max([_last_start(ledger, session, now), *rewinds])


def _last_start(ledger: Ledger, session: str, now: float) -> float:
    """The latest tick at which the session may have started afresh."""
    ends: list[float] = [
        call.asked for call in ledger.find(session, *ENDS_A_CONVERSATION) if call.asked < now
    ]
    jumps = [call.asked for call in ledger.find(session, "day", "month") if call.asked < now]
    if jumps and (ledger.resets_daily or ledger.may_be_cleaned_up(session, 0)):
        ends.append(_first_of_the_day(ledger, session, jumps[-1], now))
    return max(ends, default=0)


def _first_of_the_day(ledger: Ledger, session: str, jump: int, now: float) -> float:
    """The daily reset may wait for a message of the new day whose turn is not a resumed one."""
    crashes = [call.asked for call in ledger.find(session, "start", "actor crash")]
    for work in ledger.work:
        if (work.kind, work.session) == ("turn", session) and work.began <= now:
            message = ledger.messages[session, work.key]
            arrived = message.earliest
            is_resumed = message.retries or any(arrived < at < work.began for at in crashes)
            may_be_taken_over = ledger.faults_during(message, *OUT_OF_TOUCH)
            if arrived > jump and not (is_resumed or may_be_taken_over or message.follows):
                return message.latest
    return NEVER
