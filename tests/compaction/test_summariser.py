import pytest
import trio

from tests.compaction.conversations import (
    WITH_HEADINGS,
    FakeModel,
    chat,
    cut_off,
    job_for,
    never,
    prose,
    reply,
    size_of,
    text_of,
    user,
)
from turnkeeper.compaction.compact import compact
from turnkeeper.compaction.summariser import MAX_OVERFLOWS
from turnkeeper.config.schema import QualityGuard
from turnkeeper.errors import CompactionError, ModelError

SAFEGUARD = {"mode": "safeguard"}


def manual(turns, *models, **fields):
    return job_for(chat(turns), *models, window=400_000, reason="manual", **fields)


def has_read_all(turns, read):
    return all(f"question {n}." in read and f"answer {n}." in read for n in range(turns))


async def test_each_request_with_its_output_fits_the_summariser():
    model = FakeModel(window=32_000)
    await compact(manual(1400, model))
    assert len(model.requests) > 10
    assert all(size_of(request) <= 32_000 for request in model.requests)
    assert has_read_all(1400, model.read)


async def test_chinese_is_chunked_at_its_real_weight():
    model = FakeModel(window=4096)
    await compact(job_for([user("語" * 10_000), reply("好")], model, reason="manual"))
    assert model.read.count("語") == 10_000
    assert all(text_of(request).count("語") * 0.6 < 3072 for request in model.requests)


async def test_notes_that_do_not_fit_one_request_are_merged_in_stages():
    def note(request):
        return f"note{len(model.requests)}x {prose(200)}"

    model = FakeModel(note, window=2048)
    summary = await compact(manual(150, model))

    last = len(model.requests)
    assert summary.text.startswith(f"note{last}x")
    assert all(f"note{number}x" in model.read for number in range(1, last))
    assert "note1x" not in text_of(model.requests[-1])


async def test_notes_that_do_not_shrink_end_the_compaction():
    model = FakeModel(prose(1500), window=2048)
    with pytest.raises(CompactionError, match="no smaller"):
        await compact(manual(15, model))
    assert len(model.requests) <= 4


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([ModelError("auth", "No key for fake.")], "No key for fake"),
        ([RuntimeError("bug")], "bug"),
        ([" \n"], "empty"),
        (["NO_REPLY"], "empty"),
        (["<think>Let me see.</think>"], "empty"),
        (["<summary></summary>"], "empty"),
        ([cut_off()], "cut off"),
        (["Fine.", ModelError("bad_request", "Refused."), "Fine."], "Refused"),
    ],
)
async def test_a_summary_that_fails_in_any_part_is_an_error(answers, cause, autojump_clock):
    with pytest.raises(CompactionError, match=cause):
        await compact(manual(15, FakeModel(*answers, window=2048)))


async def test_a_summary_that_is_cut_off_is_asked_for_again_more_briefly():
    model = FakeModel(cut_off(), cut_off(), "They talked.")
    assert (await compact(manual(10, model))).text.startswith("They talked.")
    assert len({text_of(request) for request in model.requests}) == 3


async def test_reasoning_is_not_part_of_the_summary():
    model = FakeModel("<think>Let me see.</think>\n<summary>They talked.</summary>")
    assert (await compact(job_for(chat(32), model))).text == "They talked."


async def test_a_smaller_fallback_gets_smaller_chunks_and_the_failed_model_is_left_alone():
    primary = FakeModel(ModelError("billing", "No credit."), window=200_000)
    fallback = FakeModel(window=2048, name="small", max_output_tokens=100)
    await compact(manual(40, primary, fallback))
    assert len(primary.requests) == 1
    assert all(size_of(request) <= 2048 for request in fallback.requests)
    assert all(request.max_output_tokens == 100 for request in fallback.requests)
    assert has_read_all(40, fallback.read)


@pytest.mark.parametrize("named_limit", [None, 3000])
async def test_a_summariser_that_overflows_gets_smaller_chunks(named_limit):
    accepted = []

    def answer(request):
        if size_of(request) > 3000:
            return ModelError("overflow", "Too long.", limit_tokens=named_limit)
        accepted.append(text_of(request))
        return "They talked."

    await compact(manual(100, FakeModel(answer, window=200_000)))
    assert has_read_all(100, "".join(accepted))


