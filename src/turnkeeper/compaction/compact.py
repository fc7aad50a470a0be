"""One compaction: plan the cut, get a summary, and check what would be stored."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import trio

from turnkeeper.compaction import carry
from turnkeeper.compaction.chunks import Passage, passages_of
from turnkeeper.compaction.cut import Cut, plan_cut
from turnkeeper.compaction.fit import fit_results
from turnkeeper.compaction.identifiers import newest_first
from turnkeeper.compaction.job import Job, NothingToCompactError, Summary
from turnkeeper.compaction.pace import Pace, read_through
from turnkeeper.compaction.prompts import instructions_for
from turnkeeper.compaction.summariser import Summariser
from turnkeeper.errors import CompactionError
from turnkeeper.plugins.registry import CompactionRequest
from turnkeeper.transcript.tokens import estimate_tokens

__all__ = ["Job", "NothingToCompactError", "Summary", "compact"]

logger = logging.getLogger(__name__)

MAX_BODY_TOKENS = 4000
TINY_WINDOW_TOKENS = 2048
_BODY_SHARE = 0.6  # Of the summary's room. The rest is for what code adds.


async def compact(job: Job) -> Summary:
    """A summary of all that leaves the context. Raises `CompactionError` if there is none."""
    await read_through(job.context)
    cut = plan_cut(job)
    previous = carry.previous_summary(job, cut)
    request = CompactionRequest(
        session_key=job.session_key,
        reason=job.reason,
        messages=cut.leaving,
        previous_summary=previous or None,
        instructions=instructions_for(job.config, job.focus),
        identifier_policy=job.config.identifier_policy,
        identifier_instructions=job.config.identifier_instructions,
        max_tokens=min(int(min(cut.target_tokens, cut.max_tokens) * _BODY_SHARE), MAX_BODY_TOKENS),
        tokens_before=job.tokens_before,
        first_kept_entry_id=cut.first_kept_entry_id,
    )
    seconds = job.config.timeout_seconds
    body = await job.plugins.before_compaction(request, seconds)
    quoted = carry.request_to_carry(job, cut)
    identifiers = await _identifiers(job, cut, previous)
    assemble = partial(carry.assemble, job, cut, request=quoted, identifiers=identifiers)

    body = body or await job.plugins.ask_provider(job.config.provider, request, seconds)
    if body and (flaw := _flaw(cut, body, assemble(body))):
        logger.warning("A plugin's summary of %s was not used. %s", job.session_key, flaw)
        body = None
    from_hook = job.safeguard or body is not None
    body = body or await _write(job, cut, request, assemble)
    text = assemble(body)
    if flaw := _flaw(cut, body, text):
        raise CompactionError(flaw)
    await trio.lowlevel.checkpoint()  # An abort wins over a summary that arrived with it.
    tokens_after = math.floor((cut.fixed_tokens + estimate_tokens(text)) * cut.scale)
    details = {carry.REQUEST_KEY: quoted.text} if quoted else {}
    return Summary(
        text, cut.first_kept_entry_id, job.tokens_before, tokens_after, details, from_hook
    )


async def _write(
    job: Job, cut: Cut, request: CompactionRequest, assemble: Callable[[str], str]
) -> str:
    """The built-in summary. One that is too long is summarised again, and never cut short."""
    previous = request.previous_summary or ""
    earlier = [Passage("Summary of what came before", previous)] if previous else []
    passages = []
    pace = Pace()
    for passage in passages_of(fit_results(cut.leaving, job.budget)):
        passages.append(passage)
        if passage.tokens:  # It is remembered.
            await pace.rest()
    summariser = Summariser(job, request.instructions, cut.scale)
    body = await summariser.summarise([*earlier, *passages], request.max_tokens)
    if passages and body in previous and job.models[0].info.context_window <= TINY_WINDOW_TOKENS:
        # However it is asked, a tiny model copies a summary that it is shown, and adds nothing.
        with suppress(CompactionError):
            news = await summariser.summarise(passages, request.max_tokens // 2)
            body = body if news in body else f"{body}\n\n{news}"
    is_usable = not _flaw(cut, body, assemble(body))
    if is_usable and estimate_tokens(body) <= cut.target_tokens:
        return body
    try:
        shorter = await summariser.summarise([Passage("Notes", body)], request.max_tokens // 2)
    except CompactionError:
        if not is_usable:
            raise
        logger.debug("A long summary of %s could not be shortened", job.session_key, exc_info=True)
        return body
    return min(body, shorter, key=estimate_tokens)


def _flaw(cut: Cut, body: str, text: str) -> str | None:
    """Why `text`, which was assembled around `body`, may not be stored."""
    tokens = estimate_tokens(text)
    if tokens <= cut.max_tokens and estimate_tokens(body) < cut.replaced_tokens:
        return None
    if cut.max_tokens == cut.fitting_tokens and tokens < cut.replaced_tokens:
        return f"The summary takes about {tokens} tokens, and there is room for {cut.max_tokens}."
    return f"The summary is no smaller than the {cut.replaced_tokens} tokens that it would replace."


async def _identifiers(job: Job, cut: Cut, previous_summary: str) -> Mapping[str, int]:
    """Each with its tokens, newest first. They fill their budget whichever the summary keeps."""
    if not (budget := carry.identifier_tokens(job, cut)):
        return {}
    pace = Pace()
    found: dict[str, int] = {}
    for identifiers in newest_first(previous_summary, cut.leaving):
        found |= {each: estimate_tokens(f"{each} ") for each in identifiers}
        if len(found) > budget + MAX_BODY_TOKENS:  # None takes less than a token.
            break
        await pace.rest()
    return found
