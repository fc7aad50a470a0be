"""`NO_REPLY`: how a model says that it has nothing to deliver."""

from turnkeeper.patterns import lazy_pattern
from turnkeeper.transcript.markup import without_markup

TOKEN = "NO_REPLY"
HEARTBEAT_TOKEN = "HEARTBEAT_OK"
"""It means the same on a background turn. Checklists that were written for OpenClaw ask for it."""

_WRAPPER = r"[*_`\"']{0,3}"
_WRAPPED = rf"{_WRAPPER}{TOKEN}[.!。]?{_WRAPPER}[.!。]?"
# Beside other words on its line, only the token in capitals counts: `no_reply` may be a name.
_LEADING = lazy_pattern(rf"\s*(?:(?i:{_WRAPPED})[^\S\n]*(?:\n\s*|\Z)|{_WRAPPED}[\s:]+)+")
_TRAILING = lazy_pattern(rf"(?:\s*\n\s*(?i:{_WRAPPED})|\s+{TOKEN}[.!。]?)+\s*\Z")
_FENCE = lazy_pattern(r"\A```(?:json|text)?|```\Z")
_ENVELOPE = f'{{"action":"{TOKEN}"}}'.lower()
_TOKEN_CHARS = f"{TOKEN}{TOKEN.lower()}*`\"'"
_FIRST_CHARS = "Nn{*_`\"'"
"""Silence starts with one of these, in any wrapping. Most texts are told apart by one character."""
_EDGE_CHARS = 200  # The token is only looked for this near to either end.


def deliverable(text: str, *, background: bool = False) -> str:
    """What of a finished reply reaches people: no markup, and nothing for silence.

    A background turn that starts or ends with the token is silent. On a person's turn, the token
    is stripped and the rest delivered.
    """
    return _without_token(without_markup(text), background)


def is_silence(text: str, *, background: bool = False) -> bool:
    """Whether the model wrote something, and none of it is for people."""
    return bool(text) and not deliverable(text, background=background)


def streamable(text: str) -> str:
    """What may be shown of an unfinished reply without markup: all that cannot be the token."""
    if len(text) < _EDGE_CHARS and text.lstrip()[:1] in _FIRST_CHARS:
        start = _squeezed(text)
        if "```json".startswith(start) or "```text".startswith(start):
            return ""
        start = _FENCE.sub("", start).rstrip("`")
        if _opens_token(start) or _ENVELOPE.startswith(start):
            return ""
    shown = (_without_token(text) if "_" in text else text).rstrip()
    if text[-1:] not in _TOKEN_CHARS:
        return shown
    last_word = shown[-_EDGE_CHARS:].rsplit(maxsplit=1)[-1] if shown else ""
    if text.endswith(last_word) and _opens_token(last_word):
        return _without_token(shown.removesuffix(last_word)).rstrip()
    return shown


def _without_token(text: str, background: bool = False) -> str:
    if "_" not in text:
        return text
    if background and HEARTBEAT_TOKEN in text:
        return text if deliverable(text.replace(HEARTBEAT_TOKEN, TOKEN), background=True) else ""
    if "no_reply" not in text.lower():
        return text
    if _FENCE.sub("", _squeezed(text)) in (_ENVELOPE, TOKEN.lower()):
        return ""
    leading = _LEADING.match(text)
    rest = text[leading.end() :] if leading else text
    if trailing := _TRAILING.search(rest, max(len(rest) - _EDGE_CHARS, 0)):
        rest = rest[: trailing.start()]
    return "" if background and rest != text else rest


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()


def _opens_token(word: str) -> bool:
    return TOKEN.startswith(word.lstrip("*_`\"'").upper())
