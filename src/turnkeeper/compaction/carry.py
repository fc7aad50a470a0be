"""What code adds to a summary, because no model can be relied on to keep it."""

import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from turnkeeper.compaction.cut import Cut
from turnkeeper.compaction.identifiers import find_identifiers
from turnkeeper.compaction.job import Job
from turnkeeper.runs.waits import summary_note, without_note
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Message,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.stand_ins import STOPPED
from turnkeeper.transcript.tokens import estimate_tokens, shorten

REQUEST_KEY = "latestRequest"
"""In an entry's details: a turn can outlast several compactions."""

MAX_REQUEST_TOKENS = 4000
MAX_RULES_TOKENS = 500
RECENT_MESSAGE_TOKENS = 150
MAX_FAILURES = 8
FAILURE_TOKENS = 60

_IDENTIFIERS_LABEL = "Identifiers mentioned, oldest first: "
_HEADING = re.compile(r"(#{1,6})[ \t]+(.*)")


class Request(msgspec.Struct, frozen=True):
    """The last thing that the user said in the part that is summarised."""

    text: str
    is_open: bool

    def __str__(self) -> str:
        if self.is_open:
            return f"The user's request, still to be answered:\n{self.text}"
        return f"The user's last message up to here:\n{self.text}"


def request_to_carry(job: Job, cut: Cut) -> Request | None:
    """Quoted unless it was answered and the tail has later ones."""
    last = cut.leaving[-1] if cut.leaving else None
    if cut.kept:
        needed = type(cut.kept[0]) is not UserMessage or type(last) is not AssistantMessage
    else:
        careful = job.safeguard or job.config.identifier_policy == "strict"
        needed = careful or type(last) is not AssistantMessage
    if not needed or not (text := _last_user_text(cut.leaving) or _carried_request(job)):
        return None
    is_over = any(type(m) is AssistantMessage or m.text == STOPPED for m in job.context.recent[-1:])
    is_open = not is_over and not any(type(message) is UserMessage for message in cut.kept)
    max_tokens = min(_share(job, cut, 8), cut.fitting_tokens // 3, MAX_REQUEST_TOKENS)
    if not is_open:  # Or a paste that was dealt with would be all of its own summary.
        max_tokens = min(max_tokens, max(cut.max_tokens // 4, RECENT_MESSAGE_TOKENS // 2))
    return Request(shorten(text, max_tokens), is_open)


def identifier_tokens(job: Job, cut: Cut) -> int:
    """How much the list of identifiers may take."""
    if job.config.identifier_policy != "strict":
        return 0
    return min(_share(job, cut, 20), cut.fitting_tokens // 3)


def previous_summary(job: Job, cut: Cut) -> str:
    """Without what is added afresh each time."""
    text = without_note(job.context.summary or "")
    for standing in (_recall_note(job), _rules(job, cut)):
        text = text.replace(f"\n\n{standing}", "") if standing else text
    return text


def assemble(
    job: Job, cut: Cut, body: str, request: Request | None, identifiers: Mapping[str, int]
) -> str:
    """The text to store. The request, identifiers and waits are in it even if that is too long."""
    quoted = str(request or "")
    listed = _dropped_identifiers(identifiers, f"{body}\n{quoted}", identifier_tokens(job, cut))
    waiting = summary_note(job.waits, min(_share(job, cut, 10), cut.max_tokens // 4))
    spare = cut.max_tokens - estimate_tokens(_joined([body, listed, waiting, quoted]))
    standing = []
    for part in (_rules(job, cut), _recall_note(job)):
        if part and (tokens := estimate_tokens(part) + 1) <= spare:
            standing.append(part)
            spare -= tokens
    failures = turns = ""
    if job.safeguard:
        spare -= max(cut.max_tokens - cut.target_tokens, 0)
        turns = _newest_within("The last turns before this point:", _recent_turns(job, cut), spare)
        spare -= estimate_tokens(turns) + 1
        failures = _newest_within("Tool calls that failed:", _failures(cut.leaving), spare)
    return _joined([body, failures, turns, listed, *standing, waiting, quoted])


def _share(job: Job, cut: Cut, parts: int) -> int:
    return int(job.budget.window_tokens / parts / cut.scale)


def _joined(parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, parts))


def _last_user_text(messages: Sequence[Message]) -> str:
    """With those right before it, which had no reply of their own."""
    texts = []
    for message in reversed(messages):
        if type(message) is UserMessage:
            texts.append(message.text)
        elif texts:
            break
    return "\n".join(reversed(texts)).strip()


def _carried_request(job: Job) -> str:
    details = job.context.compaction.details if job.context.compaction else None
    text = details.get(REQUEST_KEY) if isinstance(details, dict) else None
    return text if isinstance(text, str) else ""


def _dropped_identifiers(newest_first: Mapping[str, int], text: str, max_tokens: int) -> str:
    present = set(find_identifiers(text))
    spare = max_tokens - estimate_tokens(_IDENTIFIERS_LABEL)
    carried = []
    for identifier, tokens in newest_first.items():
        if tokens <= spare and identifier not in present:
            carried.append(identifier)
            spare -= tokens
    # Oldest first, like all other text, so that the next compaction reads their ages right.
    return _IDENTIFIERS_LABEL + " ".join(reversed(carried)) if carried else ""


def _recall_note(job: Job) -> str:
    if not job.recall_tool:
        return ""
    return f"For anything missing here, search the full history with {job.recall_tool}."


def _rules(job: Job, cut: Cut) -> str:
    """The sections of AGENTS.md that `postCompactionSections` names, with their subsections."""
    wanted = {name.strip().casefold() for name in job.config.post_compaction_sections}
    lines = []
    depth, fenced = 0, False
    for line in job.agents_md.removeprefix("\ufeff").splitlines() if wanted else ():
        fenced ^= line.lstrip().startswith(("```", "~~~"))
        if not fenced and (heading := _HEADING.match(line)) and not 0 < depth < len(heading[1]):
            depth = len(heading[1]) if heading[2].rstrip("# \t").casefold() in wanted else 0
        if depth:
            lines.append(line)
    if not lines:
        return ""
    excerpt = shorten("\n".join(lines).strip(), min(_share(job, cut, 10), MAX_RULES_TOKENS))
    return f"From AGENTS.md:\n{excerpt}"


def _recent_turns(job: Job, cut: Cut) -> list[str]:
    """Newest first."""
    lines = []
    turns = job.config.recent_turns_preserve
    for message in reversed(cut.leaving):
        if not turns:
            break
        turns -= type(message) is UserMessage
        if type(message) is not ToolResultMessage and message.text.strip():
            speaker = "User" if type(message) is UserMessage else "Assistant"
            lines.append(f"- {speaker}: {shorten(message.text, RECENT_MESSAGE_TOKENS)}")
    return lines


def _failures(messages: Sequence[Message]) -> list[str]:
    """Newest first."""
    failed = [each for each in messages if type(each) is ToolResultMessage and each.is_error]
    return [
        f"- {result.tool_name}: {shorten(result.text, FAILURE_TOKENS)}"
        for result in reversed(failed[-MAX_FAILURES:])
    ]


def _newest_within(label: str, newest_first: Iterable[str], max_tokens: int) -> str:
    spare = max_tokens - estimate_tokens(label) - 1
    lines = []
    for line in newest_first:
        if (spare := spare - estimate_tokens(f"{line}\n")) < 0:
            break
        lines.append(line)
    return "\n".join([label, *reversed(lines)]) if lines else ""
