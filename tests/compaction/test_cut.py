import pytest

from tests.compaction.conversations import calls, chat, job_for, prose, reply, result, user
from turnkeeper.compaction.budget import total_tokens
from turnkeeper.compaction.cut import plan_cut
from turnkeeper.compaction.job import NothingToCompactError
from turnkeeper.errors import CompactionError


def test_calls_and_their_results_are_all_kept_or_all_summarised_at_every_budget():
    step = [calls("a", "b"), result("a", prose(30)), result("b", prose(30))]
    messages = [*chat(2), user("Look both up."), *step, reply("Done."), *chat(1, tokens=10)]
    outcomes = set()
    for keep in range(400):
        cut = plan_cut(job_for(messages, reason="manual", config={"keep_recent_tokens": keep}))
        assert total_tokens(cut.kept) <= keep
        outcomes.add(sum(message in cut.kept for message in step))
    assert outcomes == {0, 3}


def test_a_turn_that_is_longer_than_the_tail_is_split():
    steps = [each for n in range(30) for each in (calls(f"c{n}"), result(f"c{n}", prose(200)))]
    cut = plan_cut(job_for([user("Check them all."), *steps], mid_turn=True))
    assert cut.leaving[0].text == "Check them all."
    assert cut.kept[0].tool_calls


@pytest.mark.parametrize("step", [[user(prose(500))], [calls("a"), result("a", prose(500))]])
def test_what_a_turn_must_answer_is_kept_though_it_is_over_the_keep_budget(step):
    job = job_for([*chat(30), user("Go."), *step], mid_turn=True, config={"keep_recent_tokens": 9})
    assert plan_cut(job).kept == step


def test_a_call_whose_result_may_still_come_is_never_summarised():
    job = job_for([*chat(3), user("Go."), calls("a", "b"), result("a", "ok")], reason="manual")
    assert plan_cut(job).kept[0] == calls("a", "b")


def test_an_aborted_call_holds_nothing_back():
    job = job_for([*chat(3), user("Go."), calls("a", stop_reason="aborted")], reason="manual")
    assert not plan_cut(job).kept


def test_a_kept_result_counts_at_the_size_that_it_is_sent_at():
    messages = [*chat(10), user("Read it."), calls("a"), result("a", prose(3 * 8192))]
    cut = plan_cut(job_for(messages, reason="overflow", mid_turn=True))
    assert "left out" in cut.kept[-1].text
    assert cut.fixed_tokens < 8192 // 2


def test_a_count_of_the_shortened_request_scales_the_estimates():
    messages = [*chat(10), user("Read it."), calls("a"), result("a", prose(3 * 8192)), reply("Ok.")]
    assert plan_cut(job_for(messages, tokens_before=9000)).scale == pytest.approx(2, abs=0.1)


def test_chinese_counts_at_its_real_weight():
    messages = [each for _ in range(10) for each in (user("語" * 1000), reply("好"))]
    assert sum(len(message.text) for message in plan_cut(job_for(messages)).kept) < 5000


def test_a_large_file_is_compacted_though_its_context_is_short():
    cut = plan_cut(job_for(chat(4), window=200_000, reason="bytes"))
    assert (len(cut.leaving), len(cut.kept)) == (4, 4)


def test_safeguard_keeps_the_history_within_its_share_of_the_window():
    cut = plan_cut(job_for(chat(32), config={"mode": "safeguard", "max_history_share": 0.2}))
    assert cut.kept
    assert cut.fixed_tokens + cut.target_tokens <= 8192 * 0.2


@pytest.mark.parametrize(
    "job",
    [
        job_for([], reason="manual"),
        job_for([user("hi"), reply("Hello.")], reason="manual"),
        job_for(chat(3), reason="manual", config={"keep_recent_tokens": 3000}),
        job_for([user("hi")], reason="overflow", mid_turn=True, tokens_before=8193),
        job_for([user(prose(7000))], mid_turn=True),
    ],
    ids=["empty", "shorter than any summary", "all is kept", "first message", "one that fits"],
)
def test_there_may_be_nothing_to_compact(job):
    with pytest.raises(NothingToCompactError):
        plan_cut(job)


@pytest.mark.parametrize("overhead", [6200, 9000])
def test_a_system_prompt_that_leaves_no_room_is_named(overhead):
    with pytest.raises(CompactionError, match=f"system prompt and tools take about {overhead}"):
        plan_cut(job_for(chat(10), overhead_tokens=overhead))
