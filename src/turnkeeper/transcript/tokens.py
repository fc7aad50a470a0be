"""Token estimates for when the provider has not counted. They err on the high side."""

import math
import re

IMAGE_TOKENS = 1600  # Providers scale pictures down, so the encoded size says nothing.
MESSAGE_TOKENS = 4  # The role and the delimiters.

_UNBROKEN_RUN = re.compile(r"[A-Za-z0-9+/_-]{24,}")


def estimate_tokens(text: str) -> int:
    """Prose is four characters a token; other scripts, hashes and base64 are far denser."""
    tokens = len(text) / 4
    if not text.isascii():
        tokens += (len(text.encode(errors="replace")) - len(text)) * 0.4
    for run in _UNBROKEN_RUN.findall(text):
        if not (run.isalpha() and run.islower()):
            tokens += len(run) * 0.45
    return math.ceil(tokens)


def shorten(text: str, max_tokens: int) -> str:
    """`text` within `max_tokens`: its start and its end, around a marker that says what is gone."""
    shortened, kept = text, len(text)
    while kept and (tokens := estimate_tokens(shortened)) > max_tokens:
        kept = int(kept * max(max_tokens, 0) / tokens * 0.97)
        head, tail = text[: kept - kept // 4], text[len(text) - kept // 4 :]
        shortened = f"{head}\n[truncated: {len(text) - kept} characters left out]\n{tail}"
    return shortened
