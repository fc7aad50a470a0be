"""Files that come with a message. One that a provider would refuse must never be stored."""

import base64
import codecs
import re

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError
from turnkeeper.transcript.messages import PDF, Document, Image

MAX_FILES = 20
MAX_IMAGE_CHARS = 5 * 1024 * 1024
"""Of base64: the least that a provider allows."""
MAX_FILE_BYTES = 20 * 1024 * 1024

_MAX_NAME_CHARS = 200
_PICTURES = re.compile(
    rb"(?P<png>\x89PNG\r\n\x1a\n)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF.{4}WEBP)",
    re.DOTALL,
)
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1a]")


def attachment_of(data: bytes, name: str, label: str) -> Image | Document:
    """A picture, a PDF or a text file. Its bytes say which, as senders often get the type wrong.

    Args:
        data: The file's content.
        name: What the model is told that it is called.
        label: What an error calls it.

    Raises:
        InvalidRequestError: It is empty, too large, or of another kind.
    """
    if not 0 < len(data) <= MAX_FILE_BYTES:
        raise InvalidRequestError(f"{label} is empty, or has more than {MAX_FILE_BYTES:,} bytes.")
    if picture := _PICTURES.match(data):
        if len(encoded := _base64(data)) > MAX_IMAGE_CHARS:
            raise InvalidRequestError(f"{label} has more than {MAX_IMAGE_CHARS:,} bytes of base64.")
        return Image(encoded, f"image/{picture.lastgroup}")
    name = " ".join(_CONTROLS.sub("", jsontext.well_formed(name[-_MAX_NAME_CHARS:])).split())
    if data.startswith(b"%PDF-"):
        return Document(_base64(data), PDF, name)
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        text = None
    if text is None or _CONTROLS.search(text):
        raise InvalidRequestError(
            f"{label} is not a PNG, JPEG, GIF or WebP image, a PDF, or text in UTF-8 or UTF-16."
        )
    return Document(_base64(text.encode()), "text/plain", name)


def from_base64(data: str, label: str) -> bytes:
    """Raises `InvalidRequestError`, which calls the file `label`."""
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise InvalidRequestError(f"{label} has content that is not base64.") from None


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
