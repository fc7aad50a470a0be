"""Markdown in a terminal, drawn while it streams."""

import io
import shutil
from itertools import takewhile

from rich.console import Console
from rich.markdown import Markdown
from rich.text import Text

from turnkeeper.protocol.markdown import parser

_UP, _ERASE_DOWN = "\x1b[A", "\r\x1b[J"


class MarkdownStream:
    """Turns each piece of a reply into what the terminal must be sent.

    A piece can change how earlier text looks, as a closing `**` does. So the last block is rendered
    again for each piece, and the lines that differ are erased and written anew.
    """

    def __init__(self) -> None:
        self._text = ""
        """From the start of the first block that may still change."""
        self._lines = [""]
        """What the terminal shows of that text. The cursor is at the end of the last line."""

    def add(self, piece: str) -> str:
        """`piece` must hold no control characters."""
        self._text += piece
        source = self._text.split("\n")
        starts = [t.map[0] for t in parser().parse(self._text) if t.level == 0 and t.map]
        # Until its first line is whole, a block may yet turn out to belong to the one before.
        cut = max((start for start in starts[1:] if start < len(source) - 1), default=0)
        done = [*_rendered("\n".join(source[:cut])), ""] if cut else []
        self._text = "\n".join(source[cut:])
        before, self._lines = self._lines, _rendered(self._text)
        return _change(before, done + self._lines)


def _rendered(text: str) -> list[str]:
    markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = parser().parse(text)  # Rich's own parser would drop HTML, and join lines.
    for token in markdown.parsed:
        for child in token.children or ():
            if child.type == "softbreak":
                child.type = "hardbreak"
    width = max(shutil.get_terminal_size().columns - 1, 10)
    console = Console(file=io.StringIO(), force_terminal=True, width=width)
    with console.capture() as captured:
        for segments in console.render_lines(markdown, pad=False):
            line = Text.assemble(*((each.text, each.style or "") for each in segments))
            line.rstrip()
            console.print(line, soft_wrap=True)
    return captured.get().strip("\n").split("\n")


def _change(old: list[str], new: list[str]) -> str:
    """What turns the lines `old` into `new`. Lines that have left the screen cannot be reached."""
    before, after = "\n".join(old), "\n".join(new)
    if after.startswith(before):
        return after[len(before) :]
    pairs = zip(old[:-1], new[:-1], strict=False)
    same = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    first = max(same, len(old) - shutil.get_terminal_size().lines)
    return _UP * (len(old) - 1 - first) + _ERASE_DOWN + "\n".join(new[first:])
