"""The process that runs the local model. It lives until its standard input closes."""

import os
import queue
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import ctranslate2  # type: ignore[import-untyped]
import msgspec
from tokenizers import Tokenizer

from turnkeeper.models.local.granite import CALL_END, CALL_START, END, REPOSITORY
from turnkeeper.models.local.pipe import Event, Prompt
from turnkeeper.models.local.weights import converted_model

_MIN_REPLY_TOKENS = 64
_SAMPLED_TOKENS = 40


class Engine:
    """The loaded model."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        # int8 arithmetic is a little faster, but its answers are less exact.
        self._generator = ctranslate2.Generator(
            str(folder), compute_type="float32", intra_threads=min(os.cpu_count() or 1, 8)
        )

    def answer(self, prompt: Prompt) -> Iterator[Event]:
        """Yield the reply's text and calls as they are written, and then how it ended."""
        tokens: list[str] = []
        for at, piece in enumerate(prompt.pieces):
            tokens += [piece] if at % 2 else self._plain(piece)
        room = prompt.window_tokens - len(tokens)
        if room < min(_MIN_REPLY_TOKENS, prompt.max_output_tokens):
            yield Event("overflow", input=len(tokens))
            return
        steps = self._generator.generate_tokens(
            tokens,
            max_length=min(room, prompt.max_output_tokens),
            end_token=END,
            sampling_topk=_SAMPLED_TOKENS if prompt.temperature else 1,
            sampling_temperature=prompt.temperature or 1,
        )
        decoder = self._tokenizer.decode_stream(skip_special_tokens=True)
        call, written, ended = prompt.call_opening, 0, False
        for step in steps:
            written, ended = written + 1, step.token == END
            text = decoder.step(step.token_id) or ""  # Nothing, in the middle of a character.
            if step.token == CALL_START:
                call = ""
            elif call is None:
                if text:
                    yield Event("text", text)
            elif step.token in (CALL_END, END):
                yield Event("call", call)
                call = None
            else:
                call += text
        yield Event("stop" if ended else "length", input=len(tokens), output=written)

    def _plain(self, text: str) -> list[str]:
        """The tokens of a text, none of which is a control token."""
        encoding = self._tokenizer.encode(
            text, add_special_tokens=False, encode_special_tokens=True
        )
        return self._tokenizer.decode_tokens(encoding)


def main() -> None:
    """Answer each prompt on standard input with events on standard output."""
    events = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What libraries print is not an event.
    prompts: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin.buffer:
            prompts.put(line)
        os._exit(0)  # The parent is gone, perhaps killed.

    def tell(event: Event) -> None:
        events.write(msgspec.json.encode(event) + b"\n")

    threading.Thread(target=listen, daemon=True).start()
    try:
        engine = Engine(converted_model())
        tell(Event("ready"))
        while True:
            for event in engine.answer(msgspec.json.decode(prompts.get(), type=Prompt)):
                tell(event)
    except BrokenPipeError:
        pass
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        tell(Event("error", f"could not be run from huggingface.co/{REPOSITORY}: {cause}"))
    finally:
        os._exit(1)


if __name__ == "__main__":
    main()
