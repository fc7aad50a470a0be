"""Which pictures and PDFs a request carries. Pure.

The oldest go first, and each leaves a note. The current ones, which are those of the latest user's
message and of the results that the model has not seen, go only if the model cannot take them.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper.models.model import LeftOut
from turnkeeper.models.rules import Rules
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Block,
    Document,
    Image,
    Message,
    Text,
    ToolResultMessage,
    UserMessage,
    is_media,
)

MAX_MEDIA_BYTES = 16_000_000
"""In base64. Providers take requests of 20 MB or more, and every turn uploads these again."""
_KEPT_SHARE = 0.75
"""Going well under a limit keeps the start of the request, and so its cache, for a few turns."""
_LARGE_BYTES = 5 << 20


class Place(NamedTuple):
    """Where a block is in a request. The hash tells it from one that comes there later."""

    message: int
    block: int
    data_hash: int


class Attachment(NamedTuple):
    """A picture or a PDF in a request."""

    place: Place
    block: Image | Document
    is_current: bool

    @property
    def kind(self) -> LeftOut:
        """What a completion reports when this is left out."""
        return "images" if type(self.block) is Image else "documents"


def attachments(messages: Sequence[Message]) -> list[Attachment]:
    """Those of a request, from the oldest."""
    holders = [at for at, message in enumerate(messages) if message.has_media]
    if not holders:
        return []
    current = {_last(messages, UserMessage)}
    unseen = [at for at in holders if at > _last(messages, AssistantMessage)]
    current.update(unseen[-1:], (at for at in unseen if type(messages[at]) is ToolResultMessage))
    return [
        Attachment(Place(at, index, hash(block.data)), block, at in current)
        for at in holders
        for index, block in enumerate(messages[at].blocks)
        if is_media(block)
    ]


def sendable(found: Sequence[Attachment], rules: Rules) -> list[Attachment]:
    """Those that the model can read, less the oldest that are over its limits."""
    readable = [each for each in found if _is_readable(each.block, rules)]
    start = size = 0
    for end, added in enumerate(readable, 1):
        size += len(added.block.data)
        if size > MAX_MEDIA_BYTES or end - start > rules.max_images:
            while start < end - 1 and (
                size > MAX_MEDIA_BYTES * _KEPT_SHARE or end - start > rules.max_images * _KEPT_SHARE
            ):
                size -= len(readable[start].block.data)
                start += 1
    return [each for at, each in enumerate(readable) if at >= start or each.is_current]


def to_give_up(sent: Sequence[Attachment]) -> Iterator[Sequence[Attachment]]:
    """What to try without, in turn, after a refusal that does not say which one is at fault."""
    old = [each for each in sent if not each.is_current]
    large = [each for each in sent if len(each.block.data) > _LARGE_BYTES]
    tried: list[Sequence[Attachment]] = [[]]
    for choice in (
        old[: (len(old) + 1) // 2],
        old,
        large if large[-1:] != sent[-1:] else [],
        sent[: len(sent) // 2] if len(old) < len(sent) // 2 else [],
        sent[:-1],
        large,
        sent[-1:],
        sent,
    ):
        if choice not in tried:
            tried.append(choice)
            yield choice


def with_notes(
    messages: Sequence[Message], gone: Collection[Attachment], rules: Rules
) -> list[Message]:
    """The messages, with a note in place of each of `gone`."""
    changed = list(messages)
    for (at, index, _), block, _ in gone:
        name = "An image" if isinstance(block, Image) else f"The PDF {block.name}".rstrip()
        blocks = list(changed[at].blocks)
        why = "it could not be sent" if _is_readable(block, rules) else "this model cannot read it"
        blocks[index] = Text(f"[{name} was left out, because {why}.]")
        changed[at] = replace(changed[at], content=tuple(blocks))
    return changed


def after_results(messages: Sequence[Message]) -> list[Message]:
    """Moves tools' pictures and PDFs to a user's message after the last result of their step."""
    moved: list[Message] = []
    held: list[Block] = []
    for message in messages:
        if type(message) is not ToolResultMessage:
            moved += [UserMessage(tuple(held))] if held else []
            held = []
        elif message.has_media:
            held += [Text(f"From the tool {message.tool_name}".rstrip() + ":")]
            held += filter(is_media, message.blocks)
            rest = tuple(block for block in message.blocks if not is_media(block))
            message = replace(message, content=rest or "[The result is in the next message.]")
        moved.append(message)
    return [*moved, UserMessage(tuple(held))] if held else moved


def _is_readable(block: Image | Document, rules: Rules) -> bool:
    if isinstance(block, Image):
        return rules.supports_images and block.mime_type in rules.image_types
    return rules.pdf_part is not None


def _last(messages: Sequence[Message], role: type[Message]) -> int:
    return next((at for at in reversed(range(len(messages))) if type(messages[at]) is role), -1)
