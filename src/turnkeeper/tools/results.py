"""What a tool returns, as what a model is sent: text, JSON, pictures and documents."""

import base64
import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.transcript.messages import Document, Image, Text, Usage

MAX_OUTPUT_CHARS = 4_000_000
MAX_ATTACHED_CHARS = 32 * 1024 * 1024
"""Of base64, in all the pictures and documents of one result."""

Part = Text | Image | Document

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class ToolResult(msgspec.Struct, frozen=True):
    """What the model is told of one call."""

    content: tuple[Part, ...]
    is_error: bool = False
    usage: Usage | None = None
    """What a model used to give this result. It counts toward the run."""

    @classmethod
    def failure(cls, text: str) -> "ToolResult":
        """An error, which the model is shown as written."""
        return cls((_text(text),), is_error=True)

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.content if isinstance(part, Text)])


class UnsendableError(Exception):
    """A result has no form that a model could read. The message quotes none of it."""


def as_result(value: object) -> ToolResult:
    """What the model is sent for a tool's return value. Raises `UnsendableError`."""
    if isinstance(value, str):
        return ToolResult((_text(value),))
    is_error = isinstance(value, ToolResult) and value.is_error
    items = value.content if isinstance(value, ToolResult) else value
    if not (isinstance(items, list | tuple) and any(isinstance(item, Part) for item in items)):
        items = [items]
    parts = [part for item in items for part in _parts(item)]
    if sum(len(part.data) for part in parts if not isinstance(part, Text)) > MAX_ATTACHED_CHARS:
        raise UnsendableError(f"its files take over {MAX_ATTACHED_CHARS:,} bytes as base64")
    return ToolResult(
        tuple(parts), is_error, value.usage if isinstance(value, ToolResult) else None
    )


def to_json(value: object) -> Any:
    """`value` in JSON's own types. Raises `UnsendableError`."""
    try:
        return msgspec.to_builtins(value, enc_hook=_plainer, str_keys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise UnsendableError("it cannot be written as JSON") from error


def _parts(value: object) -> list[Part]:
    match value:
        case str():
            return [_text(value)]
        case Text():
            return [_text(value.text)]
        case Image() | Document():
            return [_checked(value)]
        case bytes() | bytearray():
            raise UnsendableError("it is bytes, and not text, an Image or a Document")
    plain, files = to_json(value), list[Part]()
    if b'"mimeType"' in (encoded := jsontext.encode(plain)):
        encoded = jsontext.encode(_without_files(plain, files))
    return [_text(encoded.decode()), *files]


def _without_files(value: Any, files: list[Part]) -> Any:
    """Move the pictures and documents inside `value` to `files`, leaving a reference to each."""
    if isinstance(value, list | tuple):
        return [_without_files(item, files) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() <= {"type", "data", "mimeType", "name"}:
        try:
            file = msgspec.convert(value, Image | Document)
        except msgspec.ValidationError:
            pass
        else:
            files.append(_checked(file))
            return f"[attachment {len(files)}]"
    return {key: _without_files(item, files) for key, item in value.items()}


def _plainer(value: Any) -> object:
    """A step towards JSON, for a type that msgspec does not know."""
    if hasattr(value, "__pydantic_serializer__"):
        return value.__pydantic_serializer__.to_python(value, mode="json")
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # A mapping, or a database row.
        return dict(value)
    if hasattr(value, "_asdict"):  # A row of SQLAlchemy's.
        return value._asdict()
    if hasattr(value, "tolist"):  # An array or a number of NumPy's.
        return value.tolist()
    for scalar in (str, int, float):
        if isinstance(value, scalar):
            return scalar(value)
    if isinstance(value, Collection):
        return list(value)
    if isinstance(value, Iterator) or _ADDRESS.search(text := str(value)):
        raise UnsendableError(f"it holds a {type(value).__name__}, which has no form in JSON")
    return text


def _checked(file: Image | Document) -> Part:
    """A provider would refuse every later request of the session for one bad file."""
    if isinstance(file.data, bytes):
        file = replace(file, data=base64.b64encode(file.data).decode())
    try:
        if base64.b64decode(file.data, validate=True) and "/" in file.mime_type:
            return file
    except (TypeError, ValueError):
        pass
    raise UnsendableError(f"its {type(file).__name__} lacks base64 data or a media type")


def _text(text: str) -> Text:
    if len(text) > MAX_OUTPUT_CHARS:
        text = f"{text[:MAX_OUTPUT_CHARS]}\n[truncated at {MAX_OUTPUT_CHARS} characters]"
    return Text(jsontext.well_formed(str.__str__(text)))
