"""`NO_REPLY`: how a model says that it has nothing to deliver."""

import re

TOKEN = "NO_REPLY"

_WRAPPER = r"[*_`\"']{0,3}"
_WRAPPED = rf"{_WRAPPER}{TOKEN}[.!。]?{_WRAPPER}[.!。]?"
# Beside other words on its line, only the token in capitals counts: `no_reply` may be a name.
_LEADING = re.compile(rf"\s*(?:(?i:{_WRAPPED})[^\S\n]*(?:\n\s*|\Z)|{_WRAPPED}[\s:]+)+")
_TRAILING = re.compile(rf"(?:\s*\n\s*(?i:{_WRAPPED})|\s+{TOKEN}[.!。]?)+\s*\Z")
_FENCE = re.compile(r"\A```(?:json|text)?|```\Z")
_ENVELOPE = f'{{"action":"{TOKEN}"}}'.lower()
_REASONING = re.compile(r"\s*<(think(?:ing)?)>.*?(</\1>|\Z)", re.IGNORECASE | re.DOTALL)
_EDGE_CHARS = 200  # The token is only looked for this near to either end.


def deliverable(text: str, *, background: bool = False) -> str:
    """What of a finished reply reaches people; empty for silence.

    A background turn that starts or ends with the token is silent. On a person's turn, the token
    is stripped and the rest delivered.
    """
    if "_" not in text or "no_reply" not in text.lower():
        return text
    reasoning = _REASONING.match(text)
    answer = text[reasoning.end() :] if reasoning else text
    if _FENCE.sub("", _squeezed(answer)) in (_ENVELOPE, TOKEN.lower()):
        return ""
    leading = _LEADING.match(answer)
    rest = answer[leading.end() :] if leading else answer
    if trailing := _TRAILING.search(rest, max(len(rest) - _EDGE_CHARS, 0)):
        rest = rest[: trailing.start()]
    if rest == answer:
        return text
    return "" if background else rest


def is_silence(text: str, *, background: bool = False) -> bool:
    return bool(text) and not deliverable(text, background=background)


def streamable(text: str) -> str:
    """What of an unfinished reply may be shown: all but what could yet turn out to be the token."""
    reasoning = _REASONING.match(text)
    answer = text[reasoning.end() :] if reasoning else text
    if len(answer) < _EDGE_CHARS:
        start = _squeezed(answer)
        if "```json".startswith(start) or "```text".startswith(start):
            return ""
        start = _FENCE.sub("", start).rstrip("`")
        if _opens_token(start) or _ENVELOPE.startswith(start) or "<thinking>".startswith(start):
            return ""
    shown = deliverable(text).rstrip()
    last_word = shown[-_EDGE_CHARS:].rsplit(maxsplit=1)[-1] if shown else ""
    if text.endswith(last_word) and _opens_token(last_word):
        return deliverable(shown.removesuffix(last_word)).rstrip()
    return shown


def _squeezed(text: str) -> str:
    return "".join(text.split()).lower()


def _opens_token(word: str) -> bool:
    return TOKEN.startswith(word.lstrip("*_`\"'").upper())
