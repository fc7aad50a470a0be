"""Who gets the next slot, and what a turn gives up while a tool is slow."""

import psutil
import pytest
import trio

import turnkeeper
from tests.world import defaults, path_of, say, texts
from turnkeeper import Inbound, Request
from turnkeeper.testing import call

ONE = defaults(maxConcurrent=1)


def asked(world):
    return [request.messages[-1].text for request in world.model.requests]


async def submit(runtime, text, **options):
    run = await runtime.session(text).submit(Request(text=text, **options))
    await trio.sleep(0.1)
    return run


@pytest.mark.parametrize(
    "principal",
    [
        lambda name: {"sender": turnkeeper.Sender(name)},
        lambda name: {"route": Inbound("slack", peer=name)},
        lambda name: {} if name == "a" else {"sender": turnkeeper.Sender(name)},
    ],
    ids=["senders", "chats", "the operator"],
)
async def test_principals_take_turns(world, principal):
    world.model.seconds = 10
    async with world.open(ONE) as runtime:
        names = ["a0", "a1", "a2", "a3", "b0", "b1", "c0"]
        for run in [await submit(runtime, name, **principal(name[0])) for name in names]:
            await run.reply()
    assert asked(world) == ["a0", "a1", "b0", "c0", "a2", "b1", "a3"]


@pytest.mark.parametrize("origin", ["cron", "heartbeat"])
async def test_people_go_before_jobs(world, origin):
    world.model.seconds = 10
    async with world.open(ONE) as runtime:
        runs = [await submit(runtime, f"job{n}", origin=origin) for n in range(3)]
        for run in [*runs, await submit(runtime, "ada")]:
            await run.reply()
    assert asked(world) == ["job0", "ada", "job1", "job2"]


async def test_aborts_of_holders_and_of_waiters_lose_no_slot(world):
    world.model.seconds = 10
    async with world.open(ONE) as runtime:
        runs = [await submit(runtime, name) for name in "abcd"]
        async with trio.open_nursery() as nursery:
            for run in runs[:3]:
                nursery.start_soon(run.abort)
        assert (await runs[3].reply()).text
        assert runtime.activity().turns == 0


async def test_tools_may_await_other_sessions_though_they_outnumber_the_slots(world):
    async def research(context: turnkeeper.ToolContext) -> str:
        """Ask another session."""
        return await say(runtime.session(f"helper:{context.run_id}"), "Look it up")

    in_flight = most = 0

    async def line(request):
        nonlocal in_flight, most
        most = max(most, in_flight := in_flight + 1)
        await trio.sleep(1)
        in_flight -= 1
        return call("research") if request.messages[-1].text == "Go" else "Found it."

    world.model.otherwise = line
    async with world.open(defaults(maxConcurrent=2), tools=[research]) as runtime:
        runs = [await runtime.session(f"u{n}").send("Go") for n in range(8)]
        assert [(await run.reply()).text for run in runs] == ["Found it."] * 8
        assert (await texts(runtime.session("u7")))[2] == "Found it."
    assert most == 2


@pytest.mark.files
async def test_a_slow_tool_holds_no_slot_lock_or_file_and_misses_no_other_writer(world):
    async def slow() -> str:
        """Take a minute."""
        await trio.sleep(60)
        return "Done."

    world.model.script.append(call("slow"))
    async with world.open(tools=[slow]) as runtime:
        run = await (session := runtime.session()).send("Go")
        await trio.sleep(1)
        path = await path_of(session)
        assert (runtime.activity().turns, world.locks()) == (0, [])
        assert not [f for f in psutil.Process().open_files() if f.path.startswith(str(path))]
        await session.add_context("note", "Meanwhile.")
        await run.reply()
    assert {"Done.", "Meanwhile."} <= set(world.sent())