async def test_a_summariser_that_always_overflows_is_given_up_on():
    model = FakeModel(ModelError("overflow", "Too long."), window=200_000)
    with pytest.raises(CompactionError, match="Too long"):
        await compact(manual(500, model))
    assert len(model.requests) == MAX_OVERFLOWS + 1


async def test_instructions_that_fill_the_window_are_an_error_and_no_call():
    model = FakeModel(window=2048)
    with pytest.raises(CompactionError, match="too few for the instructions"):
        await compact(manual(5, model, focus=prose(2000)))
    assert not model.requests


async def test_the_time_out_is_for_each_request(autojump_clock):
    async def slow(request):
        await trio.sleep(60)
        return "They talked."

    await compact(manual(30, FakeModel(slow, window=2048)))
    assert trio.current_time() >= 6 * 60


async def test_a_summariser_that_never_answers_is_cancelled_at_the_deadline(autojump_clock):
    with pytest.raises(CompactionError, match="No answer within 180 s"):
        await compact(manual(5, FakeModel(never)))
    assert trio.current_time() == 180


async def test_the_next_model_gets_a_fresh_deadline(autojump_clock):
    async def slow(request):
        await trio.sleep(170)
        return "They talked."

    await compact(manual(5, FakeModel(never), FakeModel(slow)))
    assert trio.current_time() == 350


@pytest.mark.parametrize(
    "answer", [never, ModelError("overloaded", "Busy.", retry_after_seconds=5)]
)
async def test_an_abort_during_a_call_or_a_back_off_ends_it_all(answer, autojump_clock):
    primary, fallback = FakeModel(answer), FakeModel()
    with trio.move_on_after(1) as abort:
        await compact(manual(5, primary, fallback))
    assert abort.cancelled_caught
    assert (len(primary.requests), len(fallback.requests)) == (1, 0)


async def test_a_summary_that_arrives_after_an_abort_is_not_returned():
    def late(request):
        abort.cancel()
        return "They talked."

    with trio.CancelScope() as abort:
        await compact(manual(5, FakeModel(late)))
    assert abort.cancelled_caught


async def test_every_request_has_the_language_the_focus_and_the_custom_instructions():
    model = FakeModel(window=2048)
    await compact(manual(15, model, focus="the API", config={"custom_instructions": "Be dry."}))
    for request in model.requests:
        assert all(part in text_of(request) for part in ("language", "the API", "Be dry."))


@pytest.mark.parametrize(
    ("policy", "built_in", "custom"), [("strict", 1, 0), ("off", 0, 0), ("custom", 0, 1)]
)
async def test_the_identifier_policy_chooses_the_instruction(policy, built_in, custom):
    model = FakeModel()
    config = {"identifier_policy": policy, "identifier_instructions": "Keep ticket ids."}
    await compact(manual(5, model, config=config))
    assert model.read.count("Copy identifiers") == built_in
    assert model.read.count("Keep ticket ids.") == custom


async def test_safeguard_asks_again_for_a_summary_without_its_headings():
    model = FakeModel("They talked.", WITH_HEADINGS)
    summary = await compact(manual(5, model, config=SAFEGUARD))
    assert summary.text.startswith(WITH_HEADINGS)
    assert summary.from_hook
    assert "rejected" in text_of(model.requests[1])


async def test_a_summary_that_fails_every_audit_is_an_error():
    model = FakeModel("\n".join(reversed(WITH_HEADINGS.splitlines())))
    with pytest.raises(CompactionError, match="failed its audit"):
        await compact(manual(5, model, config=SAFEGUARD))
    assert len(model.requests) == 2


async def test_only_the_final_summary_is_audited():
    def answer(request):
        return WITH_HEADINGS if "## Decisions" in text_of(request) else "Some notes."

    model = FakeModel(answer, window=2048)
    await compact(manual(15, model, config=SAFEGUARD))
    assert model.read.count("## Decisions") == 1


async def test_the_audit_can_be_switched_off():
    config = SAFEGUARD | {"quality_guard": QualityGuard(enabled=False)}
    assert (await compact(manual(5, FakeModel(), config=config))).text.startswith("They talked.")
