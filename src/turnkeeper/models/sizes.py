"""The token counts in an error about size, told apart by the words around them."""

import re

import msgspec

from turnkeeper.patterns import lazy_pattern

_N = r"(\d{1,3}(?:,\d{3})+|\d{1,12})(?!\d|,\d{3}|\.[1-9]|k\b| ?(?:[kmg]i?b\b|bytes|char))"


def _any(*patterns: str) -> list[re.Pattern[str]]:
    """`#` stands for the count that is wanted. Earlier patterns are surer."""
    return [lazy_pattern(pattern.replace("#", rf"(?<![\d.-]){_N}")) for pattern in patterns]


_LIMIT = _any(
    r"n_ctx\W{1,3}#",
    r"(?:\d|tokens) > #(?! -)",
    r"(?:context|model)[ _](?:length|len|size|window)(?: limit)?(?: is| of)?(?: only)?\W{1,3}#",
    r"#[ -](?:tokens? )?(?:maximum|max\b|(?:token )?limit|context (?:window|length|limit))",
    r"(?:limit|allowed|maximum)(?: is| of)?\W{1,3}#",
    r"\bmax\w*[ _](?:\w+[ _]){0,3}(?:length|len|size|window|tokens)(?: is| of)?\W{1,3}#",
    r"(?:<=|at most|(?:less|greater|longer) than|up to|exceeds?|\[\d+,) ?#",
)
_TOTAL = _any(
    r"(?:total of|resulted in) (?:at least )?#",
    r"requested\W{1,3}(?:about )?#(?! output)",
    r"input and (?:\w+ )?output tokens\W{1,3}#",
)
_INPUT = _any(
    r"n_(?:prompt_tokens|keep)\W{1,3}#",
    r"# \+ \d+ >",
    r"# (?:input tokens|`?inputs`? tokens|(?:tokens )?(?:in|from) (?:the |your )?"
    r"(?:input |)(?:messages|prompt)|of text input)",
    r"(?:contains|(?:request|prompt) has|the first|given|got|received|current length is|long)"
    r"\W{1,3}(?:at least |about )?#",
    r"(?<!max )(?<!maximum )(?<!allowed )(?:input|prompt|request|requested|conversation)"
    r"(?:[ _]tokens?)?(?: count| length)?(?: of| is)?\W{1,3}(?:length )?#",
    r"# tokens?\)? (?:>|exceeds?|is (?:too|longer))",
    r"tokens\W{1,3}#\W{0,2} (?:ha[sv]e? )?exceed",
)
_OUTPUT = _any(
    r"\d \+ # >",
    r"# (?:output tokens|`?max_new_tokens|(?:tokens )?(?:in|for) the (?:completion|output))",
    r"(?:too large|you provided)\W{1,3}#",
    r"max_(?:completion_|new_|output_)?tokens\W{1,4}#",
)
_OUTPUT_CAP = _any(
    r"\d > #",
    r"(?:at most|limit of|less than(?: or equal to)?|<=|up to)\W{1,3}#",
    r"maximum(?: value)? (?:is|of) #",
    r"\[\d+, ?#",
)


class Sizes(msgspec.Struct, frozen=True):
    limit: int | None
    attempted: int | None
    """What was compared with the limit, the requested output included."""
    input: int | None
    output: int | None


def read_sizes(text: str) -> Sizes:
    """`text` is in lower case."""
    prompt, output = _find(_INPUT, text), _find(_OUTPUT, text)
    attempted = _find(_TOTAL, text) or (prompt + (output or 0) if prompt else None)
    limit = _find(_LIMIT, text)
    # Alone, a figure in brackets may be an error code, and that of a string counts characters.
    is_doubtful = not attempted and (f"({limit})" in text or "string" in text)
    if limit and (limit < 128 or is_doubtful or (attempted and attempted < limit)):
        limit = None  # A misread limit would shrink the window for every session.
    if attempted and output and attempted > output:
        prompt = attempted - output  # Tools and pictures may be counted apart from the text.
    return Sizes(limit, attempted, prompt, output)


def read_output_cap(text: str) -> int | None:
    """The most that a model will write, from its refusal of a larger budget."""
    return _find(_OUTPUT_CAP, text)


def _find(patterns: list[re.Pattern[str]], text: str) -> int | None:
    found = next(filter(None, (pattern.search(text) for pattern in patterns)), None)
    return int(found[1].replace(",", "")) if found else None
