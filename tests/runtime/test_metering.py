import pytest

import turnkeeper
from tests.world import MAIN, defaults, say, until
from turnkeeper import CompactionError, RunFailedError, events
from turnkeeper.config.schema import Prices
from turnkeeper.plugins.registry import RefuseCall
from turnkeeper.testing import ScriptedModel


def hooks(**functions):
    def plugin(api):
        for name, function in functions.items():
            api.on(name, function)

    return [plugin]


async def test_replies_flushes_and_summaries_are_each_reported_once(world):
    reports = []

    async def report(result):
        reports.append(result)

    world.model.info = turnkeeper.ModelInfo("test", "m", context_window=8192, prices=Prices(2, 4))
    async with world.open(plugins=hooks(after_model_call=report)) as runtime:
        while not world.of_type(events.CompactionStarted):
            await say(runtime.session(), "word " * 400, sender="u1")
        await until(lambda: world.of_type(events.CompactionEnded))
    assert len(reports) == len(world.model.requests)
    assert {each.purpose for each in reports} == {"reply", "flush", "summary"}
    assert {(each.session_key, each.sender.id, each.model) for each in reports} == {
        (MAIN, "u1", "test/m")
    }
    usage = reports[0].usage
    assert usage.cost.total == pytest.approx((usage.input * 2 + usage.output * 4) / 1e6)


@pytest.mark.parametrize("how", ["refuses", "breaks"])
async def test_a_hook_that_refuses_or_breaks_stops_any_call(world, how):
    spent = []

    async def guard(call):
        if spent:
            return RefuseCall("over budget") if how == "refuses" else 1 / 0
        return None

    async with world.open(plugins=hooks(before_model_call=guard)) as runtime:
        await say(runtime.session(), "word " * 2000)
        await say(runtime.session(), "thanks")
        spent.append(True)
        with pytest.raises(RunFailedError, match="refused") as raised:
            await say(runtime.session(), "more")
        with pytest.raises(CompactionError, match="refused"):
            await runtime.session().compact()
    assert (raised.value.kind, len(world.model.requests)) == ("refused", 2)


async def test_a_refused_model_gives_way_to_one_that_is_allowed(world):
    async def guard(call):
        return RefuseCall("too dear") if call.model == "test/scripted" else None

    config = defaults(model={"primary": "test/scripted", "fallbacks": ["test/cheap"]})
    models = [world.model, ScriptedModel(ref="test/cheap")]
    async with world.open(config, models=models, plugins=hooks(before_model_call=guard)) as runtime:
        assert (await (await runtime.session().send("hi")).reply()).model == "test/cheap"
