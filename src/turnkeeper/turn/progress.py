"""What a run's model calls have said and used so far."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from msgspec.structs import astuple

from turnkeeper.transcript.messages import AssistantMessage, Cost, ToolResultMessage, Usage
from turnkeeper.transcript.silence import deliverable, is_silence, streamable
from turnkeeper.turn.repetition import Repetition

_BETWEEN_MESSAGES = "\n\n"


class Progress:
    """The turn writes this, and its host may read it at any time, also after an error or an abort.

    A run that is resumed after a crash starts with the messages that it had stored.
    """

    def __init__(self, stored: Iterable[AssistantMessage] = ()) -> None:
        self.messages: list[AssistantMessage] = []
        """The model's finished messages, oldest first."""
        self.draft = ""
        """What may be shown of the message that is being written."""
        self.left_out: tuple[str, ...] = ()
        """The parts of its requests that a provider refused, and that the model did not get."""
        self.repetition = Repetition()
        self._said = ""
        self._calls: list[Usage] = []
        for message in stored:
            self.add(message)

    @property
    def usage(self) -> Usage | None:
        """Summed over the model calls that reported any; `None` before the first."""
        return _summed(self._calls) if self._calls else None

    @property
    def text(self) -> str:
        """All that may be shown of the run so far."""
        return _joined(self._said, self.draft) if self._said else self.draft

    def reply(self, *, background: bool) -> str:
        """All that the model said to the person; nothing if its last message chose silence."""
        is_silent = is_silence(self.messages[-1].text, background=background)
        return "" if is_silent else self._said

    def write(self, text: str) -> None:
        """Take all the text so far, without markup, of the message that is being written."""
        self.draft = streamable(text) if text else ""

    def count(self, usage: Usage) -> None:
        """Count a model call, whether or not its message is kept."""
        self._calls.append(usage)

    def count_result(self, result: ToolResultMessage) -> None:
        """Count what a sub-agent used, if one gave this result."""
        if result.usage:
            self.count(result.usage)

    def add(self, message: AssistantMessage) -> None:
        """Take a finished message, and count its call."""
        self.messages.append(message)
        if message.left_out:
            self.left_out = tuple(dict.fromkeys((*self.left_out, *message.left_out)))
        self._said, self.draft = _joined(self._said, deliverable(message.text)), ""
        if message.usage:
            self.count(message.usage)


def continuation(shown: str, text: str) -> str:
    """What to add for a reader who has seen `shown` and cannot unsee it, now that it is `text`."""
    if text.startswith(shown):
        return text[len(shown) :]
    seen, paragraphs = shown.split(_BETWEEN_MESSAGES), text.split(_BETWEEN_MESSAGES)
    same = sum(takewhile(bool, map(eq, seen, paragraphs)))
    return "".join(_BETWEEN_MESSAGES + paragraph for paragraph in paragraphs[same:])


def _joined(earlier: str, later: str) -> str:
    if not later.strip():
        return earlier
    return earlier.rstrip() + _BETWEEN_MESSAGES + later.lstrip("\n") if earlier else later


def _summed(calls: Sequence[Usage]) -> Usage:
    if len(calls) == 1:
        return calls[0]
    *counts, costs = zip(*map(astuple, calls), strict=True)
    totals: list[Any] = [*map(sum, counts), Cost(*map(sum, zip(*map(astuple, costs), strict=True)))]
    return Usage(*totals)
