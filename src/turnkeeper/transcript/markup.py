"""Markup in a model's text that is not for people: reasoning, and OpenClaw's tags.

Invariants:

- The result does not depend on how the text was split into pieces.
- A tag inside Markdown code or a JSON string is a quotation, and stays.
- What is shown of an unfinished text is the start of the result, with one exception. Some chat
  templates put the opening tag in the prompt, so only the closing tag reveals the reasoning.
"""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.patterns import lazy_pattern
from turnkeeper.transcript.messages import Block, Text

_NAME = r"(?:\w{1,12}:)?(?:think(?:ing)?|thoughts?|antthinking)"
_ATTRIBUTES = r"(?: [^<>\n]{0,200})?"
_OPEN = (
    rf"< ?{_NAME}{_ATTRIBUTES}(?<!/)>|<reasoning>|(?-i:\[THINK\])|◁think▷"
    r"|<\|(?:begin_of_thought|start_thinking)\|>|<\|channel>thought"
)
_CLOSE = (
    rf"< ?/ ?{_NAME} ?>|</reasoning>|(?-i:\[/THINK\])|◁/think▷"
    r"|<\|(?:end_of_thought|end_thinking)\|>|<channel\|>"
)
_DIRECTIVE = (
    rf"< ?/? ?final{_ATTRIBUTES}>|<{_NAME} ?/>|\[\[ ?(?:reply_to_current|audio_as_voice|"
    r"reply_to ?:[^\]\n]{0,200}|/?tts(?::[^\]\n]{0,200})?) ?\]\]"
)
_TOKEN = lazy_pattern(
    rf"(?=[<\[◁`~\"\n])(?:(?P<open>{_OPEN})|(?P<close>{_CLOSE})|(?P<directive>{_DIRECTIVE})"
    r"|(?P<ticks>`+|~{3,})|(?P<string>\" ?: ?\")|(?P<indented>\n\n(?: {4}|\t)))",
    re.IGNORECASE,
)
_END_OF_REASONING = lazy_pattern(rf"(?=[<\[◁])(?<!`)(?:{_CLOSE})", re.IGNORECASE)
_END_OF_STRING = lazy_pattern(r'(?:[^"\\\n]++|\\.)*+["\n]')
_END_OF_INDENTED = lazy_pattern(r"\n(?= {0,3}[^ \t\n])")
_START_OF_TAG = lazy_pattern(
    rf"(?:< ?/? ?[\w:|]{{0,30}}(?: ?/)?|< ?/? ?(?:{_NAME}|final){_ATTRIBUTES}|<\|channel>\w{{0,6}}"
    r"|◁/?\w{0,5}|\[/?\w{0,5}|\[\[[^\]\n]{0,220}\]?)\Z",
    re.IGNORECASE,
)
_BEFORE_A_MENTION = lazy_pattern(r"""(?:\w | ["'(“‘])\Z""")
_MAX_TAG_CHARS = 256


def without_markup(text: str) -> str:
    """A finished text as people and models should see it."""
    return MarkupFilter().visible(text, finished=True) if _may_have_markup(text) else text


def blocks_without_markup(blocks: Sequence[Block]) -> Sequence[Block]:
    """`blocks` itself if they have none. A tag may span text blocks, so the first gets all."""
    text = "".join([block.text for block in blocks if type(block) is Text])
    if (rest := without_markup(text)) == text:
        return blocks
    kept: list[Block] = []
    for block in blocks:
        if type(block) is not Text:
            kept.append(block)
        elif rest or block.text_signature:
            kept.append(replace(block, text=rest))
            rest = ""
    return kept


