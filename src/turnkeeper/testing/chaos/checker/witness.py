"""Checks that need the storage as it is at one instant."""

from collections.abc import Callable, Iterator, Mapping

from turnkeeper.testing.chaos.checker.ledger import Ending, Ledger, Message
from turnkeeper.testing.chaos.checker.transcripts import (
    Json,
    Transcript,
    call_ids,
    name_of,
    parse,
    read_transcripts,
    role_of,
    tag_of,
    text_of,
)
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict


class Witness:
    """Whatever a client is told must survive the worst power cut that could come right then."""

    def __init__(
        self, ledger: Ledger, verdict: Verdict, durable: Callable[[], Mapping[str, bytes]]
    ) -> None:
        """`durable` gives, by path, what no crash could take of each transcript."""
        self._ledger, self._require, self._durable_transcripts = ledger, verdict.require, durable
        self.kept: dict[str, bytes] = {}
        """What each transcript has durably held, by its first name."""

    def ended(self, message: Message, ending: Ending, how: str) -> None:
        tick = self._ledger.note(
            f"ended {message.tag} ({how}): {ending._replace(text=ending.text[:80])}"
        )
        if message.ending:
            # A node that looks for the outcome of a run which another has erased finds none.
            was_erased = ending.status == "aborted" and self._may_be_erased_since(message)
            self._require(
                Promise.ONCE_IN_ORDER,
                ending == message.ending or (was_erased and self._ledger.nodes > 1),
                f"{message.tag} ended as {message.ending}, and then as {ending}",
            )
            return
        message.ending, message.ending_told = ending, tick
        message.ending_seconds = self._ledger.seconds()
        if message.is_command or message.is_said or ending.status not in ("reply", "silence"):
            return
        if not message.follows:
            self.stored(message.asking_tag)
        if ending.status == "reply" and not self._may_be_erased_since(message):
            entries = self._durable(str(ending.message_id))
            self._require(
                Promise.DURABLE,
                any(role_of(e) == "reply" and text_of(e) == ending.paragraphs[-1] for e in entries),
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

    def look_over_transcripts(self) -> None:
        """They are only ever appended to."""
        for path, data in self._durable_transcripts().items():
            self._require(
                Promise.VALID_REQUEST,
                data.startswith(self.kept.get(name_of(path), b"")),
                f"durable bytes of {path} were changed",
            )
            self.kept[name_of(path)] = data

    def transcripts(self) -> list[Transcript]:
        return read_transcripts(self._durable_transcripts())

    def _may_be_erased_since(self, message: Message) -> bool:
        return self._may_be_erased(
            message.follows.order.tag if message.follows else message.asking_tag
        )

    def _may_be_erased(self, tag: str) -> bool:
        return self._ledger.may_be_erased(self._ledger.owners[tag], self._ledger.tagged_at[tag])

    def _durable(self, text: str) -> Iterator[Json]:
        wanted = text.encode()
        for data in self._durable_transcripts().values():
            if wanted in data:
                yield from filter(None, (parse(x) for x in data.split(b"\n") if wanted in x))
