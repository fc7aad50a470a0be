"""Leaving out what a provider refused for its content, so that later requests are accepted.

Only what came after the model's last message is ever left out: the provider has accepted the
rest. Each message is replaced by a note, so calls keep their results and nothing changes place.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from turnkeeper.transcript.entries import is_summary
from turnkeeper.transcript.messages import (
    AssistantMessage,
    Message,
    Text,
    ToolResultMessage,
    UserMessage,
)
from turnkeeper.transcript.stand_ins import REFUSED_MESSAGE, REFUSED_RESULT, STAND_INS

FILTERED = "filtered"
"""The error kind of a run whose request or reply was refused for its content."""
EARLIER_MESSAGES = "earlier_messages"
"""In `left_out`: the model answered a request that was made by `without_earlier`."""


def without_newest(messages: Sequence[Message]) -> list[Message]:
    """Without the last user's message, or else the last tool results."""
    ends_with_user = messages and type(messages[-1]) is UserMessage
    start = len(messages) - 1 if ends_with_user else _unanswered_from(messages)
    return [*messages[:start], *map(_left_out, messages[start:])]


def without_earlier(messages: Sequence[Message]) -> list[Message]:
    """Without what lies between the model's last message and the last user's message."""
    if not messages or type(messages[-1]) is not UserMessage:
        return [*messages]
    start = _unanswered_from(messages)
    return [*messages[:start], *map(_left_out, messages[start:-1]), messages[-1]]


def _unanswered_from(messages: Sequence[Message]) -> int:
    start = len(messages)
    while start and type(messages[start - 1]) is not AssistantMessage:
        start -= 1
    return start


def _left_out(message: Message) -> Message:
    if is_summary(message) or message.text in STAND_INS:
        return message
    if isinstance(message, ToolResultMessage):
        return replace(message, content=(Text(REFUSED_RESULT),))
    return UserMessage(REFUSED_MESSAGE)
