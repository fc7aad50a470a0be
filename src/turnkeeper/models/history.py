"""A request's messages, mended so that one model accepts them, and encoded.

Invariants:
- A message's encoding depends only on it and on what comes before it. So a request that extends
  the last one encodes only its new messages, and starts with the same bytes, which providers cache.
- Call ids are valid for the provider and unique, and each result has the id of its call.
- Opaque state (a block's signature, and thinking) goes back only to the model that wrote it.
  Thinking that is bound to what preceded it goes back only while that is unchanged.
"""

import hashlib
import re
import zlib
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from turnkeeper.models.model import ModelInfo
from turnkeeper.models.rules import Rules
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Document,
    Message,
    Text,
    Thinking,
    ToolCall,
    ToolResultMessage,
)

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_MISTRAL_ID = r"[A-Za-z0-9]{9}"


class History:
    """The messages of a session's last request to one model, and their encodings.

    It is kept on the first message, so that it lives as long as the session's context does.
    """

    __slots__ = ("_checksums", "_encode", "_ids", "_info", "_media", "_parts", "_rules", "_sources")

    def __init__(
        self, info: ModelInfo, rules: Rules, encode: Callable[[Message], bytes], checksum: int
    ) -> None:
        self._info, self._rules, self._encode = info, rules, encode
        self._sources: list[Message | None] = []
        self._parts: list[bytes] = []
        self._media: dict[int, Message] = {}
        """By position, the mended messages with pictures or PDFs. Their encodings are not kept,
        because that would hold each picture in memory twice."""
        self._checksums = [checksum]
        """Of the prompt and the tools, and then of those and each further message."""
        self._ids: dict[str, int] = {}
        """The call ids that were sent, and the position of each one's message."""

    def is_for(self, encode: Callable[[Message], bytes], checksum: int) -> bool:
        """Whether it was made by the same dialect, after the same prompt and tools."""
        return self._encode == encode and self._checksums[0] == checksum

    @property
    def checksum(self) -> int:
        """What thinking in the reply to these messages is bound to."""
        return self._checksums[-1]

    def encoded(self, messages: Sequence[Message], holder: Message) -> list[bytes]:
        """The encoding of each of `messages`. `holder` is the message that keeps this."""
        wanted: list[Message | None] = [*messages]
        if wanted[0] is holder:
            wanted[0] = None  # A cycle would keep a session's messages after it has gone.
        same = len(self._sources)
        if wanted[:same] != self._sources:
            pairs = enumerate(zip(wanted, self._sources, strict=False))
            same = next((at for at, (new, old) in pairs if new != old), len(wanted))
        while 0 < same < len(messages) and type(messages[same]) is ToolResultMessage:
            same -= 1  # A result takes its id from its call.
        if same < len(self._sources):
            del self._sources[same:], self._parts[same:], self._checksums[same + 1 :]
            self._media = {at: message for at, message in self._media.items() if at < same}
            while self._ids and next(reversed(self._ids.values())) >= same:
                self._ids.popitem()
        parts = [*self._parts]
        for at, message in self._media.items():
            parts[at] = self._encode(message)
        unanswered: list[tuple[str, str]] = []
        for at in range(same, len(messages)):
            message = self._mended(messages[at], unanswered)
            parts.append(part := self._encode(message))
            binds = self._rules.binds_thinking
            self._checksums.append(zlib.crc32(part, self.checksum) if binds else 0)
            if messages[at].has_media:
                self._media[at], part = message, b""
            self._sources.append(wanted[at])
            self._parts.append(part)
        return parts

    def _mended(self, message: Message, unanswered: list[tuple[str, str]]) -> Message:
        """`unanswered` has the stored id and the sent id of each call that awaits its result."""
        if type(message) is ToolResultMessage:
            stored = message.tool_call_id
            if pair := next((pair for pair in unanswered if pair[0] == stored), None):
                unanswered.remove(pair)
                name = portable_name(message.tool_name)
                message = replace(message, tool_call_id=pair[1], tool_name=name)
        if isinstance(message.content, str):
            return message
        info = self._info
        is_own = type(message) is AssistantMessage and (
            (message.api, message.provider, message.model) == (info.api, info.provider, info.id)
            and not message.failed
        )
        blocks: list[Block] = []
        for block in message.content if is_own else without_state(message.content):
            if type(block) is ToolCall:
                name = portable_name(block.name)
                unanswered.append((block.id, sent_id := self._call_id(block.id, name)))
                blocks.append(replace(block, id=sent_id, name=name))
            elif type(block) is Document and not block.is_pdf:
                blocks.append(_as_text(block))
            elif type(block) is not Thinking:
                blocks.append(block)
            elif self._rules.requires_thinking_as_text:
                blocks += [Text(f"{block.thinking}\n\n")] if block.thinking else []
            elif block.bound_to in (None, self.checksum):
                blocks.append(block)
        return replace(message, content=tuple(blocks))

    def _call_id(self, stored: str, name: str) -> str:
        pattern, form = self._rules.call_ids, self._rules.new_call_id
        if self._rules.requires_mistral_tool_ids:
            pattern, form = _MISTRAL_ID, "{digest}"
        sent, number = stored if re.fullmatch(pattern, stored) else "", len(self._ids)
        while not sent or sent in self._ids:
            sent = form.format(digest=_digest(f"{stored} {number}"), name=name, number=number)
            number += 1
        self._ids[sent] = len(self._parts)
        return sent


def portable_name(name: str) -> str:
    """A tool's name as every provider accepts it. Different names stay different."""
    if _NAME.fullmatch(name):
        return name
    return f"_{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:53]}_{_digest(name)}"


def signatures(message: Message) -> list[str]:
    """The opaque state in a message that a provider checks."""
    found = [
        (block.thinking_signature or block.thinking)
        if isinstance(block, Thinking)
        else block.thought_signature
        for block in message.blocks
        if isinstance(block, Thinking | ToolCall)
    ]
    return list(filter(None, found))


def without_state(blocks: Sequence[Block]) -> tuple[Block, ...]:
    """The blocks as a model that did not write them can take them."""
    plain: list[Block] = []
    for block in blocks:
        if type(block) is Text and block.text_signature:
            plain.append(Text(block.text))
        elif type(block) is ToolCall and block.thought_signature:
            plain.append(replace(block, thought_signature=None))
        elif type(block) is not Thinking:
            plain.append(block)
    return tuple(plain)


def _as_text(document: Document) -> Text:
    name = re.sub(r'[\s"<>]+', " ", document.name)
    return Text(f'\n<document name="{name}">\n{document.as_text}\n</document>\n')


def _digest(text: str) -> str:
    """Nine letters or digits, which every provider accepts as an id."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]
