"""Each feature at a size and at ten times it, through the library on trio and through the CLI."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from statistics import median
from typing import Any

import trio

import turnkeeper
from tools.bench.client import key_of
from tools.bench.load import timed
from tools.bench.script import Script, expect, words
from tools.bench.shop import FOUND, look_up
from tools.bench.state import Past, rows
from tools.bench.trial import ROOT, Trial, python_module
from tools.bench.workloads.growth import Measure, record_growth

_SAMPLES = 7


async def features(trial: Trial) -> None:
    """Approvals, sub-agents, edits, parallel and MCP calls, documents, usage, export, back-ups."""
    for measure, usual, things in (
        (_in_a_conversation, 2 * max(trial.size(150), 5), "messages"),
        (_parallel_calls, 8, "calls"),
        (_mcp_call, 10, "tools"),
        (_document, trial.size(50), "kB"),
        (_usage_report, trial.size(100), "sessions"),
        (_export, 2 * trial.size(1000), "messages"),
        (_back_up, trial.size(100), "sessions"),
    ):
        await record_growth(trial, measure, usual, things)


def _on_trio(measure: Measure) -> Measure:
    """The driver is on asyncio, and the bridge is not what is measured here."""
    return lambda trial, size: asyncio.to_thread(trio.run, measure, trial, size)


@asynccontextmanager
async def _open(trial: Trial, *pasts: Past, **arguments: Any) -> AsyncIterator[turnkeeper.Runtime]:
    await trial.prepare(pasts)
    async with turnkeeper.open_runtime(trial.state, **arguments) as runtime:
        yield runtime


async def _typical(work: Callable[[int], Awaitable[object]]) -> float:
    """The median seconds of `work(number)`, leaving out its first time."""
    return median([await timed(work(number)) for number in range(1 + _SAMPLES)][1:])


async def _replied(run: turnkeeper.Run, script: Script) -> turnkeeper.Reply:
    reply = await run.reply()
    expect("The reply", reply.text, script.reply)
    return reply


async def _ask(session: turnkeeper.Session, script: Script, **more: Any) -> turnkeeper.Reply:
    return await _replied(await session.send(script.message, **more), script)


async def _expect_results(session: turnkeeper.Session, count: int, text: str) -> None:
    """The session's last turn ended with `count` results that have `text`, and then its reply."""
    results = (await session.history(limit=count + 1)).messages[:-1]
    expect("The tools' results", [text in result.text for result in results], [True] * count)


