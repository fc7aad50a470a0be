import re

import pytest

from turnkeeper.cli.markdown import MarkdownStream

REPLY = """# Plan

Some **bold** text, <b>tags</b> and a [link](https://example.com/a).
A second line.

1. one

2. two

| Item | Price |
|---|--:|
| Tea | 3 |
| Biscuits | 12 |

```python
print("hi")

x = 1
```

Done &#27;[2J."""


def shown(pieces):
    """The lines that a terminal is left with. Only the controls that the stream may use work."""
    stream, lines, row = MarkdownStream(), [""], 0
    output = re.sub(r"\x1b\[[\d;]*m", "", "".join(map(stream.add, pieces)))
    for part in re.split(r"(\x1b\[A|\r\x1b\[J|\n)", output):
        if part == "\x1b[A":
            row -= 1
        elif part == "\r\x1b[J":
            lines[row:] = [""]
        elif part == "\n":
            lines, row = [*lines, ""], row + 1
        else:
            assert "\x1b" not in part
            lines[row] += part
    return [line.strip() for line in lines if line.strip()]


def test_markdown_is_rendered_and_nothing_that_was_said_is_dropped():
    lines = shown([REPLY])
    assert lines[:3] == [
        "Plan",
        "Some bold text, <b>tags</b> and a link (https://example.com/a).",
        "A second line.",
    ]
    assert ["Biscuits", "12"] in [line.split() for line in lines]
    assert 'print("hi")' in lines
    assert not re.search(r"\*\*|```|\|-", "".join(lines))


@pytest.mark.parametrize("size", [3, 40])
def test_a_reply_ends_up_the_same_however_it_was_cut(size):
    assert shown([REPLY[at : at + size] for at in range(0, len(REPLY), size)]) == shown([REPLY])


def test_plain_words_are_only_appended():
    stream = MarkdownStream()
    assert [stream.add(piece) for piece in ("Hel", "lo ", "there")] == ["Hel", "lo", " there"]
