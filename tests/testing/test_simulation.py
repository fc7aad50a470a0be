import random
import re
from pathlib import Path

import pytest
import trio

from turnkeeper.testing import ScriptedModel, call, simulate

MANUAL = Path(__file__).parents[2] / "docs/testing.md"


@pytest.mark.parametrize("example", re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S))
def test_the_manuals_examples_pass(example):
    names = {}
    exec(example, names)
    (test,) = [value for name, value in names.items() if name.startswith("test_")]
    test()


def test_a_seed_fixes_the_order_of_tasks_and_every_random_choice():
    async def test(simulation):
        order = []

        async def arrive(number):
            order.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(arrive, number)
        return [order, random.random(), simulation.random.random(), simulation.clock.new_id()]

    state = random.getstate()
    first, again, other = (simulate(test, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert all(ours != theirs for ours, theirs in zip(first, other, strict=True))
    assert random.getstate() == state


def test_a_tool_that_is_not_async_does_not_time_out():
    def add(a: int, b: int) -> int:
        return a + b

    async def test(simulation):
        model = ScriptedModel(call("add", a=1, b=2))
        async with simulation.open_runtime(models=[model], tools=[add]) as runtime:
            return (await (await runtime.session().send("sum")).reply()).text

    assert simulate(test) == "re: 3"
    assert not Path("/simulated").exists()


@pytest.mark.parametrize("death", ["kill", "cut_power"])
def test_a_runtime_that_unwinds_after_its_death_writes_nothing(death):
    async def test(simulation):
        async with simulation.open_runtime(models=[ScriptedModel(seconds=5)]) as runtime:
            run = await runtime.session().send("hello")
            await trio.sleep(0.5)
            getattr(simulation, death)()
            left = simulation.files.under("/")
            await run.reply()
            pytest.fail("a dead runtime replied")
        assert simulation.files.under("/") == left

    simulate(test)


def test_a_failure_names_its_seed_even_after_a_kill():
    async def test(simulation):
        async with simulation.open_runtime(models=[ScriptedModel()]):
            simulation.kill()
            raise AssertionError("the test's own")

    with pytest.raises(AssertionError, match="seed was 7"):
        simulate(test, seed=7)


def test_a_death_during_the_start_is_raised_and_a_fault_ends_with_its_runtime():
    async def test(simulation):
        simulation.inject("kill", after_steps=3)
        with pytest.raises(ProcessLookupError):
            async with simulation.open_runtime(models=[ScriptedModel()]):
                pass
        async with simulation.open_runtime(models=[ScriptedModel()]):
            simulation.inject("kill", after_steps=20)
        async with simulation.open_runtime(models=[ScriptedModel()]) as runtime:
            return (await (await runtime.session().send("hi")).reply()).text

    assert simulate(test) == "re: hi"


def test_an_unknown_fault_is_refused_with_the_known_ones():
    async def test(simulation):
        simulation.inject("flood")

    with pytest.raises(ValueError, match="kill, power-cut, disk-full, io-error"):
        simulate(test)
