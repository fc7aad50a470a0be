"""Checks of the files that a trial leaves."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from turnkeeper.testing.chaos.checker.erasure import check_erased
from turnkeeper.testing.chaos.checker.ledger import (
    CALLERS_SUMMARY,
    NEVER,
    SUMMARISED_NAVIGATION,
    UNFIT,
    Ledger,
    Message,
    tags_in,
)
from turnkeeper.testing.chaos.checker.transcripts import (
    RETIRED,
    Json,
    Move,
    Transcript,
    context_of,
    read_transcripts,
    role_of,
    tag_of,
    text_of,
    visible_tags,
)
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict


def check_stored(ledger: Ledger, verdict: Verdict, files: Mapping[str, bytes]) -> None:
    require = verdict.require
    messages = {message.tag: message for message in ledger.messages.values()}
    # A regenerate stores its text again, so its entry is known by its run and not by its tag.
    edits = {message.key: message for message in messages.values() if message.replaces}
    # A fork or a successor copies entries, ids and all.
    ids: dict[str, set[str]] = defaultdict(set)
    navigations = ("navigate", SUMMARISED_NAVIGATION)
    asked = [call for call in ledger.calls if call.kind in navigations and not call.was_needless]
    for transcript in read_transcripts(files):
        targets = {call.value for call in asked if transcript.may_be_of(call.session)}
        check_branch(verdict, transcript, targets, edits)
        _check_branch_summaries(ledger, verdict, transcript)
        _check_order(ledger, verdict, transcript, messages, edits)
        _check_compactions(ledger, verdict, transcript)
        for entry in transcript.entries:
            if tag := _own_tag(entry, edits):
                ids[tag].add(entry["id"])
    for tag, found in ids.items():
        require(Promise.ONCE_IN_ORDER, len(found) == 1, f"{tag} is stored {len(found)} times")

    def require_kept(tag: str, session: str, tick: float) -> None:
        is_kept = tag in ids or ledger.may_be_cleaned_up(session, tick)
        is_kept = is_kept or ledger.may_be_erased(session, tick)
        cleaned = any(tick < call.asked for call in ledger.find(session, "month"))
        require(Promise.NO_LOSS_OR_LEAK if cleaned else Promise.DURABLE, is_kept, f"{tag} is lost")

    for tag, message in messages.items():
        if not (message.has_text or message.copies) or all(
            send.changed_nothing for send in message.sends
        ):
            require(Promise.ONCE_IN_ORDER, tag not in ids, f"{tag} is stored, and should not be")
        elif message.acknowledged < NEVER:
            require_kept(tag, message.session, message.earliest)
        if message.ending and message.ending.status == "reply":
            for reply in tags_in(message.ending.text):
                require_kept(reply, message.session, message.earliest)
    notes = b"".join(data for path, data in files.items() if path.endswith(".md"))
    for call in ledger.calls:
        if call.kind == "append" and call.told < NEVER:
            require_kept(str(call.value), call.session, call.asked)
        elif call.kind == "erase" and call.told < NEVER:
            check_erased(ledger, verdict, call, files)
        elif call.kind == "memory note" and call.told < NEVER:
            is_kept = f"[{call.value}]".encode() in notes
            is_kept = is_kept or ledger.may_be_erased(call.session, call.asked)
            require(Promise.DURABLE, is_kept, f"the memory note {call.value} is lost")


def check_branch(
    verdict: Verdict,
    transcript: Transcript,
    targets: Collection[str | None] = (),
    edits: Mapping[str, Message] = {},
) -> None:
    """A branch may start only at one of `targets`, or beside an entry that one of `edits` replaces.

    Any other is the work of a second writer.
    """
    path, require = transcript.path, verdict.require

    def is_an_edit(move: Move) -> bool:
        edit = edits.get(move.entry.get("runId", ""))
        before = transcript.branch_to(edit.replaces)[-2:-1] if edit else []
        return [entry["id"] for entry in before] == [move.target]

    astray = [
        move.entry["id"]
        for move in transcript.moves
        if move.entry["type"] not in ("leaf", "branch_summary") or move.target not in targets
        if not is_an_edit(move)
    ]
    require(Promise.ONE_WRITER, not astray, f"{path} branches at {astray}, and nobody asked")
    require(Promise.ONE_WRITER, not transcript.breaks, f"{path} breaks at {transcript.breaks}")
    ids = Counter(entry["id"] for entry in transcript.entries)
    doubled = [entry_id for entry_id, count in ids.items() if count > 1]
    require(Promise.ONCE_IN_ORDER, not doubled, f"{path} holds {doubled} more than once")
    kinds = [entry.get("customType") for entry in transcript.entries]
    last = kinds.index(RETIRED) if RETIRED in kinds else len(kinds)
    require(Promise.ONE_WRITER, len(kinds) <= last + 1, f"{path} was written to once retired")


def _own_tag(entry: Json, edits: Mapping[str, Message]) -> str | None:
    edit = edits.get(entry.get("runId", "")) if role_of(entry) == "user" else None
    return edit.tag if edit else tag_of(entry)


def _check_order(
    ledger: Ledger,
    verdict: Verdict,
    transcript: Transcript,
    messages: Mapping[str, Message],
    edits: Mapping[str, Message],
) -> None:
    require = verdict.require
    newest: dict[str, Message] = {}
    replies = {message.key: 0 for message in messages.values() if message.retries}
    for entry in transcript.entries:
        role, key = role_of(entry), entry.get("runId", "")
        if message := messages.get(_own_tag(entry, edits) or ""):
            tag, last = message.tag, newest.setdefault(message.session, message)
            require(
                Promise.ONCE_IN_ORDER,
                ledger.may_be_behind(message, last),
                f"{tag} is stored after {last.tag}",
            )
            require(Promise.ONCE_IN_ORDER, key == message.key, f"{tag} is stored under run {key}")
            require(Promise.DURABLE, message.text.endswith(text_of(entry)), f"{tag} was changed")
            is_own_side = role == ("reply" if message.is_said else "user")
            require(Promise.DURABLE, is_own_side, f"{tag} is stored as a {role}")
            newest[message.session] = max(last, message, key=lambda each: each.earliest)
            replies[key] = 0
        elif role == "reply" and key in replies:
            replies[key] += 1
            is_first = replies[key] == 1
            require(Promise.ONCE_IN_ORDER, is_first, f"{transcript.path}: run {key} replied twice")


def _check_branch_summaries(ledger: Ledger, verdict: Verdict, transcript: Transcript) -> None:
    copied_summary, copies = context_of(transcript.copied)
    summarised = {tag for tag in tags_in(copied_summary.lower()) if tag[0] in "mrf"}
    for entry, left, _ in transcript.moves:
        is_move = entry["type"] in ("leaf", "branch_summary") and transcript.wrote(entry["id"])
        of_branch = entry.get("summary", "").partition("What came before all")[0].strip()
        is_written = of_branch not in ("", CALLERS_SUMMARY)
        target = entry.get("targetId", entry.get("parentId"))
        if is_move and not is_written and any(copy["id"] == target for copy in copies):
            lost = sorted(summarised - visible_tags(transcript.branch_to(entry["id"])))
            verdict.require(Promise.REAL_SUMMARY, not lost, f"move {entry['id']} forgot {lost}")
        if entry["type"] == "branch_summary" and is_written:
            before = visible_tags(transcript.branch_to(left)) - ledger.refused_tags()
            missing = sorted(before - visible_tags(transcript.branch_to(entry["id"])))
            where = f"branch summary {entry['id']} in {transcript.path}"
            verdict.require(Promise.REAL_SUMMARY, not missing, f"{where} leaves out {missing}")
            is_real = UNFIT not in entry["summary"]
            verdict.require(Promise.REAL_SUMMARY, is_real, f"{where} is cut off or too long")


def _check_compactions(ledger: Ledger, verdict: Verdict, transcript: Transcript) -> None:
    """A copy may lack what its compaction kept, so each is checked where it was written."""
    for entry in transcript.entries:
        if entry["type"] != "compaction" or not transcript.wrote(entry["id"]):
            continue
        branch = transcript.branch_to(entry["id"])
        previous, before = context_of(branch[:-1])
        summary, after = context_of(branch)
        removed = {tag for tag in tags_in(previous) if tag.isupper()}
        removed |= {tag.upper() for tag in _tags(before) - _tags(after) - ledger.refused_tags()}
        missing = sorted(removed - set(tags_in(summary)))
        where = f"summary {entry['id']} in {transcript.path}"
        verdict.require(Promise.REAL_SUMMARY, not missing, f"{where} leaves out {missing}")
        is_real = summary.strip() and UNFIT not in summary
        verdict.require(Promise.REAL_SUMMARY, is_real, f"{where} is empty, cut off or too long")


def _tags(entries: Sequence[Json]) -> set[str]:
    calls = {entry["id"] for entry in entries if role_of(entry) == "call"}
    results = [e for e in entries if role_of(e) == "toolResult" and e.get("parentId") in calls]
    own = {tag for entry in results for tag in tags_in(text_of(entry))[:1] if tag[0] == "t"}
    moves = [entry["summary"] for entry in entries if entry["type"] == "branch_summary"]
    return own | set(tags_in(" ".join(moves).lower())) | set(filter(None, map(tag_of, entries)))