class MarkupFilter:
    """Filters one text as it grows, without reading again what it has settled."""

    def __init__(self) -> None:
        self._kept = ""
        self._settled = 0
        """How much of the text `_kept` stands for."""
        self._after_reasoning = 0
        """Where in `_kept` the last reasoning was."""
        self._after_tag = False
        """Only whitespace has followed the last tag that was removed."""
        self._searched: dict[re.Pattern[str], int] = {}
        """How far each closing tag or fence has been looked for in vain."""

    def visible(self, text: str, *, finished: bool = False) -> str:
        """What may be shown of `text`, which starts with the text of the previous call."""
        if not self._settled and not _may_have_markup(text):
            return text
        while token := _TOKEN.search(text, self._settled):
            self._keep(text, token.start())
            if not self._settle(token, text, finished):
                return self._kept + self._undecided(token, text)
        if finished:
            self._keep(text, len(text))
            return self._kept.rstrip() if self._after_tag else self._kept
        self._keep(text, max(self._settled, len(text) - _MAX_TAG_CHARS))
        return self._kept + self._spaced(_before_partial_tag(text, self._settled))

    def _settle(self, token: re.Match[str], text: str, finished: bool) -> bool:
        """Keep or remove what `token` begins. Returns `False` if that depends on later text."""
        kind, end = token.lastgroup, token.end()
        if kind == "directive":
            self._remove(end)
        elif kind not in ("open", "close"):
            if (code_end := self._end_of_code(token, text, finished)) is None:
                return False
            self._keep(text, code_end)
        elif "reasoning" in token[0].lower() and (self._kept.strip() or kind == "close"):
            self._keep(text, end)  # Anywhere but at the start, this is ordinary XML.
        elif kind == "open" and (close := self._find(_END_OF_REASONING, token, text)):
            self._remove(close.end())
            self._after_reasoning = len(self._kept)
        elif not finished and (kind == "open" or not text[end:].strip()):
            return False
        elif _is_mention(token, text):
            self._keep(text, end)
        elif kind == "open":
            self._remove(len(text))
        else:
            if text[end:].strip():
                self._kept = self._kept[: self._after_reasoning]
            self._remove(end)
        return True

    def _end_of_code(self, token: re.Match[str], text: str, finished: bool) -> int | None:
        """Where the quotation that `token` opens ends, or `None` if that is not known yet."""
        opener, start = token[0], token.end()
        if token.lastgroup == "string":
            end = _END_OF_STRING.match(text, start)
        elif token.lastgroup == "indented":
            end = _END_OF_INDENTED.search(text, start)
        else:
            line_end = text.find("\n", start)
            line = text[start:] if line_end < 0 else text[start:line_end]
            if line_end < 0 and not finished:
                line = line.rstrip(opener[0])  # The last run of backticks may yet grow.
            if inline := re.search(f"(?<!{opener[0]}){opener}(?!{opener[0]})", line):
                return start + inline.end()
            if line_end < 0 and not finished:
                return None
            if len(opener) < 3 or line_end < 0:
                return start  # It opens nothing.
            fence = re.compile(rf"\n[ \t>]*{opener}+(?=[^\w{opener[0]}])")
            end = self._find(fence, token, text)
        return end.end() if end else len(text) if finished else None

    def _find(self, end: re.Pattern[str], token: re.Match[str], text: str) -> re.Match[str] | None:
        start = max(self._searched.get(end, 0) - _MAX_TAG_CHARS, token.end())
        if not (found := end.search(text, start)):
            self._searched[end] = len(text)
        return found

    def _undecided(self, token: re.Match[str], text: str) -> str:
        """What may be shown from `token` on, while its end has not come."""
        if token.lastgroup in ("open", "close"):
            return ""
        if token.lastgroup == "ticks" and text.find("\n", token.end()) < 0:
            # The backticks may turn out to open nothing, and then the tags after them go.
            for later in _TOKEN.finditer(text, token.end()):
                if later.lastgroup in ("open", "close", "directive"):
                    return text[token.start() : later.start()]
            return _before_partial_tag(text, token.start())
        return self._spaced(text[token.start() :])

    def _keep(self, text: str, end: int) -> None:
        piece = self._spaced(text[self._settled : end])
        self._kept, self._settled = self._kept + piece, end
        self._after_tag = self._after_tag and not piece.strip()

    def _remove(self, end: int) -> None:
        self._settled, self._after_tag = end, True

    def _spaced(self, piece: str) -> str:
        """`piece` without the whitespace that only set a removed tag apart."""
        if not self._after_tag:
            return piece
        if not self._kept.strip():
            self._kept = ""
            return piece.lstrip()
        return piece.lstrip({"\n": " \n", " ": " "}.get(self._kept[-1], ""))


def _may_have_markup(text: str) -> bool:
    return "<" in text or "[" in text or "◁" in text


def _before_partial_tag(text: str, start: int) -> str:
    partial = _START_OF_TAG.search(text, max(start, len(text) - _MAX_TAG_CHARS))
    return text[start : partial.start() if partial else len(text)]


def _is_mention(tag: re.Match[str], text: str) -> bool:
    """Whether a tag that has no partner is a word of a sentence: "the <think> tag"."""
    before, after = text[max(tag.start() - 2, 0) : tag.start()], text[tag.end() : tag.end() + 1]
    return bool(_BEFORE_A_MENTION.search(before)) and not after.isalnum() and after != "\n"
