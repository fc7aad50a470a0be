"""The built-in summariser: notes on each chunk, then on the notes, until one request holds all."""

from collections.abc import Sequence

import msgspec
import trio
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.compaction.chunks import Passage, take_chunk
from turnkeeper.compaction.deadline import complete_within
from turnkeeper.compaction.job import Job
from turnkeeper.compaction.prompts import TASKS, Ask, missing_heading, summary_in
from turnkeeper.errors import CompactionError, ModelError
from turnkeeper.models.fallback import call_with_fallback
from turnkeeper.models.model import Model, ModelRequest
from turnkeeper.transcript.messages import UserMessage
from turnkeeper.transcript.silence import is_silence
from turnkeeper.transcript.tokens import MESSAGE_TOKENS, estimate_tokens

MAX_STAGES = 8
LAST_PATIENCE_SECONDS = 60
"""A summary is never parked, so it waits this long for the last model that could write it."""
MAX_OVERFLOWS = 6
MAX_OUTPUT_TOKENS = 16_384
MIN_CHUNK_TOKENS = 64
MAX_CHUNK_TOKENS = 256_000  # A request is built in one step, which other sessions wait for.
_MARGIN = 1.2  # The summariser's tokenizer may be denser than the estimate.
_WORDS_PER_TOKEN = 0.6
_MIN_WORDS = 30


class _Reply(msgspec.Struct, frozen=True):
    text: str
    cut_off: bool
    rest: Sequence[Passage]
    """What did not fit into the request."""


class Summariser:
    """The model calls of one compaction. It remembers which models failed, and what fits them."""

    def __init__(self, job: Job, instructions: str, scale: float) -> None:
        self._config = job.config
        self._headings = job.safeguard
        self._instructions = instructions
        self._density = max(scale, _MARGIN)
        self._models, self._finished = job.models, job.finished
        self._usable_tokens: int | None = None  # Of the first model, once it has overflowed.
        self._sent_tokens = 0
        self._overflows = 0

    async def summarise(self, passages: Sequence[Passage], max_tokens: int) -> str:
        """A whole summary of all of `passages`, meant to be within `max_tokens`."""
        ask = Ask(instructions=self._instructions, words=int(max_tokens * _WORDS_PER_TOKEN))
        for _ in range(MAX_STAGES):
            notes: list[Passage] = []
            rest = passages
            while rest:
                text, rest = await self._next_chunk(ask, rest, is_first=not notes)
                notes.append(Passage(f"Notes on part {len(notes) + 1}", text))
            if len(notes) == 1:
                return notes[0].text
            if _chars(notes) >= _chars(passages):
                break
            passages = notes
        self._finished.clear()  # They would fail the next attempt too.
        raise CompactionError("The summaries of the parts were no smaller than the parts.")

    async def _next_chunk(
        self, ask: Ask, passages: Sequence[Passage], *, is_first: bool
    ) -> tuple[str, Sequence[Passage]]:
        """Notes on the start of `passages`, and the rest. Only a whole summary is never reused."""
        kept = self._finished.find(self._instructions, passages)
        if kept and (kept[1] or not is_first):
            return kept
        headings = self._headings and is_first
        reply = await self._whole_reply(replace(ask, headings=headings), passages)
        if reply.rest or not is_first:
            self._finished.add(self._instructions, passages, reply.rest, reply.text)
        return reply.text, reply.rest

    async def _whole_reply(self, ask: Ask, passages: Sequence[Passage]) -> _Reply:
        """Ask until the next chunk has a summary that ends, and that passes any audit."""
        guard = self._config.quality_guard
        rejections = 0
        while True:
            reply = await self._reply(ask, passages)
            is_audited = guard.enabled and ask.headings and not reply.rest
            if reply.cut_off:
                if ask.brevity + 1 == len(TASKS):
                    raise CompactionError(
                        f"The summary was cut off at the output limit of {self._ref}, "
                        f"{len(TASKS)} times in a row."
                    )
                ask = replace(ask, brevity=ask.brevity + 1)
            elif is_audited and (heading := missing_heading(reply.text)):
                if rejections == guard.max_retries:
                    raise CompactionError(
                        f"The summary failed its audit: {self._ref} left out the heading "
                        f"{heading!r}, or put it out of order."
                    )
                rejections += 1
                ask = replace(ask, missed_heading=heading)
            else:
                return reply

    async def _reply(self, ask: Ask, passages: Sequence[Passage]) -> _Reply:
        while True:
            await trio.lowlevel.checkpoint()
            try:
                return await call_with_fallback(
                    self._models,
                    lambda model: self._attempt(model, ask, passages),
                    on_fallback=self._drop_first_model,
                    last_patience_seconds=LAST_PATIENCE_SECONDS,
                )
            except ModelError as error:
                self._overflows += 1
                if error.kind != "overflow" or self._overflows > MAX_OVERFLOWS:
                    raise CompactionError(f"The summary could not be written: {error}") from error
                # A limit that the error named is the model's window by now, and may be enough.
                if self._sent_tokens <= self._models[0].info.context_window:
                    self._usable_tokens = self._sent_tokens // 2

    def _drop_first_model(self, model: Model, error: ModelError) -> None:
        self._models, self._usable_tokens = self._models[1:], None

    @property
    def _ref(self) -> str:
        return self._models[0].info.ref

    async def _attempt(self, model: Model, ask: Ask, passages: Sequence[Passage]) -> _Reply:
        request, rest = self._request(model, ask, passages)
        completion = await complete_within(model, request, self._config.timeout_seconds)
        text = summary_in(jsontext.well_formed(completion.text))
        cut_off = completion.stop_reason == "length"
        if not cut_off and (completion.stop_reason == "toolUse" or not text or is_silence(text)):
            raise ModelError("empty_reply", "The summary was empty.")
        return _Reply(text, cut_off, rest)

    def _request(
        self, model: Model, ask: Ask, passages: Sequence[Passage]
    ) -> tuple[ModelRequest, Sequence[Passage]]:
        """As much of `passages` as fits this model beside the output, and the rest."""
        window = min(model.info.context_window, self._usable_tokens or model.info.context_window)
        output = min(window // 4, model.info.max_output_tokens or window, MAX_OUTPUT_TOKENS)
        prompt = _MARGIN * (estimate_tokens(ask.system + ask.about("")) + 2 * MESSAGE_TOKENS)
        room = min(int((window - output - prompt) / self._density), MAX_CHUNK_TOKENS)
        if room < MIN_CHUNK_TOKENS:
            raise ModelError(
                "bad_request",
                f"{window} tokens of window are too few for the instructions and a summary.",
            )
        material, rest = take_chunk(passages, room)
        whole = passages[: len(passages) - len(rest)]
        tokens = sum(passage.tokens for passage in whole) or estimate_tokens(material)
        # Half the output, so that a long answer still ends; a third of the input, so stages end.
        words = min(ask.words, int(min(output / 2, tokens / 3) * _WORDS_PER_TOKEN))
        ask = replace(
            ask, words=max(words >> ask.brevity, _MIN_WORDS), headings=ask.headings and not rest
        )
        self._sent_tokens = int(prompt + tokens * self._density + output)
        return ModelRequest(ask.system, [UserMessage(ask.about(material))], (), output), rest


def _chars(passages: Sequence[Passage]) -> int:
    return sum(len(passage.text) for passage in passages)
