"""Token estimates for when the provider has not counted. They err on the high side."""

import math
import re
import string

IMAGE_TOKENS = 1600  # Providers scale pictures down, so the encoded size says nothing.
MESSAGE_TOKENS = 4  # The role and the delimiters.

_IN_RUN = f"{string.ascii_letters}{string.digits}+/_-".encode()
# A pattern that starts with a literal is found several times faster than one with a class.
_AS_ONE_LETTER = bytes.maketrans(_IN_RUN, b"x" * len(_IN_RUN))
_UNBROKEN_RUN = re.compile(b"x" * 24 + b"x*")


def estimate_tokens(text: str) -> int:
    """Prose is four characters a token; other scripts, hashes and base64 are far denser."""
    data = text.encode(errors="replace")
    tokens = len(text) / 4 + (len(data) - len(text)) * 0.4
    for run in _UNBROKEN_RUN.finditer(data.translate(_AS_ONE_LETTER)):
        word = data[run.start() : run.end()]
        if not (word.isalpha() and word.islower()):
            tokens += len(word) * 0.45
    return math.ceil(tokens)


def shorten(text: str, max_tokens: int) -> str:
    """`text` within `max_tokens`: its start and its end, around a marker that says what is gone."""
    shortened, kept = text, len(text)
    while kept and (tokens := estimate_tokens(shortened)) > max_tokens:
        kept = int(kept * max(max_tokens, 0) / tokens * 0.97)
        head, tail = text[: kept - kept // 4], text[len(text) - kept // 4 :]
        shortened = f"{head}\n[truncated: {len(text) - kept} characters left out]\n{tail}"
    return shortened
