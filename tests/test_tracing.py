"""What a real OpenTelemetry SDK's exporter receives."""

import asyncio
import json
import subprocess
import sys

import httpx2
import pytest
import trio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

import turnkeeper
from tests.runtime.test_subagents import Team
from tests.world import MAIN, defaults, hang, say, until
from turnkeeper import Completion, ModelError, RunFailedError, Text, Usage, cron
from turnkeeper.testing import ScriptedModel, call
from turnkeeper.turn.spans import CAPTURE_CONTENT

REMOTE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
PLAIN_TURN = ("invoke_agent main", ["chat scripted"])


class Spans:
    def __init__(self):
        self.exporter, self.provider = (
            InMemorySpanExporter(),
            TracerProvider(shutdown_on_exit=False),
        )
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.start = self.provider.get_tracer("program").start_as_current_span

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def tree(self, parent_id=None):
        """Each span as its name, or as a pair of its name and its children."""
        spans = sorted(self.exporter.get_finished_spans(), key=lambda span: span.start_time)
        return [
            (span.name, below) if (below := self.tree(span.context.span_id)) else span.name
            for span in spans
            if (span.parent and span.parent.span_id) == parent_id
        ]


@pytest.fixture
def spans(monkeypatch):
    """`set_tracer_provider` works only once in a process, so this sets what it would."""
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", (spans := Spans()).provider)
    return spans


def look_up(word: str) -> str:
    """Look a word up."""
    with trace.get_tracer("program").start_as_current_span("query"):
        return "secret result"


async def test_a_turn_with_a_tool_and_a_fallback_gives_this_tree_and_no_content(world, spans):
    first = ScriptedModel(otherwise=ModelError("auth", "secret key"), ref="google/first")
    answer = Completion((Text("secret reply"),), "stop", Usage(10, 5, 100, 20), "response-1")
    world.model.script += [call("look_up", word="secret argument"), answer]
    config = defaults(model={"primary": "google/first", "fallbacks": ["test/scripted"]})
    async with world.open(config, models=[first, world.model], tools=[look_up]) as runtime:
        with spans.start("request"):
            await say(runtime.session(), "secret question", idempotency_key="one")
        assert runtime.statistics.tool_calls == {("look_up", "ok"): 1}

    steps = ["chat first", "chat scripted", ("execute_tool look_up", ["query"]), "chat scripted"]
    assert spans.tree() == [("request", [("invoke_agent main", steps)])]
    [failed], [run] = spans.named("chat first"), spans.named("invoke_agent main")
    assert (failed.kind, failed.status.status_code) == (SpanKind.CLIENT, StatusCode.ERROR)
    assert failed.attributes["error.type"] == "auth"
    assert failed.attributes["gen_ai.provider.name"] == "gcp.gemini"
    asked, answered = (span.attributes for span in spans.named("chat scripted"))
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.conversation.id": MAIN,
        "gen_ai.request.model": "scripted",
        "gen_ai.response.id": "response-1",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 130,
        "gen_ai.usage.cache_read.input_tokens": 100,
        "gen_ai.usage.output_tokens": 5,
    }.items() <= answered.items()
    assert (run.kind, run.status.status_code) == (SpanKind.INTERNAL, StatusCode.UNSET)
    assert run.attributes["turnkeeper.run.id"] == "one"
    assert run.attributes["gen_ai.usage.input_tokens"] == 130 + asked["gen_ai.usage.input_tokens"]
    assert spans.named("execute_tool look_up")[0].attributes["gen_ai.tool.name"] == "look_up"
    assert not [span for span in spans.exporter.get_finished_spans() if "secret" in span.to_json()]


async def test_content_is_recorded_if_it_is_asked_for(world, spans, monkeypatch):
    monkeypatch.setenv(CAPTURE_CONTENT, "SPAN_ONLY")
    world.model.script += [call("look_up", word="tea"), "Done."]
    async with world.open(tools=[look_up], instructions="Be brief.") as runtime:
        await say(runtime.session(), "hi")
    last = spans.named("chat scripted")[-1].attributes
    user, assistant, tool = json.loads(last["gen_ai.input.messages"])
    assert user == {"role": "user", "parts": [{"type": "text", "content": "hi"}]}
    assert assistant["parts"][0]["arguments"] == {"word": "tea"}
    assert tool["parts"][0]["response"] == "secret result"
    assert json.loads(last["gen_ai.output.messages"])[0]["parts"][0]["content"] == "Done."
    assert "Be brief." in last["gen_ai.system_instructions"]
    ran = spans.named("execute_tool look_up")[0].attributes
    assert ran["gen_ai.tool.call.result"] == "secret result"


async def test_a_run_keeps_its_parent_across_a_restart(world, spans):
    world.model.script.append(hang)
    async with world.open_and_kill() as runtime:
        with spans.start("request") as request:
            await runtime.session().send("hi", idempotency_key="one")
        await until(lambda: world.model.requests)
    spans.exporter.clear()
    with spans.start("start-up"):
        async with world.open() as runtime:
            await (await runtime.find_run("one")).reply()
    assert spans.tree(request.get_span_context().span_id) == [PLAIN_TURN]


