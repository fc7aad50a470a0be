"""A model that says what it is told to."""

import inspect
from collections import deque
from collections.abc import Callable
from typing import Any

import trio
from msgspec.structs import replace

from turnkeeper.errors import ModelError
from turnkeeper.models.model import Completion, ModelInfo, ModelRequest
from turnkeeper.transcript.messages import Text, ToolCall, Usage
from turnkeeper.transcript.tokens import estimate_tokens

Line = str | ToolCall | list[ToolCall] | Completion | Exception | Callable[[ModelRequest], Any]
"""Text to stream, tools to call, an error to raise, or a function (async or not) that gives one."""

PIECE_CHARS = 8


def call(name: str, /, **arguments: Any) -> ToolCall:
    """Return a line of a script that calls the tool `name` with `arguments`."""
    return ToolCall("", name, arguments)


def echo(request: ModelRequest) -> str:
    return f"re: {request.messages[-1].text[:60]}"


class ScriptedModel:
    """A model that says what it is told to. `requests` holds what it was sent.

    It counts tokens by estimate, and reports an overflow as a provider would.

    Args:
        *script: One line for each request: text to stream, a `call` or a list of them, an error to
            raise, or a function of the request that gives one of those.
        otherwise: The line for every later request. By default it echoes the last message.
        ref: Its `provider/model`.
        context_window: The most tokens that a request may have.
        seconds: How long each reply takes to stream.
        supports_tools: Whether it is offered tools.
    """

    def __init__(
        self,
        *script: Line,
        otherwise: Line = echo,
        ref: str = "test/scripted",
        context_window: int = 200_000,
        seconds: float = 0,
        supports_tools: bool = True,
    ) -> None:
        provider, _, model_id = ref.partition("/")
        self.info = ModelInfo(
            provider, model_id, context_window=context_window, supports_tools=supports_tools
        )
        self.script = deque(script)
        self.otherwise = otherwise
        self.real_window = context_window
        """Set it below `info.context_window` for a server that is smaller than the config says."""
        self.seconds = seconds
        """How long each reply takes to stream."""
        self.requests: list[ModelRequest] = []

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        """Record `request`, and return the script's next line, which streams to `on_text`.

        Raises:
            ModelError: The request is larger than the window, or the line is that error.
        """
        await trio.lowlevel.checkpoint()
        self.requests.append(replace(request, messages=tuple(request.messages)))
        tokens = estimate_tokens(request.system) + sum(each.tokens for each in request.messages)
        if tokens > self.real_window:
            raise ModelError(
                "overflow",
                f"The request has {tokens} tokens, and the window {self.real_window}.",
                attempted_tokens=tokens,
                limit_tokens=self.real_window,
            )
        line: Any = self.script.popleft() if self.script else self.otherwise
        if callable(line) and inspect.isawaitable(line := line(request)):
            line = await line
        if isinstance(line, Exception):
            raise line
        completion = line if isinstance(line, Completion) else self._completion(line, tokens)
        pieces = range(0, len(completion.text), PIECE_CHARS)
        for start in pieces:
            await trio.sleep(self.seconds / len(pieces))
            on_text(completion.text[start : start + PIECE_CHARS])
        return completion

    def _completion(self, line: str | ToolCall | list[ToolCall], tokens: int) -> Completion:
        if isinstance(line, str):
            return Completion((Text(line),), "stop", Usage(tokens, estimate_tokens(line)))
        calls = line if isinstance(line, list) else [line]
        named = [
            replace(each, id=each.id or f"call_{len(self.requests)}_{number}")
            for number, each in enumerate(calls)
        ]
        return Completion(tuple(named), "toolUse", Usage(tokens, 10))
