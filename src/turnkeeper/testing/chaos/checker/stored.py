"""Checks of the files that a trial leaves."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from turnkeeper.testing.chaos.checker.ledger import NEVER, UNFIT, Ledger, Message, tags_in
from turnkeeper.testing.chaos.checker.transcripts import (
    Json,
    Transcript,
    context_of,
    read_transcripts,
    role_of,
    tag_of,
    text_of,
)
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict


def check_stored(ledger: Ledger, verdict: Verdict, files: Mapping[str, bytes]) -> None:
    require = verdict.require
    messages = {message.tag: message for message in ledger.messages.values()}
    ids: dict[str, set[str]] = defaultdict(
        set
    )  # A fork or a successor copies entries, ids and all.
    for transcript in read_transcripts(files):
        check_branch(verdict, transcript)
        _check_order(verdict, transcript, messages)
        _check_compactions(verdict, transcript)
        for entry in transcript.branch:
            if tag := tag_of(entry):
                ids[tag].add(entry["id"])
    for tag, found in ids.items():
        require(Promise.ONCE_IN_ORDER, len(found) == 1, f"{tag} is stored {len(found)} times")

    def require_kept(tag: str, session: str, tick: float) -> None:
        is_kept = tag in ids or ledger.may_be_cleaned_up(session, tick)
        cleaned = any(tick < call.asked for call in ledger.find(session, "month"))
        require(Promise.NO_LOSS_OR_LEAK if cleaned else Promise.DURABLE, is_kept, f"{tag} is lost")

    for tag, message in messages.items():
        if message.is_command or all(send.changed_nothing for send in message.sends):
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
        elif call.kind == "memory note" and call.told < NEVER:
            is_kept = f"[{call.value}]".encode() in notes
            require(Promise.DURABLE, is_kept, f"the memory note {call.value} is lost")


def check_branch(verdict: Verdict, transcript: Transcript) -> None:
    """Nobody changes branch in a trial, so a second branch is the work of a second writer."""
    path, require = transcript.path, verdict.require
    astray = len(transcript.entries) - len(transcript.branch)
    require(Promise.ONE_WRITER, not astray, f"{astray} entries of {path} are off its branch")
    require(Promise.ONE_WRITER, not transcript.breaks, f"{path} breaks at {transcript.breaks}")
    ids = Counter(entry["id"] for entry in transcript.entries)
    doubled = [entry_id for entry_id, count in ids.items() if count > 1]
    require(Promise.ONCE_IN_ORDER, not doubled, f"{path} holds {doubled} more than once")
    kinds = [entry.get("customType") for entry in transcript.entries]
    last = kinds.index("turnkeeper:retired") if "turnkeeper:retired" in kinds else len(kinds)
    require(Promise.ONE_WRITER, len(kinds) <= last + 1, f"{path} was written to once retired")


def _check_order(verdict: Verdict, transcript: Transcript, messages: Mapping[str, Message]) -> None:
    require = verdict.require
    newest: dict[str, Message] = {}
    replies: dict[str, int] = {}
    for entry in transcript.branch:
        role, key = role_of(entry), entry.get("runId", "")
        if role == "user" and (message := messages.get(tag_of(entry) or "")):
            tag, last = message.tag, newest.setdefault(message.session, message)
            require(
                Promise.ONCE_IN_ORDER,
                message.latest >= last.earliest,
                f"{tag} is stored after {last.tag}",
            )
            require(Promise.ONCE_IN_ORDER, key == message.key, f"{tag} is stored under run {key}")
            require(Promise.DURABLE, message.text.endswith(text_of(entry)), f"{tag} was changed")
            newest[message.session] = max(last, message, key=lambda each: each.earliest)
            replies[key] = 0
        elif role == "reply" and key in replies:
            replies[key] += 1
            is_first = replies[key] == 1
            require(Promise.ONCE_IN_ORDER, is_first, f"{transcript.path}: run {key} replied twice")


def _check_compactions(verdict: Verdict, transcript: Transcript) -> None:
    ids = {entry["id"] for entry in transcript.branch}
    found = [(at, e) for at, e in enumerate(transcript.branch) if e["type"] == "compaction"]
    for at, entry in found:
        if at != found[-1][0] and entry["firstKeptEntryId"] not in ids:
            continue  # A fork copies one that is superseded, but not all that it kept.
        previous, before = context_of(transcript.branch[:at])
        summary, after = context_of(transcript.branch[: at + 1])
        removed = {tag for tag in tags_in(previous) if tag.isupper()}
        removed |= {tag.upper() for tag in _tags(before) - _tags(after)}
        missing = sorted(removed - set(tags_in(summary)))
        where = f"summary {entry['id']} in {transcript.path}"
        verdict.require(Promise.REAL_SUMMARY, not missing, f"{where} leaves out {missing}")
        is_real = summary.strip() and UNFIT not in summary
        verdict.require(Promise.REAL_SUMMARY, is_real, f"{where} is empty, cut off or too long")


def _tags(entries: Sequence[Json]) -> set[str]:
    calls = {entry["id"] for entry in entries if role_of(entry) == "call"}
    results = [e for e in entries if role_of(e) == "toolResult" and e.get("parentId") in calls]
    own = {tag for entry in results for tag in tags_in(text_of(entry))[:1] if tag[0] == "t"}
    return own | set(filter(None, map(tag_of, entries)))
