"""Telling that a run's tool calls lead nowhere, long before its limit of model calls."""

from collections.abc import Sequence

import msgspec

from turnkeeper.errors import RunFailedError
from turnkeeper.transcript.messages import AssistantMessage, ToolResultMessage

MAX_REPEATS = 5
"""Messages in a row that only repeat earlier calls, and get the earlier results."""
MAX_CUT_OFF = 3
"""Messages among the last `_RECENT` whose calls the output limit cut off."""
_RECENT = 8


class Repetition:
    """The calls of one run, and their results."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._repeats = 0
        self._cut_off: list[bool] = []

    def check(self, message: AssistantMessage, results: Sequence[ToolResultMessage]) -> None:
        """Take a message and the results of its calls. Raises `RunFailedError` to end the run."""
        calls = message.tool_calls
        self._cut_off = [*self._cut_off, message.stop_reason == "length"][-_RECENT:]
        if sum(self._cut_off) >= MAX_CUT_OFF:
            raise RunFailedError(
                "output_limit",
                f"The model's call to {calls[-1].name!r} was cut off by its output limit "
                f"{MAX_CUT_OFF} times, and never ran. Ask for less at once, or raise the model's "
                "maxTokens.",
            )
        exchanges = {
            hash(_encode((call.name, call.arguments, result.content)))
            for call, result in zip(calls, results, strict=True)
        }
        self._repeats = self._repeats + 1 if exchanges <= self._seen else 0
        self._seen |= exchanges
        if self._repeats >= MAX_REPEATS:
            raise RunFailedError(
                "tool_loop",
                f"The model kept calling {calls[-1].name!r} with the same arguments and getting "
                "the same result, so the run was ended.",
            )


def _encode(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")
