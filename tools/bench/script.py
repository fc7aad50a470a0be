"""What is said. A message opens with its script, so the mock and the driver agree on the reply."""

import random
import re
from typing import NamedTuple, Self
from zlib import crc32

_VOCABULARY = (
    "the a of and to in is for with on that it order invoice train garden release meeting budget "
    "recipe Tuesday harbour backup weather contract painting lantern schedule remember tomorrow "
    'could please because before 42 2031 "quoted" two\nlines src/app.py café Grüße niño привет '
    "спасибо 注文 明天见 ありがとう 안녕 مرحبا धन्यवाद 🙂"
)
WORDS = random.Random(0).choices(_VOCABULARY.split(" "), k=1 << 16)
_OPENING = re.compile(r"\(#([\w.-]+):(\d+):(\d+):(\d+):([01])([01])(\d+)\)")


class WrongAnswerError(Exception):
    """A target answered, but not as it should have. Its timing is worth nothing."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise WrongAnswerError(f"{what}: wanted {wanted!r:.200}, found {found!r:.200}")


def words(seed: str, count: int) -> list[str]:
    start = crc32(seed.encode()) % (len(WORDS) - count)
    return WORDS[start : start + count]


class Script(NamedTuple):
    name: str
    earlier: int = 0
    """The mock refuses a request that does not hold this many earlier turns."""
    chunks: int = 0
    """By default 5 to 35, by the name."""
    pace_ms: int = 0
    calls_tool: bool = False
    is_realistic: bool = False
    """The mock refuses a request that has less than `realistic.py` describes."""
    more_calls: int = 0
    """Beside the first, in the same message of the model's."""
    extra_words: int = 0
    """Added to the message. The reply does not depend on them."""

    @classmethod
    def find(cls, text: str) -> Self | None:
        if not (found := _OPENING.findall(text)):
            return None
        name, earlier, chunks, pace_ms, calls_tool, is_realistic, more_calls = found[-1]
        flags = (calls_tool == "1", is_realistic == "1")
        return cls(name, int(earlier), int(chunks), int(pace_ms), *flags, int(more_calls))

    @property
    def message(self) -> str:
        """Most are a line or two; one in sixteen is a pasted page."""
        draw = crc32(self.name.encode())
        count = 3 + draw % 37 if draw % 16 else 250
        flags = f"{self.calls_tool:d}{self.is_realistic:d}{self.more_calls}"
        opening = f"(#{self.name}:{self.earlier}:{self.chunks}:{self.pace_ms}:{flags})"
        return " ".join([opening, *words(self.name, count + self.extra_words)])

    @property
    def reply_words(self) -> list[str]:
        """What follows the name, a word to a chunk."""
        count = self.chunks or 5 + crc32(self.name.encode()) % 31
        return words(f"re {self.name}", count - 1)

    @property
    def reply(self) -> str:
        return " ".join([self.name, *self.reply_words])

    def check(self, pieces: list[str]) -> None:
        """The pieces make the reply, and a reply that took seconds did not come all at once."""
        expect("The reply", "".join(pieces), self.reply)
        if self.is_realistic:
            expect("The reply came in several pieces", sum(map(bool, pieces)) > 1, True)
