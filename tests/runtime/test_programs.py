"""What a program brings to its runtime: tools, files, and the runs that need its code."""

import asyncio
import base64
import threading

import pytest
import trio

import turnkeeper
from turnkeeper import ConfigError, Document, InvalidRequestError, ToolContext, UnavailableError
from turnkeeper.testing import ScriptedModel, call, simulate

SCHEMA = {"type": "object", "properties": {"number": {"type": "string"}}}


async def refund() -> str:
    return "Refunded."


class Lookup:
    name, description, schema, parallel = "lookup", "Find an order.", SCHEMA, True

    async def call(self, arguments, context):
        context.progress("Looking", done=1, total=2)
        await asyncio.sleep(0)
        return f"{arguments['number']} is {context.sender.id}'s"


def test_the_tools_on_offer_follow_the_runs_context(tmp_path):
    async def tools(context: ToolContext):
        await asyncio.sleep(0)
        return [Lookup(), refund] if context.metadata.get("staff") else [Lookup()]

    model = ScriptedModel(call("refund"), "", call("refund"), "", call("lookup", number="7"))
    app, events = turnkeeper.App(tmp_path, tools=tools, models=[model]), []
    with app.open() as runtime, runtime.listen(events.append):
        for metadata in ({}, {"staff": True}, {}):
            runtime.session().send("Go", sender="ada", metadata=metadata).outcome()
    assert [each.messages[-1].text for each in model.requests[1::2]] == [
        "Not run: there is no tool named 'refund'.",
        "Refunded.",
        "7 is ada's",
    ]
    (report,) = (each for each in events if isinstance(each, turnkeeper.events.ToolProgressed))
    assert (report.tool_name, report.text, report.done, report.total) == ("lookup", "Looking", 1, 2)


def test_plain_functions_that_are_parallel_run_in_threads_at_once(tmp_path):
    together = threading.Barrier(3, timeout=30)
    meet = turnkeeper.Tool.from_schema("meet", "", {}, lambda: together.wait(), parallel=True)
    model = ScriptedModel([call("meet")] * 3)
    with turnkeeper.open_runtime(tmp_path, tools=[meet], models=[model]) as runtime:
        runtime.session().send("Go").reply()
    assert sorted(each.text for each in model.requests[1].messages[-3:]) == ["0", "1", "2"]


@pytest.mark.parametrize(
    "tools", [refund, turnkeeper.tool(refund), "refund", [refund, refund], [3]]
)
def test_an_app_refuses_what_is_not_a_list_of_tools(tools):
    with pytest.raises(ConfigError):
        turnkeeper.App(tools=tools)


def test_a_crash_among_parallel_calls_keeps_each_result_that_had_come():
    @turnkeeper.tool(parallel=True)
    async def nap(seconds: int) -> str:
        await trio.sleep(seconds)
        return "Slept."

    async def test(simulation):
        model = ScriptedModel([call("nap", seconds=9), call("nap", seconds=1), call("refund")])
        async with simulation.open_runtime(models=[model], tools=[nap, refund]) as runtime:
            run = await runtime.session().send("Go")
            await trio.sleep(5)
            simulation.kill()
        async with simulation.open_runtime(models=[model], tools=[nap, refund]) as runtime:
            await (await runtime.find_run(run.id)).reply()
        return [message.text for message in model.requests[-1].messages[-3:]]

    slow, quick, later = simulate(test)
    assert ("unknown" in slow, quick, later.startswith("Not run")) == (True, "Slept.", True)


def sent_with(files):
    async def test(simulation):
        async with simulation.open_runtime(models=[model := ScriptedModel("Read.")]) as runtime:
            await (await runtime.session().send("", files=files)).reply()
        return model.requests[0].messages[0].blocks

    return simulate(test)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "menu.csv").write_text("café;2", encoding)
    (block,) = sent_with([path])
    assert (block.name, block.as_text) == ("menu.csv", "café;2")


def test_a_files_content_decides_its_kind():
    pdf = Document(base64.b64encode(b"%PDF-1.7").decode(), "application/octet-stream", "a")
    kinds = [block.mime_type for block in sent_with([pdf, ("b.txt", b"GIF89a..")])]
    assert kinds == ["application/pdf", "image/gif"]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (("a.zip", b"PK\x03\x04"), "'a.zip', is not a PNG"),
        (("a.txt", b""), "empty"),
        ("/nowhere/a.pdf", "cannot be read"),
        (Document("?", "text/plain"), "not base64"),
        (b"%PDF-", "not a path"),
    ],
)
def test_a_file_that_no_model_could_read_is_refused(file, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        sent_with([file])


async def leave_a_run(simulation):
    model = ScriptedModel("Never.", seconds=1000)
    async with simulation.open_runtime(models=[model], instructions="No refunds.") as runtime:
        await runtime.session("ada").send("Refund me", idempotency_key="k")
        await trio.sleep(1)
        simulation.kill()


def test_a_runtime_without_the_programs_code_leaves_its_runs_alone(caplog):
    async def test(simulation):
        await leave_a_run(simulation)
        for _ in range(4):  # Enough to have the run given up, if these counted as its crashes.
            async with simulation.open_runtime() as runtime:
                with pytest.raises(UnavailableError, match="--app"):
                    await runtime.session("ada").send("Hello?")
                await trio.sleep(60)
                assert (await runtime.find_run("k")).outcome_nowait() is None
                simulation.kill()
        async with simulation.open_runtime(models=[ScriptedModel("No.")]) as runtime:
            return (await (await runtime.find_run("k")).reply()).text

    assert simulate(test) == "No."
    assert "left for the program" in caplog.text


def test_such_a_runtime_can_still_abort_them():
    async def test(simulation):
        await leave_a_run(simulation)
        async with simulation.open_runtime() as runtime:
            assert await runtime.session("ada").abort() == ["k"]
            simulation.kill()
        async with simulation.open_runtime(models=[ScriptedModel()]) as runtime:
            return (await (await runtime.find_run("k")).outcome()).status

    assert simulate(test) == "aborted"
