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
_OPENING = re.compile(r"\(#([\w.-]+):(\d+):(\d+):(\d+):([01])\)")


class WrongAnswerError(Exception):
    """A target answered, but not as it should have. Its timing is worth nothing."""


async def look_up(query: str) -> str:
    """Look something up."""
    return f"Nothing is known of {query}."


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

    @classmethod
    def find(cls, text: str) -> Self | None:
        if not (found := _OPENING.findall(text)):
            return None
        name, earlier, chunks, pace_ms, calls_tool = found[-1]
        return cls(name, int(earlier), int(chunks), int(pace_ms), calls_tool == "1")

    @property
    def message(self) -> str:
        """Most are a line or two; one in sixteen is a pasted page."""
        draw = crc32(self.name.encode())
        count = 3 + draw % 37 if draw % 16 else 250
        opening = f"(#{self.name}:{self.earlier}:{self.chunks}:{self.pace_ms}:{self.calls_tool:d})"
        return " ".join([opening, *words(self.name, count)])

    @property
    def reply_words(self) -> list[str]:
        """What follows the name, a word to a chunk."""
        count = self.chunks or 5 + crc32(self.name.encode()) % 31
        return words(f"re {self.name}", count - 1)

    @property
    def reply(self) -> str:
        return " ".join([self.name, *self.reply_words])
