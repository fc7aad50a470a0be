"""JSON that tolerates half a surrogate pair, which JavaScript writes and msgspec refuses."""

import json
import re
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

RAW_OBJECT = msgspec.json.Decoder(dict[str, msgspec.Raw])
"""Leaves an object's values as they were written."""

# Escaped backslashes and whole pairs are matched only so that the scan steps over them.
_ESCAPES = re.compile(
    rb"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE
)


def decode(data: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Decode `data`, reading U+FFFD for what is not Unicode. Raises `msgspec.DecodeError`."""
    try:
        try:
            return decoder.decode(data)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError):
            return decoder.decode(_mend(data.decode(errors="replace").encode()))
    except RecursionError:
        raise msgspec.DecodeError("JSON is nested too deeply") from None


def encode(value: object) -> bytes:
    """Encode `value`, writing U+FFFD for a lone surrogate."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(value, enc_hook=lambda raw: json.loads(bytes(raw)))
        return _mend(json.dumps(plain).encode())


def converts(value: object, shape: Any) -> bool:
    """Whether decoded JSON fits a type, allowing for numbers written as `1.0` or `"1"`."""
    try:
        msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError:
        return False
    return True


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _mend(data: bytes) -> bytes:
    return _ESCAPES.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)
