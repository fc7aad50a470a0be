"""Checks that need the disk as it is at one instant."""

from collections.abc import Callable, Iterator
from datetime import datetime

from turnkeeper.testing.chaos.checker.ledger import Ending, Ledger, Message
from turnkeeper.testing.chaos.checker.transcripts import (
    Json,
    Transcript,
    call_ids,
    is_transcript,
    parse,
    read_transcripts,
    role_of,
    tag_of,
    text_of,
)
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict
from turnkeeper.testing.files import Files


class Witness:
    """Whatever a client is told must survive the worst power cut that could come right then."""

    def __init__(
        self,
        ledger: Ledger,
        verdict: Verdict,
        files: Files,
        now_ms: Callable[[], int],
        stale_ms: int,
    ) -> None:
        self._ledger, self._require = ledger, verdict.require
        self._files, self._now_ms, self._stale_ms = files, now_ms, stale_ms
        self._makers: dict[str, int] = {}
        self.kept: dict[str, bytes] = {}
        """What each transcript has durably held, by its first name."""

    def ended(self, message: Message, ending: Ending, how: str) -> None:
        tick = self._ledger.note(
            f"ended {message.tag} ({how}): {ending._replace(text=ending.text[:80])}"
        )
        if message.ending:
            self._require(
                Promise.ONCE_IN_ORDER,
                ending == message.ending,
                f"{message.tag} ended as {message.ending}, and then as {ending}",
            )
            return
        message.ending, message.ending_told = ending, tick
        if message.is_command or ending.status not in ("reply", "silence"):
            return
        self.stored(message.tag)
        if ending.status == "reply" and not self._may_be_erased(message.tag):
            entries = self._durable(str(ending.message_id))
            self._require(
                Promise.DURABLE,
                any(role_of(e) == "reply" and text_of(e) == ending.text for e in entries),
                f"the reply to {message.tag} was told before it was durable",
            )

    def stored(self, tag: str) -> None:
        self._require(
            Promise.DURABLE,
            any(tag_of(e) == tag for e in self._durable(f"[{tag}]")) or self._may_be_erased(tag),
            f"{tag} was said to be stored before it was durable",
        )

    def summarised(self, summary: str) -> None:
        self._require(
            Promise.DURABLE,
            any(entry.get("summary") == summary for entry in self._durable('"compaction"')),
            "a summary was told before it was durable",
        )

    def tool_began(self, tag: str) -> None:
        self._require(
            Promise.ONCE_IN_ORDER,
            any(f"call-{tag}" in call_ids(entry) for entry in self._durable(f"call-{tag}")),
            f"tool call {tag} ran before it was durable, so a crash could repeat it",
        )

    def step(self, pid: int, action: str, path: str) -> None:
        if action == "create":
            self._makers[path] = pid
        elif action in ("write", "truncate", "rename") and path.endswith(".jsonl"):
            is_new = self._makers.get(path) == pid and not self._files.read(path)
            self._require(
                Promise.ONE_WRITER,
                is_new or self._claim(f"{path}.lock").get("pid") == pid,
                f"process {pid} began to {action} {path} without its lock",
            )
        elif action == "remove" and path.endswith(".jsonl.lock"):
            file, claim = self._files.find(path), self._claim(path)
            if file and claim and claim["pid"] != pid:
                made_ms = datetime.fromisoformat(claim["createdAt"]).timestamp() * 1000
                self._require(
                    Promise.ONE_WRITER,
                    not file.flocks or self._now_ms() - made_ms >= self._stale_ms,
                    f"process {pid} took {path} from a live holder before it was stale",
                )

    def look_over_transcripts(self) -> None:
        """They are only ever appended to."""
        for path, data in self._files.under("/", durable=True).items():
            if is_transcript(path):
                name = path.partition(".jsonl")[0]
                self._require(
                    Promise.VALID_REQUEST,
                    data.startswith(self.kept.get(name, b"")),
                    f"durable bytes of {path} were changed",
                )
                self.kept[name] = data

    def transcripts(self) -> list[Transcript]:
        return read_transcripts(self._files.under("/", durable=True))

    def _may_be_erased(self, tag: str) -> bool:
        return self._ledger.may_be_erased(self._ledger.owners[tag], self._ledger.tagged_at[tag])

    def _claim(self, path: str) -> Json:
        return parse(self._files.read(path) or b"") or {}

    def _durable(self, text: str) -> Iterator[Json]:
        wanted = text.encode()
        for path, data in self._files.under("/", durable=True).items():
            if wanted in data and is_transcript(path):
                yield from filter(None, (parse(x) for x in data.split(b"\n") if wanted in x))
