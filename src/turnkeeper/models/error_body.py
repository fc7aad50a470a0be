"""What an error body says, whatever envelope a provider or its proxies put around it."""

import json
import re
from collections.abc import Iterator

import msgspec

_MAX_CHARS = 8000
_ENVELOPES = {
    "error", "errors", "detail", "details", "metadata", "response", "innererror", "violations",
    "base_resp",
}  # fmt: skip
_PROSE = {"message", "msg", "error", "errors", "detail", "raw", "title", "status_msg", ""}
_LABELS = {
    "type", "code", "status", "reason", "error_type", "__type", "param", "quotaid",
    "n_ctx", "n_prompt_tokens", "retrydelay", "retry_after", "loc",
}  # fmt: skip
_STATUSES = {"code", "status", "status_code", "statuscode"}


class Complaint(msgspec.Struct, frozen=True):
    text: str
    """The provider's sentences."""
    labels: str
    """Its codes and named figures."""
    status: int | None
    """An HTTP status named inside the body, as errors in streams do."""


def read_complaint(body: str) -> Complaint:
    """Only known fields are read, because others may echo what the user wrote."""
    sentences: list[str] = []
    labels: list[str] = []
    status = None
    for key, value in _fields("", body, 0):
        if key in _STATUSES and re.fullmatch(r"[45]\d\d", value):
            status = int(value)
        elif key in _PROSE and value not in sentences:
            sentences.append(value)
        elif key in _LABELS:
            labels.append(f"{key}: {value}")
    text = (" ".join(sentences) or " ".join(labels) or body)[:_MAX_CHARS]
    if title := re.search(r"<title>([^<]*)", text, re.IGNORECASE):
        text = title[1]
    return Complaint(" ".join(text.split()), " ".join(labels)[:_MAX_CHARS], status)


def _fields(key: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    if depth > 12:
        return
    if isinstance(value, str) and key in _PROSE and value.lstrip().startswith(("{", "[")):
        try:
            value = json.loads(value, parse_int=str)
        except (ValueError, RecursionError):
            yield key, value
            return
        yield from _fields("", value, depth + 1)
    elif isinstance(value, dict):
        if key in _ENVELOPES or key in _PROSE:
            for name, item in value.items():
                yield from _fields(name.lower(), item, depth + 1)
    elif isinstance(value, list):
        for item in value[:20]:
            yield from _fields(key, item, depth + 1)
    elif isinstance(value, str | float) and value:
        yield key, str(value)
