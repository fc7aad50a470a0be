import asyncio
from contextlib import suppress

import anyio
import pytest

from turnkeeper.testing import ScriptedModel, call, simulate


async def sleeps():
    await asyncio.sleep(0.01)


async def yields():
    await asyncio.sleep(0)


async def hides_it():
    with suppress(Exception):
        await asyncio.to_thread(print)


async def wants_the_loop():
    asyncio.get_running_loop()


async def only_looks():
    with suppress(RuntimeError):
        asyncio.get_running_loop()
    await anyio.sleep(1)
    return "ran"


def has_its_own_loop():
    return asyncio.run(asyncio.sleep(0.001, "ran"))


def reply_with(function):
    async def test(simulation):
        model = ScriptedModel(call(function.__name__))
        async with simulation.open_runtime(models=[model], tools=[function]) as runtime:
            return (await (await runtime.session().send("Go")).reply()).text

    return simulate(test)


@pytest.mark.parametrize("function", [sleeps, yields, hides_it, wants_the_loop])
def test_a_tool_that_needs_asyncio_fails_the_test(function):
    with pytest.raises(AssertionError, match="used asyncio"):
        reply_with(function)


@pytest.mark.parametrize("function", [only_looks, has_its_own_loop])
def test_a_tool_that_can_run_does(function):
    assert reply_with(function) == "re: ran"
