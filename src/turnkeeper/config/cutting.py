"""Takes settings out of a JSON5 file, and leaves every other byte: comments, order and spacing.

The text is known to parse, so a small tokenizer is enough to find a setting's span. A file that was
plain JSON stays plain JSON. Nothing here writes a file.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from turnkeeper.config.files import read_settings
from turnkeeper.config.tree import Node
from turnkeeper.patterns import lazy_pattern

_BLANK = r"(?:[\s\ufeff]|//[^\r\n]*|/\*.*?\*/)*+"
_TOKEN = lazy_pattern(
    rf"""{_BLANK}("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[][{{}}:,]|[^][{{}}:,\s/]+)""", re.DOTALL
)


class _Item(NamedTuple):
    """A member with its key, or an element."""

    start: int
    end: int
    comma: int | None
    comma_before: int | None


def settings_files(config_path: Path) -> list[Node]:
    """The config file and `turnkeeper.json`, as each is written."""
    files = dict.fromkeys([config_path, config_path.with_name("turnkeeper.json")])
    return [read_settings(file) for file in files if file.exists()]


def without(nodes: Iterable[Node]) -> dict[Path, bytes]:
    """What each file is to hold once the nodes are gone. Raises `ConfigError`; writes nothing.

    Give the elements of a list last first.
    """
    texts: dict[Path, str] = {}
    for node in nodes:
        path = Path(node.source)
        if not node.path:
            raise node.error("this is the whole of an included file, so remove it by hand")
        texts[path] = cut(texts.get(path) or path.read_bytes().decode(), node.path)
    return {path: text.encode() for path, text in texts.items()}


def cut(text: str, path: str) -> str:
    """`text` without the setting whose `Node` has this path."""
    while item := next((item for at, item in _items(text) if at == path), None):
        text = _cut(text, item)
        if path.endswith("]"):  # The next element has that place now, whereas a key may repeat.
            break
    return text


def _items(text: str) -> Iterator[tuple[str, _Item]]:
    """Every item of a text that is known to parse, with its path as `Node` spells it."""
    import pyjson5

    tokens, at = list[re.Match[str]](), 0
    while token := _TOKEN.match(text, tokens[-1].end() if tokens else 0):
        tokens.append(token)

    def value(node: Node) -> Iterator[tuple[str, _Item]]:
        nonlocal at
        opening, at = tokens[at][1], at + 1
        index, comma = 0, None
        while opening in ("{", "[") and tokens[at][1] not in ("}", "]"):
            start, before = tokens[at].start(1), comma
            if opening == "{":
                (key,) = pyjson5.decode(f"{{{tokens[at][1]}:0}}")
                child, at = node[key], at + 2
            else:
                child, index = Node(None, "", f"{node.path}[{index}]"), index + 1
            yield from value(child)
            end = tokens[at - 1].end()
            comma = tokens[at].start(1) if tokens[at][1] == "," else None
            at += comma is not None
            yield child.path, _Item(start, end, comma, before)
        at += opening in ("{", "[")

    return value(Node(None, ""))


def _cut(text: str, item: _Item) -> str:
    """One comma goes too, so that a file which was plain JSON still is."""
    before, after = text[: item.start], text[item.end :]
    if item.comma is not None:
        after = text[item.end : item.comma] + text[item.comma + 1 :]
    elif item.comma_before is not None:
        before = text[: item.comma_before] + text[item.comma_before + 1 : item.start]
    if before.rstrip(" \t").endswith("\n") and (rest := re.match(r"[ \t]*\r?\n", after)):
        return before.rstrip(" \t") + after[rest.end() :]
    return before + after
