"""From the bytes of a streamed body to its events, however the network splits them."""

import re

_EVENT = re.compile(rb"(?:event: (?!\s*error).*\n)?data: ?(\S.*)(?<=\S)\n\n|((?s:.*?))\n\n")
"""The data of an event in the usual form, or else all the lines of an event in any other."""


class Lines:
    """Newline-delimited JSON."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes. `b""` marks the end of the body."""
        return [line for line in self._up_to_last(b"\n", data).split(b"\n") if line.strip()]

    def _up_to_last(self, end: bytes, data: bytes) -> bytes:
        """All that has come up to the last `end`, with LF ending each line. The rest is kept."""
        data = data or b"\n\n\n"  # Ends the last line and event, even if the first follows a CR.
        if self._after_cr or data.find(b"\r") >= 0:  # A line ends with LF, CR, or both.
            rest = data.removeprefix(b"\n") if self._after_cr else data
            self._after_cr = data.endswith(b"\r")
            data = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        partial = self._partial
        if not partial and data.endswith(end):
            return data
        searched = max(len(partial) - 1, 0)
        partial += data
        if (at := partial.rfind(end, searched)) < 0:
            return b""
        self._partial = partial[at + len(end) :]
        return bytes(partial[: at + len(end)])


class ServerSentEvents(Lines):
    """The data of each event. One that is named `error` is given under the key `error`."""

    def feed(self, data: bytes) -> list[bytes]:
        found = _EVENT.findall(self._up_to_last(b"\n\n", data))
        return [event for usual, lines in found if (event := usual or _data_in(lines))]


def _data_in(lines: bytes) -> bytes:
    pieces, is_error = [], False
    for line in lines.split(b"\n"):
        if line.startswith(b"data:"):
            pieces.append(line[5:])  # White space between JSON's tokens does not matter.
        elif line.startswith(b"event:"):
            is_error = line[6:].strip() == b"error"
        elif line.startswith(b"error:"):  # Older llama-server builds.
            pieces, is_error = [line[6:]], True
    data = b"".join(pieces).strip()
    return b'{"error":%b}' % data if data and is_error else data
