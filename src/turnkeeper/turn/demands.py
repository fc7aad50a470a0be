"""Holding a model to what the caller asked of a run: a forced tool call, or a typed answer.

Providers are asked to enforce both, but not all can, so every message is checked here. One that
falls short is neither stored nor acted on. The model is shown it with the reason, in the next
request only, and after a few attempts the run fails with that reason.
"""

import logging
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.errors import RunFailedError, ToolError
from turnkeeper.runs.settings import AUTO, NONE, REQUIRED
from turnkeeper.tools.outputs import INVALID_OUTPUT, OutputType
from turnkeeper.tools.schemas import MismatchError
from turnkeeper.tools.user_code import exits_contained
from turnkeeper.transcript.entries import REFUSALS
from turnkeeper.transcript.messages import AssistantMessage, Message, Text, UserMessage

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 3


class Shortfall(msgspec.Struct, frozen=True):
    """How a message fell short."""

    kind: str
    cause: str
    """For the caller. It follows the model's name."""
    correction: str | None
    """For the model. `None` if asking again would not help."""

    def retry(self, message: AssistantMessage) -> list[Message]:
        """What to add to the conversation for the next attempt."""
        said = [AssistantMessage((Text(message.text),))] if message.text.strip() else []
        return [*said, UserMessage(self.correction or "")]

    def error(self, model_ref: str, attempts: int) -> RunFailedError:
        tries = f" It was asked {attempts} times." if attempts > 1 else ""
        return RunFailedError(self.kind, f"{model_ref} {self.cause}.{tries}")


def is_forced(choice: str | None) -> bool:
    """Whether a `tool_choice` demands a call."""
    return choice not in (None, AUTO, NONE)


def choice_now(wanted: str | None, earlier: Sequence[AssistantMessage]) -> str | None:
    """A call is forced until it has been made. After that the model must be free to answer."""
    return None if is_forced(wanted) and any(_obeys(each, wanted) for each in earlier) else wanted


def require_offered(choice: str | None, names: Sequence[str], model_ref: str) -> None:
    """Raises `RunFailedError` if `choice` forces a call that the model is not offered."""
    if choice not in (None, AUTO, NONE, *names) and not (choice == REQUIRED and names):
        offered = ", ".join(names) or "no tools"
        text = f"tool_choice is {choice!r}, and {model_ref} is offered {offered}."
        raise RunFailedError("tool_choice", text)


def accepted(
    message: AssistantMessage, choice: str | None, output: OutputType | None
) -> AssistantMessage | Shortfall:
    """`message` as it is to be kept, or how it falls short. A typed answer is kept as bare JSON."""
    verdict = _verdict(message, choice, output)
    if isinstance(verdict, Shortfall) and message.stop_reason == "length":
        return Shortfall(verdict.kind, "reached its output limit before it had answered", None)
    if isinstance(verdict, Shortfall) and message.stop_reason in REFUSALS:
        return Shortfall(verdict.kind, f"refused to answer: {message.text[:300]!r}", None)
    return verdict


def _verdict(
    message: AssistantMessage, choice: str | None, output: OutputType | None
) -> AssistantMessage | Shortfall:
    if not _obeys(message, choice):
        if choice == NONE:
            return Shortfall("tool_choice", "called a tool", "Answer without calling any tool.")
        wanted = "one of your tools" if choice == REQUIRED else f"the tool {choice}"
        cause = "called no tool" if choice == REQUIRED else f"did not call {wanted}"
        return Shortfall("tool_choice", cause, f"Do not answer yet. Call {wanted} now.")
    if output is None or message.tool_calls:
        return message
    try:
        if message.stop_reason != "stop":  # Half of a number is a number too.
            raise MismatchError([("", "it is not whole")])
        with exits_contained():
            text = jsontext.encode(output.read(message.text)).decode()
    except (MismatchError, ToolError) as error:
        return Shortfall(
            INVALID_OUTPUT,
            f"gave an answer that does not fit the output's schema: {error}",
            f"That answer cannot be used: {error}. Answer again, with only the corrected JSON.",
        )
    except Exception as error:
        logger.warning("A validator of a run's output failed", exc_info=True)
        cause = f"answered, but checking the answer failed with {type(error).__name__}"
        return Shortfall(INVALID_OUTPUT, cause, None)
    if text == message.text:
        return message
    others = [block for block in message.blocks if not isinstance(block, Text)]
    return replace(message, content=(*others, Text(text)))


def _obeys(message: AssistantMessage, choice: str | None) -> bool:
    names = [call.name for call in message.tool_calls]
    if choice in (NONE, REQUIRED):
        return bool(names) == (choice == REQUIRED)
    return choice in (None, AUTO, *names)
