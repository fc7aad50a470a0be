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

from turnkeeper.models.local.pipe import Event, Prompt
from turnkeeper.models.local.weights import END, REPOSITORY, START, converted_model

_MIN_REPLY_TOKENS = 64


class Engine:
    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        # int8 arithmetic is a little faster, but its answers are less exact.
        self._generator = ctranslate2.Generator(
            str(folder), compute_type="float32", intra_threads=min(os.cpu_count() or 1, 8)
        )

    def answer(self, prompt: Prompt) -> Iterator[Event]:
        tokens = self._tokens(prompt.turns)
        room = prompt.window_tokens - len(tokens)
        if room < min(_MIN_REPLY_TOKENS, prompt.max_output_tokens):
            yield Event("overflow", input=len(tokens))
            return
        budget, written, ended = min(room, prompt.max_output_tokens), 0, False
        decoder = self._tokenizer.decode_stream(skip_special_tokens=True)
        for step in self._generator.generate_tokens(tokens, max_length=budget, end_token=END):
            written, ended = written + 1, step.token == END
            if text := decoder.step(step.token_id):  # Nothing, in the middle of a character.
                yield Event("text", text)
        yield Event("stop" if ended else "length", input=len(tokens), output=written)

    def _tokens(self, turns: list[tuple[str, str]]) -> list[str]:
        """ChatML, put together from tokens so that no text can spell a control token."""
        tokens = []
        for role, text in turns:
            tokens += [START, *self._plain(f"{role}\n{text}"), END, *self._plain("\n")]
        return [*tokens, START, *self._plain("assistant\n")]

    def _plain(self, text: str) -> list[str]:
        encoding = self._tokenizer.encode(
            text, add_special_tokens=False, encode_special_tokens=True
        )
        return self._tokenizer.decode_tokens(encoding)


def main() -> None:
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
