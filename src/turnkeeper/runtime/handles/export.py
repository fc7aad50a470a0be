"""A document of all that is held on some sessions, made a page at a time in bounded memory.

The JSON has every stored line as it is. The Markdown is for a person to read: it names pictures
without their bytes, and puts whatever someone wrote in an indented block, where it stays text.
"""

import textwrap
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Literal

import msgspec

from turnkeeper import jsontext
from turnkeeper.sessions.inventory import Inventory
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.routing import Inbound
from turnkeeper.storage.format.attachments import without_attachments
from turnkeeper.storage.interface import Storage, Survey
from turnkeeper.storage.sql.tokens import Token
from turnkeeper.transcript.entries import Entry, iso_time
from turnkeeper.transcript.messages import Block, Document, Image, Text, Thinking, UserMessage
from turnkeeper.transcript.parse import parse_entry

Format = Literal["json", "markdown"]

PAGE_CHARS = 1024 * 1024

_RAW = msgspec.json.Decoder(msgspec.Raw)
_SPEAKERS = {"user": "User", "assistant": "Assistant", "toolResult": "Tool"}

_Part = str | Callable[[], Awaitable[list["_Part"]]]
"""Text, or a read that gives the parts which stand in its place."""


class Held(msgspec.Struct, frozen=True, rename="camel"):
    """What is stored under a key, a pattern or a person's id."""

    person: str | None
    sessions: tuple[str, ...]
    """Their keys, with those of threads, of sub-agents, and of sessions that left an archive."""
    chats: tuple[Inbound, ...]
    """The person's linked chats."""
    tokens: tuple[Token, ...]


class Export:
    def __init__(
        self, storage: Storage, held: Held, surveys: Mapping[str, Survey], form: Format
    ) -> None:
        self._storage, self._surveys, self._is_json = storage, surveys, form == "json"
        about = {"exportedAt": iso_time(storage.clock.now_ms()), **msgspec.to_builtins(held)}
        del about["sessions"]
        sessions: list[_Part] = [partial(self._session, key) for key in held.sessions]
        if self._is_json:
            self._parts = deque(_object_with(about, "sessions", sessions))
        else:
            self._parts = deque([f"# Export\n\n{_data(about)}", *sessions])
        self._parts.append("\n" * self._is_json)

    @property
    def is_done(self) -> bool:
        return not self._parts

    async def next_page(self) -> str:
        """The next part. Raises `StorageError` if a transcript is archived meanwhile."""
        page, room = list[str](), PAGE_CHARS
        while self._parts and room > 0:
            if isinstance(part := self._parts[0], str):
                page.append(part)
                self._parts.popleft()
                room -= len(part)
            else:
                parts = [piece for each in await part() for piece in _in_pieces(each)]
                self._parts.popleft()
                self._parts.extendleft(reversed(parts))
        return "".join(page)

    async def _session(self, key: str) -> list[_Part]:
        storage, survey = self._storage, self._surveys.get(agent_of(key))
        row, stored = await storage.read_row(key), storage.row_json(key)
        about = {
            "key": key,
            "row": stored and _value(stored),
            "notes": await storage.notes(key, None).read(),
            **await storage.records_of(key),
        }
        inventory = await survey.around(key, row) if survey else Inventory(())
        files = await storage.files_of(key, row, inventory)
        transcripts: list[_Part] = [partial(self._transcript, key, file.name) for file in files]
        if self._is_json:
            return _object_with(about, "transcripts", transcripts)
        rest = [
            f"### {name.capitalize()}\n\n{_data(it)}"
            for name, it in about.items()
            if it and name != "key"
        ]
        return [f"## Session\n\n{_block(key)}", *transcripts, *rest]

    async def _transcript(self, key: str, name: str) -> list[_Part]:
        lines = partial(self._lines, agent_of(key), name, 0, None)
        if self._is_json:
            return _object_with({"file": name}, "entries", [lines])
        return [f"### Transcript\n\n{_block(name)}", lines]

    async def _lines(
        self, agent_id: str, name: str, offset: int, last_id: str | None
    ) -> list[_Part]:
        lines, end = await self._storage.lines_of(agent_id, name, offset)
        parts: list[_Part] = []
        for line in lines:
            if self._is_json:
                parts += [",\n" if offset or parts else "", _json(_value(line))]
            elif entry := parse_entry(without_attachments(line)):
                parts.append(_described(entry, last_id))
                last_id = entry.id if entry.type != "session" else None
            elif line.strip():
                parts.append(f"**A damaged line**\n\n{_block(line.decode(errors='replace'))}")
        return [*parts, partial(self._lines, agent_id, name, end, last_id)] if lines else []


def _in_pieces(part: _Part) -> list[_Part]:
    if not isinstance(part, str):
        return [part]
    return [part[at : at + PAGE_CHARS] for at in range(0, len(part), PAGE_CHARS)]


def _object_with(fields: Mapping[str, Any], name: str, items: list[_Part]) -> list[_Part]:
    """A JSON object of `fields`, and then of the list `name`."""
    separated = [part for item in items for part in (",\n", item)][1:]
    return [f'{_json(fields)[:-1]},"{name}":[\n', *separated, "\n]}"]


def _value(stored: bytes) -> object:
    """Stored JSON as it is; or as text, if it is damaged."""
    try:
        stored.decode()
        return _RAW.decode(stored.removeprefix(b"\xef\xbb\xbf"))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return stored.decode(errors="replace")


def _json(value: object) -> str:
    return jsontext.encode(value).decode()


def _data(value: object) -> str:
    return _block(msgspec.json.format(_json(value)))


def _block(text: str) -> str:
    return textwrap.indent("\n".join(text.splitlines()), "    ") + "\n\n"


def _described(entry: Entry, last_id: str | None) -> str:
    if entry.type == "session":
        return ""
    message, facts = entry.message, [entry.timestamp, f"id {entry.id}"]
    if entry.parent_id and last_id and entry.parent_id != last_id:
        facts.append(f"a new branch, after {entry.parent_id}")
    if isinstance(message, UserMessage) and message.sender:
        facts.append(f"from {message.sender.name or message.sender.id}")
    if message:
        heading = _SPEAKERS[str(message.__struct_config__.tag)]
        body = [*map(_as_text, message.blocks)]
        body += (
            [_json(message.metadata)]
            if isinstance(message, UserMessage) and message.metadata
            else []
        )
    else:
        heading = "Summary" if entry.summary else "Record"
        body = [entry.summary or entry.line.decode(errors="replace")]
    return f"**{heading}**\n\n" + _block("\n".join([", ".join(filter(None, facts)), "", *body]))


def _as_text(block: Block) -> str:
    if isinstance(block, Text):
        return block.text
    if isinstance(block, Thinking):
        return f"[thinking] {block.thinking}"
    if isinstance(block, Image | Document):
        name = f" {block.name}" if isinstance(block, Document) else ""
        return f"[{block.mime_type}{name}; the JSON export has its bytes]"
    return f"[call] {block.name}({_json(block.arguments)})"
