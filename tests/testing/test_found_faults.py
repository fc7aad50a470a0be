"""Faults that chaos runs found. A seed's meaning shifts with the code, so each is spelt out."""

from contextlib import suppress
from functools import partial, wraps

import trio

from turnkeeper import TurnkeeperError
from turnkeeper.testing import ScriptedModel, simulate


def simulated(test):
    @wraps(test, assigned=["__name__"])
    def run(**arguments):
        for seed in range(4):
            simulate(partial(test, **arguments), seed=seed)

    del run.__wrapped__
    return run


def when(simulation, action, ending, do, skip=0):
    """Call `do` before a step of this kind on a path with this ending."""

    def watch(step):
        nonlocal skip
        if step.action == action and step.path.endswith(ending) and (skip := skip - 1) < 0:
            simulation.watchers.remove(watch)
            do(step)

    simulation.watchers.append(watch)


def kill_at(simulation, action, ending, skip=0):
    when(simulation, action, ending, partial(simulation.strike, "kill"), skip)


def opened(simulation, *script, **options):
    return simulation.open_runtime(models=[ScriptedModel(*script)], **options)


def durable(simulation):
    files = simulation.files.under(simulation.state_dir, durable=True)
    return b"".join(data for path, data in files.items() if ".jsonl" in path)


@simulated
async def test_a_folder_whose_maker_died_before_syncing_it_is_synced_before_use(simulation):
    async with opened(simulation) as runtime:
        kill_at(simulation, "sync", "/agents/main")
        await runtime.session().send("one")
        await trio.sleep_forever()
    async with opened(simulation) as runtime:
        await (await runtime.session().send("two")).reply()
        assert b"re: two" in durable(simulation)


@simulated
async def test_a_message_stored_by_an_abort_that_never_committed_is_not_taken_as_answered(
    simulation,
):
    async with opened(simulation) as runtime:
        session = runtime.session()
        await (await session.send("zero")).reply()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(session.send, "one", respond=False))
            await trio.lowlevel.checkpoint()
            nursery.start_soon(partial(session.send, "two", idempotency_key="two"))
            await trio.lowlevel.checkpoint()
            kill_at(simulation, "sync", ".jsonl")
            nursery.start_soon(session.abort)
        await trio.sleep_forever()
    async with opened(simulation) as runtime:
        assert (await (await runtime.find_run("two")).reply()).text == "re: two"


@simulated
async def test_an_actor_that_crashes_as_the_runtime_stops_raises_nothing_to_the_program(simulation):
    async def hang(request):
        await trio.sleep_forever()

    def crash(row):
        scope.cancel()
        raise ZeroDivisionError

    with trio.CancelScope() as scope:
        async with opened(simulation, hang) as runtime:
            await runtime.session("a").send("one")
            await trio.sleep(1)
            with suppress(TurnkeeperError):
                await runtime.session("a").delete(check=crash)
    assert scope.cancel_called
