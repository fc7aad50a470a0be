import pytest
import trio

from tests.models.setting import Flaky, ask, failure
from turnkeeper.errors import ModelError
from turnkeeper.models.fallback import call_with_fallback
from turnkeeper.models.health import GuardedModel, ModelHealth


def chain_of(*models):
    def guarded(model):
        health = ModelHealth(model, trio.lowlevel.spawn_system_task)
        return GuardedModel(model, health, on_answer=lambda: None)

    return list(map(guarded, models))


@pytest.mark.parametrize("kind", ["rate_limit", "overloaded"])
async def test_one_refusal_holds_back_two_hundred_sessions_and_all_end_well(autojump_clock, kind):
    model = Flaky("a", ModelError(kind, "Later.", retry_after_seconds=2))
    chain, replies = chain_of(model), []

    async def session(delay):
        await trio.sleep(delay)
        replies.append((await call_with_fallback(chain, ask)).text)

    async with trio.open_nursery() as nursery:
        for number in range(200):
            nursery.start_soon(session, number / 200)
    assert replies == ["a"] * 200
    assert len(model.called_at) == 201
    assert 2 <= min(model.called_at[1:]) <= max(model.called_at) < 3


async def test_during_a_long_pause_sessions_fall_back_with_no_request(autojump_clock):
    model = Flaky("a", ModelError("rate_limit", "Later.", retry_after_seconds=86_400))
    chain = chain_of(model, Flaky("b"))
    assert [(await call_with_fallback(chain, ask)).text for _ in range(3)] == ["b"] * 3
    assert len(model.called_at) == 1
    await trio.sleep(300)
    assert (await call_with_fallback(chain, ask)).text == "a"


async def test_one_sessions_oversized_request_pauses_nobody(autojump_clock):
    (model,) = chain_of(Flaky("a", ModelError("rate_limit", "Too large.", waiting_helps=False)))
    await failure(model)
    await ask(model)
    assert trio.current_time() == 0
