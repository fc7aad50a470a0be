"""Taking the bytes of pictures and documents out of a line before it is parsed.

A page of history gives only their size, and parsing them would be nearly all of its cost.
"""

import re

_SMALL_BYTES = 16 * 1024
# Quotes inside JSON text are escaped, so this matches only an object, never what someone wrote.
_BLOCK = re.compile(rb'\{"type": ?"(?:image|document)", ?(?:"mimeType": ?"[^"\\]*", ?)?"data": ?"')


def without_attachments(line: bytes) -> bytes:
    """`line`, where each large attachment has empty `data`, `omitted`, and its size in `bytes`."""
    parts: list[bytes] = []
    copied = position = 0
    while len(line) - position > _SMALL_BYTES and (block := _BLOCK.search(line, position)):
        start = block.end()
        if (position := line.find(b'"', start)) < 0:
            return line
        if position - start > _SMALL_BYTES and line[position - 1 : position] != b"\\":
            size = (position - start) * 3 // 4
            parts += (line[copied:start], b'","omitted":true,"bytes":%d' % size)
            copied = position + 1
    return b"".join([*parts, line[copied:]]) if parts else line
