"""Finding what a summary must not paraphrase: ids, URLs, paths, hosts, hashes and numbers."""

import re
from collections.abc import Iterator, Sequence

from turnkeeper.patterns import lazy_pattern
from turnkeeper.transcript.messages import AssistantMessage, Message, ToolResultMessage

MAX_WORD_CHARS = 256  # Anything longer is data, not a name.
MAX_URL_CHARS = 2048
PER_RESULT = 20
"""How many identifiers of one tool result go before older ones, so that a listing is no flood."""

_PIECE_CHARS = 20_000
_HASH_CHARS = 7
"""A shorter word of letters alone is never an identifier."""

# Scripts without spaces end a word, except as part of a path. No pattern here can backtrack far.
_UNSPACED = "\u0e00-\u0eff\u1100-\u11ff\u2e80-\ud7ff\uf900-\ufaff\uff00-\uffef"
_SCHEME = r"[A-Za-z][A-Za-z0-9+]{0,15}+://"
_IN_URL = rf"[^\s<>\"'`|\\()\[\]{{}}\u00ab\u00bb\u2010-\u2027{_UNSPACED}]"
_URL = rf"{_SCHEME}(?=[\w/\[])(?:{_IN_URL}++|[(\[{{]{_IN_URL}{{0,200}}+[)\]}}])++"
_LETTERS = rf"(?!{_SCHEME})[^\W{_UNSPACED}]++"
_PATH_PART = r"(?<=[/\\])[\u3040-\u9fff\uac00-\ud7a3]{1,32}+(?=[./\\_-]\w)"
_WORD = lazy_pattern(rf"({_URL})|(?:{_LETTERS}|[.:/\\@#~+%$-]|{_PATH_PART})++")

_UNIT = r"%|st|nd|rd|th|[ap]m|[kcm]?[gms]|[kmgt]b|[hkx]|min|-[a-z-]+"
_QUANTITY = lazy_pattern(rf"[$~+]?\d{{1,3}}(?:[.:-]\d\d?)?(?:{_UNIT})?", re.IGNORECASE)
_NAMED = lazy_pattern(
    r"""
      ^(?:~|\.\.?)?/[\w.] | \\\w            # a path from a root
    | /[^/]*+/\w                            # a relative path
    | \w\w\.[a-z]{2} | ^\.[a-z]{3}          # a host or a file
    | @\w\w                                 # an address or a handle
    | [^\W_]_+[^\W_]                        # snake_case
    | ^[A-Z]{2,}+-[A-Z]{2}                  # CODE-WORD
    | ^(?:[a-f]{7,}+|[A-F]{7,}+)$           # a hash that happens to have no digit
    | ^(?>.*?[a-z][A-Z]){3}                 # a random key, likewise
    """,
    re.VERBOSE,
)
_DIGIT = lazy_pattern(r"\d")
_GAP = lazy_pattern(r"\s")


def find_identifiers(text: str) -> list[str]:
    """Those of `text`, in order, with repeats."""
    found = []
    # Most of a text is plain words, which are far quicker to drop than to match.
    rest = " ".join([word for word in text.split() if not _is_plain(word)])
    for match in _WORD.finditer(rest):
        word = match[0]
        if match[1]:
            if len(word) <= MAX_URL_CHARS:
                found.append(word.rstrip(".,;:!?*"))
        elif len(word) <= MAX_WORD_CHARS and not (word.isalpha() and len(word) < _HASH_CHARS):
            word = word.lstrip(":-_").rstrip(".:-_")
            if _is_identifier(word):
                found.append(word)
    return found


def newest_first(previous_summary: str, messages: Sequence[Message]) -> Iterator[list[str]]:
    """The identifiers of all that is summarised, the most deserving first, in quick batches."""
    floods = []
    for message in reversed(messages):
        quota = PER_RESULT if isinstance(message, ToolResultMessage) else None
        for piece in _pieces_backwards(_searchable_text(message)):
            found = list(dict.fromkeys(reversed(find_identifiers(piece))))
            yield found[:quota]
            if quota is not None and (quota := quota - len(found)) < 0:
                floods.append(message.text)
                break
    for text in (previous_summary, *floods):
        for piece in _pieces_backwards(text):
            yield find_identifiers(piece)[::-1]


def _is_plain(word: str) -> bool:
    """Whether it is letters alone, and can be neither a hash nor a random key."""
    return word.isalpha() and (
        len(word) < _HASH_CHARS or (word.isascii() and word.islower() and max(word) > "f")
    )


def _is_identifier(word: str) -> bool:
    if len(word) < 3:
        return False
    if _DIGIT.search(word):
        return not _QUANTITY.fullmatch(word)
    return bool(_NAMED.search(word))


def _searchable_text(message: Message) -> str:
    """With the values of tool arguments, and not their JSON, whose escapes would join words."""
    texts = [message.text]
    if isinstance(message, AssistantMessage):
        values: list[object] = [call.arguments for call in message.tool_calls]
        for value in values:  # It grows as it is walked.
            if isinstance(value, dict):
                values.extend(value.values())
            elif isinstance(value, list):
                values.extend(value)
            else:
                texts.append(str(value))
    return "\n".join(texts)


def _pieces_backwards(text: str) -> Iterator[str]:
    end = len(text)
    while end > _PIECE_CHARS:
        start = end - _PIECE_CHARS
        gap = _GAP.search(text, start, start + MAX_URL_CHARS)
        start = gap.start() if gap else start
        yield text[start:end]
        end = start
    yield text[:end]
