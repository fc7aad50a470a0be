import pytest
import trio

from tests.models.setting import Flaky, ask
from turnkeeper.errors import ModelError
from turnkeeper.models.fallback import call_with_fallback


async def answer(*chain, **options):
    return (await call_with_fallback(chain, ask, **options)).text


@pytest.mark.parametrize(
    "kind", ["rate_limit", "overloaded", "server_error", "timeout", "unreachable", "empty_reply"]
)
async def test_a_passing_fault_is_retried_after_a_growing_wait(autojump_clock, kind):
    model = Flaky("a", ModelError(kind, "No."), ModelError(kind, "No."))
    assert await answer(model, Flaky("b")) == "a"
    first, second, third = model.called_at
    assert 0.25 <= second - first <= 0.75
    assert 0.5 <= third - second <= 1.5


async def test_after_three_attempts_the_next_model_answers_for_that_call_only(autojump_clock):
    error = ModelError("overloaded", "Busy.")
    first, second, told = Flaky("a", error, error, error), Flaky("b"), []
    assert await answer(first, second, on_fallback=lambda *args: told.append(args)) == "b"
    assert told == [(first, error)]
    assert await answer(first, second) == "a"


@pytest.mark.parametrize(
    "error",
    [
        *(
            ModelError(kind, "No.")
            for kind in ("auth", "billing", "model_not_found", "bad_request")
        ),
        ModelError("rate_limit", "Too large for any minute.", waiting_helps=False),
        ModelError("rate_limit", "Later.", retry_after_seconds=30),
    ],
)
async def test_what_waiting_will_not_mend_moves_on_at_once(autojump_clock, error):
    assert await answer(Flaky("a", error), Flaky("b")) == "b"
    assert trio.current_time() == 0


async def test_the_last_model_can_be_waited_for_longer_but_not_for_ever(autojump_clock):
    model = Flaky("a", ModelError("rate_limit", "Later.", retry_after_seconds=30))
    assert await answer(model, last_patience_seconds=60) == "a"
    assert 30 <= model.called_at[1] < 31
    with pytest.raises(ModelError, match="own/a: Tomorrow"):
        await answer(Flaky("a", ModelError("rate_limit", "Tomorrow.", retry_after_seconds=9999)))


async def test_patience_with_retry_after_is_for_all_attempts_together(autojump_clock):
    later = ModelError("rate_limit", "Later.", retry_after_seconds=8)
    assert await answer(Flaky("a", later, later), Flaky("b")) == "b"
    assert 8 <= trio.current_time() < 9


@pytest.mark.parametrize(("limit", "window"), [(4096, 4096), (9000, 8000), (None, 8000)])
async def test_an_overflow_is_raised_at_once_and_corrects_the_window(autojump_clock, limit, window):
    overflow = ModelError("overflow", "Too long.", limit_tokens=limit)
    first, second = Flaky("a", ModelError("timeout", "Slow."), overflow), Flaky("b")
    with pytest.raises(ModelError) as caught:
        await answer(first, second)
    assert caught.value is overflow
    assert (first.info.context_window, second.called_at) == (window, [])


async def test_a_failed_chain_names_each_model_and_cause():
    chain = Flaky("a", ModelError("auth", "Bad key.")), Flaky("b", ModelError("billing", "Broke."))
    with pytest.raises(ModelError, match=r"own/a: Bad key.*own/b: Broke") as caught:
        await answer(*chain)
    assert caught.value.kind == "auth"


async def test_other_exceptions_pass_untouched(autojump_clock):
    with pytest.raises(KeyError):
        await answer(Flaky("a", ModelError("timeout", "Slow."), KeyError()), Flaky("b"))


async def test_nothing_starts_after_an_abort_during_a_back_off(autojump_clock):
    first, second = Flaky("a", ModelError("overloaded", "Busy.")), Flaky("b")
    with trio.move_on_after(0.1) as scope:
        await answer(first, second)
    assert scope.cancelled_caught
    assert (len(first.called_at), second.called_at) == (1, [])


async def test_an_abort_that_meets_a_failure_wins_over_the_next_model():
    tried = []

    async def attempt(model):
        tried.append(model.info.id)
        scope.cancel()
        raise ModelError("auth", "No.")

    with trio.CancelScope() as scope:
        await call_with_fallback([Flaky("a"), Flaky("b")], attempt)
    assert (scope.cancelled_caught, tried) == (True, ["a"])
