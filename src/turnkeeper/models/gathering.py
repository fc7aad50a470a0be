"""How long a reply's tokens gather before they are decoded and passed on as one piece. Pure.

A piece costs much the same whatever its length, so fewer pieces are what makes a stream cheap. The
end of a reply cuts any gathering short.
"""

_CROWD = 16
_READS_BEFORE_TEXT = 4
"""APIs open a reply with up to this many events that hold no text."""
_INSTANT_SECONDS = 0.004
_LONE_SECONDS = 0.035
_SECONDS_PER_STREAM = 0.002
_MAX_SECONDS = 0.15


def gather_seconds(age_seconds: float, reads: int, streams: int, *, has_text: bool) -> float:
    """The wait before a reply's next read, while its model has `streams` replies under way.

    It grows with their number, and is never longer than the reply's age, so a quick reply stays
    quick. A first word is not kept waiting, except in a crowd, after thinking or a tool call.
    """
    awaits_first_word = not has_text and (streams <= _CROWD or reads <= _READS_BEFORE_TEXT)
    if awaits_first_word or age_seconds < _INSTANT_SECONDS:
        return 0.0
    return min(age_seconds, _LONE_SECONDS + streams * _SECONDS_PER_STREAM, _MAX_SECONDS)
