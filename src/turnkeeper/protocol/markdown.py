"""Markdown as a tree of plain values, which a page turns into elements with no sanitiser.

A node is a string, or `(tag, attribute, children)`. The attribute is the address of `a` and `img`,
the language of `pre`, the first number of `ol`, or the alignment of `th` and `td`. HTML in the text
stays text.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

Node = str | tuple[str, str | None, list["Node"]]

MAX_DEPTH = 24
"""Deeper tags are dropped, and their text is kept. Parsers of JSON limit its depth."""


@cache
def parser() -> "MarkdownIt":
    """CommonMark with tables and strikethrough, and with no HTML."""
    from markdown_it import MarkdownIt

    return MarkdownIt("js-default")


def tree_of(text: str) -> list[Node]:
    """Parse `text`. Any text is valid Markdown."""
    root: list[Node] = []
    open_lists = [root]
    for token in _flattened(parser().parse(text)):
        siblings = open_lists[-1]
        if token.nesting < 0:
            open_lists.pop()
        elif token.nesting == 0:
            siblings.append(_leaf(token))
        elif token.hidden or len(open_lists) > MAX_DEPTH:  # A tight list hides its paragraphs.
            open_lists.append(siblings)
        else:
            open_lists.append([])
            siblings.append((token.tag, _attribute(token), open_lists[-1]))
    return root


def _flattened(blocks: Iterable["Token"]) -> Iterator["Token"]:
    for block in blocks:
        if block.type == "inline":
            yield from (
                each for each in block.children or () if each.content or each.type != "text"
            )
        else:
            yield block


def _leaf(token: "Token") -> Node:
    match token.type:
        case "fence" | "code_block":
            return "pre", next(iter(token.info.split()), None), [token.content]
        case "code_inline":
            return "code", None, [token.content]
        case "image":
            return "img", _attribute(token), [token.content] if token.content else []
        case "softbreak" | "hardbreak" | "hr":  # In a chat, a new line is meant as one.
            return token.tag, None, []
    return token.content


def _attribute(token: "Token") -> str | None:
    given = (token.attrs[name] for name in ("href", "src", "start", "style") if name in token.attrs)
    return next((str(value).removeprefix("text-align:") for value in given), None)
