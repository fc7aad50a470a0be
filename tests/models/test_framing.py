import pytest

from turnkeeper.models.framing import Lines, ServerSentEvents


def events(framing, body, size):
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    return [event for piece in [*pieces, b""] for event in framing.feed(piece)]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
def test_events_are_the_same_however_the_bytes_are_split(ending):
    lines = [b": ping", b"", b"event: a", b"data: 1", b"", b"data:2", b"id: 7", b""]
    body = ending.join([*lines, b"event: error", b"data: 3", b"", b"data: [DONE]"])
    for size in range(1, len(body) + 1):
        assert events(ServerSentEvents(), body, size) == [b"1", b"2", b'{"error":3}', b"[DONE]"]


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 99])
def test_an_event_may_span_lines(ending, size):
    body = ending.join([b'data: {"a":', b"data: 1}", b""])
    assert events(ServerSentEvents(), body, size) == [b'{"a": 1}']


def test_unicode_line_breaks_do_not_end_a_line():
    text = '"a\u2028b\u0085c"'.encode()
    assert events(Lines(), text + b"\n\n2", 1) == [text, b"2"]