@_on_trio
async def _in_a_conversation(trial: Trial, messages: int) -> dict[str, float]:
    tools = {
        "tool": turnkeeper.tool(look_up),
        "approval": turnkeeper.tool(approval=True)(look_up),
        "sub-agent": turnkeeper.subagent("research", name="look_up"),
    }

    def offer(context: turnkeeper.ToolContext) -> list[Any]:
        return [tools[name]] if (name := context.metadata.get("offer")) else []

    config = {"agents": {"list": [{"id": "main", "default": True}, {"id": "research"}]}}
    async with _open(trial, Past("past", messages), tools=offer, config=config) as runtime:
        session = runtime.session("past")

        async def call(name: str, number: int) -> tuple[Script, turnkeeper.Reply]:
            script = Script(f"{name}.{number}", messages // 2, calls_tool=True)
            return script, await _ask(session, script, metadata={"offer": name})

        async def approve(number: int) -> None:
            script, _ = await call("approval", number)
            (wait,) = await runtime.waits.list()
            await _replied(await runtime.waits.approve(wait.id, by="ops"), script)

        async def edit(number: int) -> None:
            script = Script(f"edit.{number}", messages // 2)
            entry = (await session.history(limit=2)).entries[0]
            await _replied(await session.edit(entry.id, script.message), script)

        async def regenerate(_: int) -> None:
            await _replied(await session.regenerate(), Script(f"edit.{_SAMPLES}"))

        async def say(number: int) -> None:
            await (await session.say(f"Reply {number}, from Ana.", sender="ana")).reply()

        seconds = {"A turn with a tool call": await _typical(lambda n: call("tool", n))}
        await _expect_results(session, 1, FOUND)
        seconds["A turn, its approval and the follow-up"] = await _typical(approve)
        await _expect_results(session, 1, FOUND)
        seconds["A turn with a sub-agent"] = await _typical(lambda n: call("sub-agent", n))
        await _expect_results(session, 1, Script("task").reply)
        await _ask(session, Script("plain"))
        seconds["An edit of the last message"] = await _typical(edit)
        seconds["Regenerating the last reply"] = await _typical(regenerate)
        await session.patch(paused=True)
        seconds["A colleague's reply"] = await _typical(say)
        return seconds


@_on_trio
async def _parallel_calls(trial: Trial, calls: int) -> dict[str, float]:
    async with _open(trial, tools=[turnkeeper.tool(parallel=True)(look_up)]) as runtime:
        script = Script("parallel", calls_tool=True, more_calls=calls - 1)
        seconds = await _typical(lambda number: _ask(runtime.session(f"s{number}"), script))
        await _expect_results(runtime.session("s0"), calls, FOUND)
        return {"A turn with parallel calls": seconds}


@_on_trio
async def _mcp_call(trial: Trial, tools: int) -> dict[str, float]:
    command, *arguments = python_module("mcp_server")
    server = {"command": command, "args": [*arguments, str(tools)], "cwd": str(ROOT)}
    async with _open(trial, config={"mcp": {"servers": {"shop": server}}}) as runtime:
        script = Script("mcp", calls_tool=True)
        seconds = await _typical(lambda number: _ask(runtime.session(f"s{number}"), script))
        await _expect_results(runtime.session("s1"), 1, FOUND)
        return {"A turn with an MCP call": seconds}


@_on_trio
async def _document(trial: Trial, kilobytes: int) -> dict[str, float]:
    page = " ".join(words("page", 150)).encode()[:990].decode(errors="ignore").encode()
    files = [("notes.txt", page.ljust(1000) * kilobytes)]
    async with _open(trial) as runtime:
        script = Script("document")
        seconds = await _typical(lambda n: _ask(runtime.session(f"s{n}"), script, files=files))
        return {"A turn with a text file": seconds}


@_on_trio
async def _usage_report(trial: Trial, sessions: int) -> dict[str, float]:
    async with _open(trial) as runtime:
        async with trio.open_nursery() as turns:
            for number in range(sessions):
                turns.start_soon(_ask, runtime.session(f"s{number}"), Script(f"usage.{number}"))

        async def report(_: int) -> None:
            found = await runtime.usage("session", limit=10)
            expect("The calls counted", found.total.calls, sessions)

        return {"The usage report by session": await _typical(report)}


async def _export(trial: Trial, messages: int) -> dict[str, float]:
    await trial.prepare([Past("past", messages)])
    seconds, output = await _command(trial, "export", key_of("past"))
    entries = json.loads(output)["sessions"][0]["transcripts"][0]["entries"]
    expect("The messages exported", sum(each["type"] == "message" for each in entries), messages)
    return {"CLI: export": seconds}


async def _back_up(trial: Trial, sessions: int) -> dict[str, float]:
    await trial.prepare(rows(sessions))
    archive, copy = f"{trial.state}.zip", trial.state.with_suffix(".restored")
    backing_up, _ = await _command(trial, "backup", archive)
    restoring, _ = await _command(trial, "restore", archive, "--state-dir", str(copy))
    expect("The transcripts restored", len(list(copy.rglob("*.jsonl"))), sessions)
    return {"CLI: backup": backing_up, "CLI: restore": restoring}


async def _command(trial: Trial, *arguments: str) -> tuple[float, bytes]:
    began = time.monotonic()
    output = await trial.run(*trial.command, *arguments)
    return time.monotonic() - began, output
