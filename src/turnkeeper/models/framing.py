"""From the bytes of a streamed body to its events, however the network splits them."""


class Lines:
    """Newline-delimited JSON."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes. `b""` marks the end of the body."""
        return [line for line in self._whole_lines(data) if line.strip()]

    def _whole_lines(self, data: bytes) -> list[bytes]:
        data = data or b"\n\n\n"  # Ends the last line and event, even if the first follows a CR.
        if self._after_cr or b"\r" in data:  # A line ends with LF, CR, or both.
            rest = data.removeprefix(b"\n") if self._after_cr else data
            self._after_cr = data.endswith(b"\r")
            data = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        self._partial.append(data)
        if b"\n" not in data:
            return []
        lines = b"".join(self._partial).split(b"\n")
        self._partial = [lines.pop()]
        return lines


class ServerSentEvents(Lines):
    """The data of each event. One that is named `error` is given under the key `error`."""

    def __init__(self) -> None:
        super().__init__()
        self._data = b""
        self._is_error = False

    def feed(self, data: bytes) -> list[bytes]:
        events = []
        for line in self._whole_lines(data):
            if line.startswith(b"data:"):
                self._data += line[5:]  # White space between JSON's tokens does not matter.
            elif not line:
                if event := self._data.strip():
                    events.append(b'{"error":%b}' % event if self._is_error else event)
                self._data, self._is_error = b"", False
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"
            elif line.startswith(b"error:"):  # Older llama-server builds.
                self._data, self._is_error = line[6:], True
        return events
