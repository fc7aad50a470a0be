import re

import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.compaction.conversations import (
    WITH_HEADINGS,
    FakeModel,
    after,
    calls,
    chat,
    context_of,
    conversations,
    entries_of,
    job_for,
    pairs_are_whole,
    prose,
    reply,
    result,
    size_of,
    user,
)
from turnkeeper.compaction.budget import total_tokens
from turnkeeper.compaction.compact import NothingToCompactError, compact
from turnkeeper.compaction.fit import fit_results
from turnkeeper.errors import CompactionError
from turnkeeper.transcript.messages import AssistantMessage, ToolResultMessage


def request_tokens(job, summary):
    messages = fit_results(after(job.context, summary).messages, job.budget)
    return job.overhead_tokens + total_tokens(messages)


async def test_older_turns_are_summarised_and_the_newest_stay():
    model = FakeModel("They went through some questions.")
    job = job_for(chat(32), model)

    summary = await compact(job)

    kept = after(job.context, summary).recent
    assert kept == job.context.recent[-len(kept) :]
    assert kept[0].text.startswith("question 18.")
    assert "answer 17." in model.read
    assert "question 18." not in model.read
    assert summary.text == "They went through some questions."
    assert summary.tokens_after == pytest.approx(request_tokens(job, summary), abs=2)
    assert not summary.from_hook


async def test_manual_compaction_keeps_nothing_and_summarises_the_newest_turn_too():
    model = FakeModel()
    summary = await compact(job_for(chat(3), model, reason="manual"))
    assert summary.first_kept_entry_id is None
    assert "answer 2." in model.read


async def test_an_earlier_summary_is_distilled_again_and_not_repeated():
    job = job_for(chat(32), FakeModel("The boiler was serviced."))
    context = after(job.context, await compact(job)).extended(entries_of(chat(18)))
    model = FakeModel("The house is in order.")

    summary = await compact(job_for(context, model))

    assert "The boiler was serviced." in model.read
    assert "boiler" not in summary.text


async def test_a_tiny_model_that_only_repeats_its_summary_is_asked_about_the_new_turns_alone():
    model = FakeModel("The boiler was serviced.", "The boiler was serviced.", "Bins.", window=2048)
    job = job_for(chat(4), model, reason="manual")
    context = after(job.context, await compact(job)).extended(entries_of(chat(4)))

    summary = await compact(job_for(context, model, reason="manual"))

    assert summary.text.startswith("The boiler was serviced.\n\nBins.")
    assert "boiler" not in model.requests[-1].messages[0].text


async def test_a_second_manual_compaction_has_nothing_to_do():
    job = job_for(chat(3), FakeModel(), reason="manual")
    context, model = after(job.context, await compact(job)), FakeModel()
    with pytest.raises(NothingToCompactError):
        await compact(job_for(context, model, reason="manual"))
    assert not model.requests


async def test_a_summary_from_a_larger_window_is_distilled_for_a_smaller_one():
    job = job_for(
        chat(100), FakeModel(prose(3000), window=200_000), window=200_000, reason="manual"
    )
    context = after(job.context, await compact(job)).extended(entries_of([user("And now?")]))
    job = job_for(context, FakeModel(window=2048), window=2048, reason="overflow", mid_turn=True)

    summary = await compact(job)

    assert request_tokens(job, summary) <= job.budget.trigger_tokens
    assert after(context, summary).recent == [user("And now?")]


async def test_a_summary_that_is_no_smaller_is_refused():
    with pytest.raises(CompactionError, match="no smaller"):
        await compact(job_for(chat(3), FakeModel(prose(700)), reason="manual"))


async def test_a_summary_that_leaves_the_context_over_the_trigger_is_refused():
    job = job_for(chat(100), FakeModel(prose(4000), window=200_000))
    with pytest.raises(CompactionError, match="there is room for"):
        await compact(job)


async def test_a_long_summary_is_summarised_again_and_never_cut_short():
    model = FakeModel(prose(4000) + "the end", "Short.", window=200_000)
    summary = await compact(job_for(chat(100), model))
    assert summary.text == "Short."
    assert "the end" in model.requests[1].messages[0].text


async def test_a_long_summary_that_fits_stands_if_it_cannot_be_shortened():
    model = FakeModel(prose(2500), RuntimeError("down"), window=200_000)
    assert (await compact(job_for(chat(100), model))).text == prose(2500).strip()


