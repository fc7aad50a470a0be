"""Images that come with a message. One that a provider would refuse must never be stored."""

import base64
import re
from collections.abc import Sequence

import msgspec

from turnkeeper.errors import InvalidRequestError
from turnkeeper.transcript.messages import Image

MAX_IMAGES = 20
MAX_IMAGE_CHARS = 5 * 1024 * 1024
"""Of base64: the least that a provider allows."""

_DATA_URL = re.compile(r"\s*data:[^,]{0,200},")
_SIGNATURES = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)


class _Source(msgspec.Struct, frozen=True):
    data: str = ""


class Attachment(msgspec.Struct, frozen=True, rename="camel"):
    """Open, as clients add a name and a type. The bytes say what it is."""

    content: str = ""
    """Base64, or a `data:` URL."""
    source: _Source = _Source()
    """Where Anthropic's form has the same."""
    file_name: str | None = None


def images_of(attachments: Sequence[Attachment]) -> tuple[Image, ...]:
    if len(attachments) > MAX_IMAGES:
        raise InvalidRequestError(f"A message has at most {MAX_IMAGES} attachments.")
    return tuple(_image(each, f"Attachment {at}") for at, each in enumerate(attachments, 1))


def blocks_of(attachments: Sequence[Attachment]) -> tuple[Image, ...]:
    """The attachments as content of a message, in order."""
    return images_of(attachments)


def _image(attachment: Attachment, name: str) -> Image:
    content = attachment.content or attachment.source.data
    prefix = _DATA_URL.match(content)
    data = "".join(content[prefix.end() if prefix else 0 :].splitlines()).strip()
    if len(data) > MAX_IMAGE_CHARS:
        raise InvalidRequestError(f"{name} has more than {MAX_IMAGE_CHARS:,} bytes of base64.")
    try:
        signature = _SIGNATURES.match(base64.b64decode(data, validate=True))
    except ValueError:
        raise InvalidRequestError(f"{name} has content that is not base64.") from None
    if not signature:
        raise InvalidRequestError(f"{name} is not a PNG, JPEG, GIF or WebP image.")
    return Image(data, f"image/{signature.lastgroup}")
