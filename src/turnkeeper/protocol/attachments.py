"""The files that come with a message, as clients send them."""

import re
from collections.abc import Sequence

import msgspec

from turnkeeper.errors import InvalidRequestError
from turnkeeper.transcript.attachments import MAX_FILES, attachment_of, from_base64
from turnkeeper.transcript.messages import Document, Image

_DATA_URL = re.compile(r"\s*data:[^,]{0,200},")


class _Source(msgspec.Struct, frozen=True):
    data: str = ""


class Attachment(msgspec.Struct, frozen=True, rename="camel"):
    """Open, as clients add a type. The bytes say what it is."""

    content: str = ""
    """Base64, or a `data:` URL."""
    source: _Source = _Source()
    """Where Anthropic's form has the same."""
    file_name: str | None = None


def blocks_of(attachments: Sequence[Attachment]) -> tuple[Image | Document, ...]:
    """Raises `InvalidRequestError`, naming the attachment that cannot be used."""
    if len(attachments) > MAX_FILES:
        raise InvalidRequestError(f"A message has at most {MAX_FILES} attachments.")
    return tuple(_file(each, f"Attachment {at}") for at, each in enumerate(attachments, 1))


def attachment_for(file: Image | Document) -> dict[str, str]:
    """A file as a client sends it."""
    named = {"fileName": file.name} if isinstance(file, Document) else {}
    return {"content": file.data, "mimeType": file.mime_type, **named}


def _file(attachment: Attachment, label: str) -> Image | Document:
    content = attachment.content or attachment.source.data
    prefix = _DATA_URL.match(content)
    data = from_base64(content[prefix.end() if prefix else 0 :], label)
    return attachment_of(data, attachment.file_name or "", label)
