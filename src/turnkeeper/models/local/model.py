"""The local model as a turn sees it.

It runs in a child process. The engine cannot be interrupted while it reads a prompt, which takes
seconds, but a process can be killed: so neither an abort nor an exit ever waits for it.
"""

import os
import subprocess
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.util import find_spec

import msgspec
import trio

from turnkeeper import jsontext
from turnkeeper.errors import ConfigError, ModelError
from turnkeeper.models.framing import Lines
from turnkeeper.models.local import granite
from turnkeeper.models.local.pipe import Event, Prompt
from turnkeeper.models.model import Completion, ModelInfo, ModelRequest
from turnkeeper.transcript.messages import Block, Text, ToolCall, ToolResultMessage, Usage

# The model was trained for 32,768 tokens, but a CPU would take minutes to read so many.
INFO = ModelInfo(
    "local",
    "granite-4.0-350m",
    api="local",
    context_window=4096,
    max_output_tokens=384,
    keeps_notes=False,
)
HOW_TO_INSTALL = "install the extra `local` (in a checkout: uv run --extra local turnkeeper chat)"

_WORKER = (sys.executable, "-P", "-m", "turnkeeper.models.local.worker")
_START_SECONDS = 3600  # The first start downloads 712 MB.
_REPLY_SECONDS = 600


def is_installed() -> bool:
    """Whether the packages of the extra `local` are there."""
    return all(map(find_spec, ("ctranslate2", "tokenizers", "huggingface_hub")))


class LocalModel:
    """Answers one request at a time, in order of arrival."""

    def __init__(self) -> None:
        if not is_installed():
            raise ConfigError(f"To use {INFO.ref}, {HOW_TO_INSTALL}.")
        self.info = INFO
        self._lock = trio.Lock()
        self._worker: _Worker | None = None

    async def prepare(self) -> None:
        """Download and load the model, if that is still to do. Raises `ModelError`."""
        async with self._running():
            pass

    async def complete(self, request: ModelRequest, on_text: Callable[[str], None]) -> Completion:
        """Make one attempt. See `Model.complete`."""
        budget = request.max_output_tokens or INFO.max_output_tokens or INFO.context_window
        window, reply = self.info.context_window, ""
        calls: list[ToolCall] = []
        async with self._running() as worker:
            with trio.fail_after(_REPLY_SECONDS):
                await worker.send(granite.prompt(request, budget, window))
                while (event := await worker.receive()).kind in ("text", "call"):
                    if event.kind == "call":
                        calls.append(granite.read_call(f"call_{uuid.uuid4().hex[:24]}", event.text))
                    elif not calls or event.text.strip():  # Line breaks separate the calls.
                        reply += event.text
                        on_text(event.text)

        if event.kind == "overflow":
            raise ModelError(
                "overflow",
                f"{INFO.ref} cannot take a request this long: {event.input} tokens leave no room "
                f"for a reply in its window of {window}.",
                attempted_tokens=event.input,
                limit_tokens=window,
            )
        content: tuple[Block, ...] = (Text(reply), *calls) if reply.strip() else tuple(calls)
        follows_a_tool = isinstance(request.messages[-1], ToolResultMessage)
        if not content and event.kind == "stop" and not follows_a_tool:
            raise ModelError("empty_reply", f"{INFO.ref} gave an empty reply.", waiting_helps=False)
        return Completion(
            content,
            "length" if event.kind == "length" else "toolUse" if calls else "stop",
            Usage(event.input, event.output, total_tokens=event.input + event.output),
            left_out=granite.left_out(request),
        )

    async def aclose(self) -> None:
        """End the worker. The next request starts another."""
        worker, self._worker = self._worker, None
        if worker:
            await worker.kill()

    @asynccontextmanager
    async def _running(self) -> AsyncIterator["_Worker"]:
        """The worker, which is killed if the block fails or is cancelled."""
        async with self._lock:
            try:
                if self._worker is None:
                    self._worker = worker = await _Worker.start()
                    with trio.fail_after(_START_SECONDS):
                        await worker.receive()
                yield self._worker
            except BaseException as error:
                await self.aclose()
                if isinstance(error, trio.TooSlowError):
                    message = f"{INFO.ref} timed out."
                    raise ModelError("timeout", message, waiting_helps=False) from None
                raise


class _Worker:
    def __init__(self, process: trio.Process) -> None:
        assert process.stdio
        self._process = process
        self._pipe = process.stdio
        self._lines = Lines()
        self._events: list[bytes] = []

    @classmethod
    async def start(cls) -> "_Worker":
        # Threads that spin while they wait make it ten times slower on a busy machine.
        environ = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
        with trio.CancelScope(shield=True):
            process = await trio.lowlevel.open_process(
                _WORKER,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environ,
                start_new_session=True,  # So that Ctrl-C reaches only the program.
            )
        return cls(process)

    async def send(self, prompt: Prompt) -> None:
        try:
            await self._pipe.send_all(jsontext.encode(prompt) + b"\n")
        except trio.BrokenResourceError:
            raise await self._death() from None

    async def receive(self) -> Event:
        while not self._events:
            if not (data := await self._pipe.receive_some()):
                raise await self._death()
            self._events = self._lines.feed(bytes(data))
        event = msgspec.json.decode(self._events.pop(0), type=Event)
        if event.kind == "error":
            raise ModelError("unreachable", f"{INFO.ref} {event.text}", waiting_helps=False)
        return event

    async def kill(self) -> None:
        self._process.kill()
        with trio.CancelScope(shield=True):
            await self._process.wait()
            await self._pipe.aclose()

    async def _death(self) -> ModelError:
        status = await self._process.wait()
        return ModelError(
            "server_error", f"{INFO.ref} stopped with status {status}. It needs 2 GB of memory."
        )