async def test_later_messages_and_jobs_are_not_under_an_earlier_span(world, spans):
    with spans.start("start-up"):
        async with world.open() as runtime:
            await say(runtime.session(), "hi")
            with trace.use_span(trace.INVALID_SPAN):
                await say(runtime.session(), "again")
            job = cron.NewJob(name="j", schedule=cron.Every(60_000), payload=cron.AgentTurn("go"))
            await runtime.cron.add(job)
            await trio.sleep(70)
    assert spans.tree() == [("start-up", [PLAIN_TURN]), PLAIN_TURN, PLAIN_TURN]


async def test_a_compaction_is_under_the_run_that_started_it(world, spans):
    world.model = ScriptedModel(context_window=16_000)
    async with world.open(defaults(compaction={"memoryFlush": {"enabled": False}})) as runtime:
        while not spans.named("compact main"):
            await say(runtime.session(), "word " * 1200)
            await trio.sleep(1)
    name, (reply, (compaction, calls)) = spans.tree()[-1]
    assert (name, reply, compaction) == ("invoke_agent main", "chat scripted", "compact main")
    assert set(calls) == {"chat scripted"}
    sizes = spans.named("compact main")[0].attributes
    assert (
        sizes["turnkeeper.compaction.tokens_after"] < sizes["turnkeeper.compaction.tokens_before"]
    )


async def test_a_subagents_run_is_under_its_call(world, spans):
    async with Team(world).open() as runtime:
        await say(runtime.session(), "where?")
    child = ("execute_tool research", [("invoke_agent research", ["chat child"])])
    assert spans.tree() == [("invoke_agent main", ["chat scripted", child, "chat scripted"])]


async def test_failures_are_marked_and_an_abort_is_no_error(world, spans):
    def broken() -> str:
        """Fail."""
        raise turnkeeper.ToolError("No.")

    world.model.script += [call("broken"), ModelError("billing", "Pay."), hang]
    async with world.open(tools=[broken]) as runtime:
        with pytest.raises(RunFailedError):
            await say(runtime.session(), "hi")
        await runtime.session().send("again")
        await until(lambda: len(world.model.requests) == 3)
        await runtime.session().abort()
    failed, aborted = spans.named("invoke_agent main")
    assert failed.attributes["error.type"] == "billing"
    assert aborted.attributes["turnkeeper.cancelled"]
    assert aborted.status.status_code == StatusCode.UNSET
    assert spans.named("execute_tool broken")[0].attributes["error.type"] == "tool_error"


def test_spans_cross_to_asyncio_and_threads_both_ways(tmp_path, spans):
    async def fetch() -> str:
        """Fetch."""
        return look_up("x")

    def options():
        model = ScriptedModel([call("fetch"), call("look_up", word="x")])
        return {"models": [model], "tools": [fetch, look_up]}

    async def main():
        async with turnkeeper.open_runtime(tmp_path, **options()) as runtime:
            with spans.start("request"):
                await say(runtime.session(), "hi")

    asyncio.run(main())
    with turnkeeper.open_runtime(tmp_path, **options()) as runtime, spans.start("request"):
        runtime.session().send("hi").reply()
    tools = [(f"execute_tool {name}", ["query"]) for name in ("fetch", "look_up")]
    turn = ("invoke_agent main", ["chat scripted", *tools, "chat scripted"])
    assert spans.tree() == [("request", [turn])] * 2


async def test_a_parent_comes_over_the_wire_and_in_an_http_header(tmp_path, spans):
    config = {"gateway": {"auth": {"token": "key"}}}
    async with (
        turnkeeper.open_runtime(tmp_path, models=[ScriptedModel()], config=config) as runtime,
        turnkeeper.open_gateway(runtime, port=0) as gateway,
        turnkeeper.connect(gateway.url, token="key") as client,
        httpx2.AsyncClient(headers={"authorization": "Bearer key"}) as http,
    ):
        with spans.start("client"):
            await (await client.send("main", "hi")).reply()
        for number, header in enumerate((REMOTE, "00-nonsense")):
            params = {"sessionKey": "main", "message": "hi", "idempotencyKey": f"r{number}"}
            url = f"http://127.0.0.1:{gateway.port}/rpc/chat.send"
            (await http.post(url, json=params, headers={"traceparent": header})).raise_for_status()
            await (await runtime.find_run(f"r{number}")).reply()
        mounted = httpx2.ASGITransport(turnkeeper.asgi_app(runtime))
        async with httpx2.AsyncClient(transport=mounted, headers=http.headers) as host:
            with spans.start("host"):
                params["idempotencyKey"] = "mounted"
                await host.post(url, json=params, headers={"traceparent": REMOTE})
            await (await runtime.find_run("mounted")).reply()
    assert spans.tree() == [("client", [PLAIN_TURN]), PLAIN_TURN, ("host", [PLAIN_TURN])]
    assert spans.tree(0xB7AD6B7169203331) == [PLAIN_TURN]


def test_a_program_with_no_tracing_imports_none_of_it(tmp_path):
    program = """
import sys, turnkeeper
from turnkeeper.testing.model import ScriptedModel
with turnkeeper.open_runtime(sys.argv[1], models=[ScriptedModel()]) as runtime:
    runtime.session().send("hi").reply()
sys.exit("opentelemetry" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=60)
