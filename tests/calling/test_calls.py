from functools import partial

import pytest
import trio

from turnkeeper import RefuseCall, ToolCall, ToolContext, UserMessage, tool
from turnkeeper.errors import DiskFullError
from turnkeeper.plugins.registry import load_plugins
from turnkeeper.testing import ScriptedModel, call
from turnkeeper.testing.clock import FakeClock
from turnkeeper.transcript.messages import ToolResultMessage
from turnkeeper.turn.loop import TurnHost, TurnSpec, run_turn
from turnkeeper.turn.progress import Progress


class Host(TurnHost):
    def __init__(self):
        self.stored, self.results, self.reports = [UserMessage("Go")], [], []

    def messages(self, model):
        return self.stored

    async def store(self, message):
        self.stored.append(message)
        if isinstance(message, ToolResultMessage):
            self.results.append((trio.current_time(), message.text))

    def on_tool_progress(self, call, progress):
        self.reports.append(progress)


async def run(tools, *script, host=None, **hooks):
    plugins = load_plugins([lambda api: [api.on(*each) for each in hooks.items()]])
    turn = TurnSpec(
        models=[ScriptedModel(*script, "Done.")],
        system="",
        tools=tools,
        context=ToolContext("agent:main:main", "main", "run"),
        clock=FakeClock(),
        plugins=plugins,
    )
    await run_turn(turn, host := host or Host(), Progress())
    return host


async def nap(seconds: int) -> str:
    await trio.sleep(seconds)
    return f"slept {seconds}"


TOOLS = [tool(name="read", parallel=True)(nap), tool(name="write")(nap)]
read, write = partial(call, "read"), partial(call, "write")


async def test_parallel_calls_run_at_once_and_each_result_is_stored_as_it_comes(autojump_clock):
    host = await run(TOOLS, [read(seconds=3), read(seconds=1), read(seconds=2)])
    assert host.results == [(1, "slept 1"), (2, "slept 2"), (3, "slept 3")]


@pytest.mark.parametrize(
    ("calls", "times"),
    [
        (
            [read(seconds=1)] * 2 + [write(seconds=1)] * 2 + [read(seconds=1)] * 2,
            [1, 1, 2, 3, 4, 4],
        ),
        ([read(seconds=1)] * 10, [1] * 8 + [2] * 2),
        ([ToolCall("same", "read", {"seconds": 1})] * 2, [1, 2]),
    ],
)
async def test_other_calls_wait_their_turn(autojump_clock, calls, times):
    assert [at for at, _ in (await run(TOOLS, calls)).results] == times


async def test_a_result_that_cannot_be_stored_ends_the_turn_with_that_error(autojump_clock):
    class Full(Host):
        async def store(self, message):
            if isinstance(message, ToolResultMessage):
                raise DiskFullError("No room.")

    with pytest.raises(DiskFullError):
        await run(TOOLS, [read(seconds=1), read(seconds=1), read(seconds=9)], host=Full())
    assert trio.current_time() == 1


async def test_a_call_id_is_unique_though_the_providers_repeats_and_is_stored_with_the_call(
    autojump_clock,
):
    @tool
    async def name(context: ToolContext) -> str:
        return context.call_id

    host = await run([name], ToolCall("call_1", "name", {}), ToolCall("call_1", "name", {}))
    ids = [text for _, text in host.results]
    assert ids == [message.tool_calls[0].unique_id for message in host.stored[1::2]]
    assert len(set(ids)) == 2


async def test_hooks_see_checked_arguments_and_can_refuse(autojump_clock):
    seen = []

    async def guard(use):
        if use.arguments["seconds"] == 7:
            raise KeyError("a bug")
        return RefuseCall("too long") if use.arguments["seconds"] > 5 else None

    async def observe(ended):
        seen.append((ended.tool, ended.result.text, ended.seconds))

    calls = [write(seconds="9"), write(seconds=7), write(seconds=2)]
    host = await run(TOOLS, calls, before_tool_call=guard, after_tool_call=observe)
    assert [text for _, text in host.results] == [
        "Not run: the call was refused: too long",
        "Not run: the call was refused: a before_tool_call hook failed; see the log",
        "slept 2",
    ]
    assert seen == [("write", "slept 2", 2)]


async def test_an_observer_hears_of_a_call_that_was_aborted(autojump_clock):
    seen = []

    async def observe(ended):
        seen.append(ended.result)

    with trio.move_on_after(1):
        await run(TOOLS, write(seconds=5), after_tool_call=observe)
    assert seen == [None]


async def test_a_flood_of_progress_is_thinned_and_keeps_its_last_report(autojump_clock):
    @tool
    async def export(context: ToolContext) -> str:
        context.progress("Starting")
        await trio.sleep(1)
        for row in range(1000):
            context.progress(done=row + 1, total=1000)
        return "Exported."

    reports = (await run([export], call("export"))).reports
    assert (reports[0].text, reports[-1].done) == ("Starting", 1000)
    assert len(reports) < 20
