"""From the bytes of a streamed body to its events, however the network splits them."""


class Lines:
    """Newline-delimited JSON."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        """The events that `data` completes. `b""` marks the end of the body."""
        return [line for line in self._whole_lines(data) if line.strip()]

    def _whole_lines(self, data: bytes) -> list[bytes]:
        self._partial.append(data or b"\n\n")
        if data and b"\n" not in data:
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
            elif not line or line == b"\r":
                if event := self._data.strip():
                    events.append(b'{"error":%b}' % event if self._is_error else event)
                self._data, self._is_error = b"", False
            elif line.startswith(b"event:"):
                self._is_error = line[6:].strip() == b"error"
            elif line.startswith(b"error:"):  # Older llama-server builds.
                self._data, self._is_error = line[6:], True
        return events