async def test_the_result_fits_by_the_providers_count_when_that_is_higher():
    context = context_of(chat(12))
    job = job_for(context, FakeModel(), tokens_before=3 * total_tokens(context.messages))
    summary = await compact(job)
    assert 3 * request_tokens(job, summary) <= job.budget.keep_tokens + 100


async def test_a_count_that_no_text_explains_still_gets_a_summary():
    job = job_for(chat(4, tokens=10), FakeModel(), window=100_000, tokens_before=90_000)
    assert (await compact(job)).tokens_after < 1000


async def test_a_huge_tool_result_is_shortened_with_a_marker_for_the_summariser():
    model = FakeModel()
    messages = [user("Read it."), calls("a"), result("a", prose(25_000)), reply("Done."), *chat(2)]
    await compact(job_for(messages, model, reason="manual"))
    assert len(model.requests) == 1
    assert "characters left out" in model.read


async def test_a_message_larger_than_the_window_is_read_whole_and_its_turn_goes_on():
    words = [f"w{number}z" for number in range(5000)]
    model = FakeModel(window=2048)
    messages = [user(" ".join(words) + " Which word is first?")]
    job = job_for(messages, model, window=2048, reason="overflow", mid_turn=True)

    summary = await compact(job)

    assert set(words) <= set(model.read.split())
    assert summary.first_kept_entry_id is None
    assert "still to be answered" in summary.text
    assert summary.text.endswith("Which word is first?")


async def test_other_tasks_run_while_a_huge_context_is_read():
    ticks = 0

    async def tick():
        nonlocal ticks
        while not model.requests:
            ticks += 1
            await trio.lowlevel.checkpoint()

    model = FakeModel(window=1_000_000)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(tick)
        await compact(job_for(chat(1000), model))
    assert ticks > 30


WORD = re.compile(r"[w語]\d+z")


@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    messages=conversations(),
    window=st.sampled_from([2048, 4096, 8192]),
    summariser_window=st.sampled_from([1024, 4096, 32_000]),
    reason=st.sampled_from(["manual", "threshold", "overflow", "bytes"]),
    keep=st.none() | st.integers(0, 5000),
    mode=st.sampled_from(["default", "safeguard"]),
    overhead=st.integers(0, 900),
    density=st.sampled_from([1, 1, 1.5]),
    mid_turn=st.booleans(),
)
def test_a_compaction_keeps_its_promises_or_refuses(
    messages, window, summariser_window, reason, keep, mode, overhead, density, mid_turn
):
    model = FakeModel(WITH_HEADINGS, window=summariser_window)
    context = context_of(messages)
    before = overhead + total_tokens(context.messages)
    job = job_for(
        context,
        model,
        window=window,
        reason=reason,
        config={"keep_recent_tokens": keep, "mode": mode},
        overhead_tokens=overhead,
        tokens_before=int(before * density),
        mid_turn=mid_turn,
        recall_tool="history_search",
    )
    try:
        summary = trio.run(compact, job)
    except CompactionError:
        return

    assert all(size_of(request) <= summariser_window for request in model.requests)
    new = after(context, summary)
    leaving = context.recent[: len(context.recent) - len(new.recent)]
    assert [*leaving, *new.recent] == context.recent
    assert pairs_are_whole(leaving)
    assert pairs_are_whole(new.recent)
    read = set(WORD.findall(model.read))
    for whole, shown in zip(leaving, fit_results(leaving, job.budget), strict=True):
        assert shown is whole or isinstance(whole, ToolResultMessage)
        assert set(WORD.findall(shown.text)) <= read
    assert overhead + total_tokens(new.messages) < before
    if reason != "manual":
        assert request_tokens(job, summary) * density <= job.budget.trigger_tokens + 2
    if mid_turn and not isinstance(context.recent[-1], AssistantMessage):
        assert not isinstance(new.messages[-1], AssistantMessage)


async def test_a_long_conversation_on_a_tiny_window_stays_under_the_trigger():
    context, model = context_of([]), FakeModel(prose(120), window=2048)
    compactions = 0
    for turn in range(150):
        asked = user(f"Ship ZX-{turn:04}-Q to db{turn}.example.test. {prose(turn % 7 * 40)}")
        context = context.extended(entries_of([asked, reply(prose(turn % 5 * 60 + 1))]))
        job = job_for(
            context, model, window=2048, overhead_tokens=300, recall_tool="history_search"
        )
        if job.budget.needs_compaction(job.tokens_before):
            summary = await compact(job)
            assert request_tokens(job, summary) <= job.budget.trigger_tokens
            context, compactions = after(context, summary), compactions + 1
    assert 20 < compactions < 70
