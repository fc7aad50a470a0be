"""The tools with which a model keeps a session's memory notes."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache, partial

from turnkeeper import jsontext
from turnkeeper.errors import ToolError
from turnkeeper.patterns import lazy_pattern
from turnkeeper.storage.interface import Notes
from turnkeeper.tools.function import FunctionTool
from turnkeeper.tools.tool import Arguments, Tool

APPEND_TOOL = "memory_append"
MAX_NOTE_CHARS = 16_000
MAX_ANSWER_CHARS = 8000
_MAX_QUERY_CHARS = 200
_LINE_CHARS = 2000

# Chinese and Japanese have no spaces, so there each pair of characters is a term.
_TERM = lazy_pattern(r"(?=([\u3040-\u9fff]{2}))|([^\W\u3040-\u9fff]+)")


def memory_tools(notes: Notes, today: str, writable: bool) -> list[Tool]:
    """Tools that reach `notes` and nothing else. What they save goes under `today`."""
    memory = _Memory(notes, today)
    readers = [_as_tool(memory.memory_read), _as_tool(memory.memory_search)]
    return [_as_tool(memory.memory_append), *readers] if writable else [*readers]


class _Memory:
    def __init__(self, notes: Notes, today: str) -> None:
        self._notes = notes
        self._today = today

    async def memory_append(self, text: str) -> str:
        """Add something worth remembering to today's note."""
        text = jsontext.well_formed(text).strip()
        if not 0 < len(text) <= MAX_NOTE_CHARS:
            raise ToolError(f"A note takes from 1 to {MAX_NOTE_CHARS} characters.")
        await self._notes.append(self._today, text)
        return f"Saved under {self._today}."

    async def memory_read(self, date: str = "") -> str:
        """Read your latest notes, or those of one date (YYYY-MM-DD)."""
        notes = await self._notes.read()
        lines = _newest_lines({name: notes[name] for name in notes if name.startswith(date)})
        return "\n".join(reversed(_within_one_answer(lines))) or "There are no such notes."

    async def memory_search(self, query: str) -> str:
        """Find lines in your notes."""
        query = query[:_MAX_QUERY_CHARS].strip().casefold()
        terms = {pair or word for pair, word in _TERM.findall(query)} | {query}

        def matches(line: str) -> int:
            return sum(map(line.casefold().__contains__, terms))

        lines = filter(matches, _newest_lines(await self._notes.read()))
        best = sorted(lines, key=matches, reverse=True)
        return "\n".join(_within_one_answer(best)) or "No note matches."


def _as_tool(method: Callable[..., Awaitable[str]]) -> Tool:
    """Every turn needs these tools for its own notes, and reading a signature is slow."""
    return _prototype(method.__name__).with_call(partial(_call, method))


async def _call(method: Callable[..., Awaitable[str]], arguments: Arguments, _: object) -> str:
    return await method(**arguments)


@cache
def _prototype(name: str) -> Tool:
    return FunctionTool(getattr(object.__new__(_Memory), name))


def _newest_lines(notes: Mapping[str, str]) -> list[str]:
    lines = [
        f"{name}: {line[start : start + _LINE_CHARS]}"
        for name, text in notes.items()
        for line in text.splitlines()
        for start in range(0, len(line.rstrip()), _LINE_CHARS)
    ]
    return lines[::-1]


def _within_one_answer(lines: Iterable[str]) -> list[str]:
    more = "[There is more: search with other words.]"
    spare = MAX_ANSWER_CHARS - len(more)
    shown: list[str] = []
    for line in lines:
        if (spare := spare - len(line) - 1) < 0:
            return [*shown, more]
        shown.append(line)
    return shown
