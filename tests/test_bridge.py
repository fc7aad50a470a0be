"""Real threads have no mock time, so these tests wait on events, and never for a length of time."""

import asyncio
import contextvars
import errno
import logging
import signal
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial, wraps
from types import SimpleNamespace

import anyio
import pytest
import trio

import turnkeeper
from turnkeeper import (
    Completion,
    ConfigError,
    Inbound,
    InvalidRequestError,
    ModelError,
    ModelInfo,
    RunAbortedError,
    RunFailedError,
    StorageError,
    Text,
    ToolContext,
    UnavailableError,
    cron,
    events,
)
from turnkeeper.bridge.loop import open_loop
from turnkeeper.bridge.runs import Watch
from turnkeeper.disk import Disk
from turnkeeper.runtime.services.run_feed import RunFeed
from turnkeeper.testing import ScriptedModel, call

PATIENCE_SECONDS = 30
ROUTE = Inbound("chat", "u17")
REQUEST = contextvars.ContextVar("request", default="none")


def on_asyncio(test):
    @wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), PATIENCE_SECONDS))

    return run


class QuickDisk(Disk):
    """Syncs are not what is tested here, and cost more than all the rest."""

    broken = False

    def _sync(self, fd):
        if self.broken:
            raise OSError(errno.EIO, "Input/output error")


@pytest.fixture
def opening(tmp_path):
    def opening(*script, **options):
        options = {"models": [ScriptedModel(*script)], "disk": QuickDisk(), **options}
        return turnkeeper.open_runtime(tmp_path / "state", **options)

    yield opening
    assert not [each for each in threading.enumerate() if each.name.startswith("turnkeeper")]


class Stall:
    """An async tool that never answers."""

    def __init__(self):
        self.started, self.cleaned_up = threading.Event(), threading.Event()

        async def stall() -> str:
            self.started.set()
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0)  # Cancellation is asyncio's own: it does not come twice.
                self.cleaned_up.set()

        self.tool = stall


async def until(event):
    assert await asyncio.to_thread(event.wait, PATIENCE_SECONDS)


async def say(session, text, **options):
    return (await (await session.send(text, **options)).reply()).text


def echo_result(request):
    return request.messages[-1].text


async def test_trio_gets_the_real_objects_and_no_thread(opening):
    async with opening() as runtime:
        assert type(runtime) is turnkeeper.Runtime
        assert "turnkeeper" not in [each.name for each in threading.enumerate()]
        with (
            pytest.raises(TypeError, match="opened on trio"),
            turnkeeper.open_gateway(runtime, port=0),
        ):
            pass


@on_asyncio
async def test_asyncio_sends_streams_and_reads(opening):
    async with opening("A reply in several pieces.") as runtime:
        session = runtime.session()
        run = await session.send("hello")
        assert "".join([piece async for piece in run.stream()]) == "A reply in several pieces."
        assert (await session.history()).messages[0].text == "hello"
        assert isinstance(run, turnkeeper.Run)
        assert repr(session) == "<Session agent:main:main>"

        fork = runtime.session("fork")
        await fork.create(parent=session, fork=True)
        assert len((await fork.history()).messages) == 2


def test_a_thread_sends_streams_and_reads(opening):
    with opening("A reply in several pieces.") as runtime:
        run = runtime.session().send("hello")
        assert "".join(run.stream()) == "A reply in several pieces."
        assert runtime.find_run(run.id).reply().model == "test/scripted"
        assert runtime.sessions().total == 1


def test_a_plain_method_runs_on_the_runtimes_loop_too(opening, monkeypatch):
    monkeypatch.setattr(turnkeeper.Runtime, "activity", lambda self: trio.lowlevel.in_trio_task())
    heard = set()
    with opening() as runtime, runtime.listen(lambda event: heard.add(runtime.activity())):
        assert runtime.activity() is True
        runtime.session().send("hello").reply()
    assert heard == {True}


@on_asyncio
async def test_errors_arrive_as_themselves(opening):
    async with opening(ModelError("auth", "Bad key.")) as runtime:
        with pytest.raises(InvalidRequestError, match="blank"):
            await runtime.session().send(" ")
        with pytest.raises(TypeError, match="colour"):
            await runtime.session().send("hello", colour="red")
        with pytest.raises(RunFailedError, match="Bad key"):
            [piece async for piece in (await runtime.session().send("hello")).stream()]


@on_asyncio
async def test_a_runtime_that_cannot_open_says_why(opening):
    wrong = partial(opening, config={"session": {"dmScope": "everyone"}})
    with pytest.raises(ConfigError, match="dmScope"):
        await wrong().__aenter__()
    with pytest.raises(ConfigError, match="dmScope"):
        wrong().__enter__()


@on_asyncio
async def test_sends_that_do_not_wait_for_each_other_keep_their_order(opening):
    texts = [f"message {number}" for number in range(100)]
    async with opening() as runtime:
        for start in range(0, len(texts), 10):
            sends = (runtime.session().send(text, respond=False) for text in texts[start:][:10])
            runs = await asyncio.gather(*sends)
        await runs[-1].outcome()
        assert [each.text for each in (await runtime.session().history()).messages] == texts


def test_many_threads_share_one_runtime(opening):
    with opening() as runtime, ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda n: runtime.session(f"s{n}").send(f"{n}").reply().text, range(16))
        assert list(replies) == [f"re: {n}" for n in range(16)]


@on_asyncio
async def test_async_functions_run_on_the_programs_loop_and_others_in_threads(opening, monkeypatch):
    loop, places = asyncio.get_running_loop(), {}

    def note(name):
        try:
            places[name] = "host" if asyncio.get_running_loop() is loop else "another loop"
        except RuntimeError:
            places[name] = (
                "runtime" if threading.current_thread().name == "turnkeeper" else "thread"
            )
        return f"From {name}."

    async def noting(name, _=None):
        await asyncio.sleep(0)
        return note(name)

    @turnkeeper.tool(name="renamed")
    async def waits(context: ToolContext) -> str:
        return await noting(f"tool for {context.sender.id}")

    def blocks() -> str:
        return note("plain tool")

    def plugin(api):
        api.register_compaction_provider("mine", partial(noting, "provider"))
        api.on("before_compaction", lambda _: note("plain hook"))

    def installed(api):
        api.on("before_compaction", lambda _: noting("installed hook"))

    entry_points = [SimpleNamespace(name="installed", load=lambda: installed)]
    monkeypatch.setattr("turnkeeper.plugins.registry.installed_plugins", lambda: entry_points)
    async with opening(
        [call("renamed"), call("blocks"), call("history_search", query="hello")],
        "word " * 500,
        tools=[waits, blocks],
        instructions=partial(noting, "instructions"),
        plugins=[plugin],
        config={"agents": {"defaults": {"compaction": {"provider": "mine"}}}},
    ) as runtime:
        await say(session := runtime.session(), "hello", sender="u17")
        results = (await session.history()).messages[2:5]
        assert [result.is_error for result in results] == [False] * 3
        assert "From provider." in (await session.compact()).text

    assert places == {
        "instructions": "host",
        "tool for u17": "host",
        "plain tool": "thread",
        "provider": "host",
        "plain hook": "thread",
        "installed hook": "host",
    }


@on_asyncio
async def test_the_programs_own_model_runs_on_its_loop_and_streams(opening):
    go_on = asyncio.Event()

    class Mine:
        info = ModelInfo("my", "model")

        async def complete(self, request, on_text):
            on_text("One")
            await go_on.wait()
            on_text(" two.")
            return Completion((Text("One two."),))

    async with opening(models=[Mine()]) as runtime:
        pieces = (await runtime.session().send("count")).stream()
        assert await anext(pieces) == "One"
        go_on.set()
        assert [piece async for piece in pieces] == [" two."]


@on_asyncio
async def test_a_stream_keeps_its_text_for_a_cancelled_reader_and_repeats_its_error(opening):
    words = asyncio.Queue()

    class Mine:
        info = ModelInfo("my", "model")

        async def complete(self, request, on_text):
            while word := await words.get():
                on_text(word)
            raise ModelError("auth", "Bad key.")

    async with opening(models=[Mine()]) as runtime:
        run = await runtime.session().send("count")
        pieces = run.stream()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await anext(pieces)
        for word in ("One", " two"):
            words.put_nowait(word)
        told = ""
        while told != "One two":
            told += await anext(pieces)
        words.put_nowait("")
        for _ in range(2):
            with pytest.raises(RunFailedError, match="Bad key"):
                await anext(pieces)


class Words:
    """A model that streams each word that it is given, and ends at an empty one."""

    info = ModelInfo("my", "model")

    def __init__(self):
        self.words = asyncio.Queue()

    async def complete(self, request, on_text):
        on_text(text := "One")
        while word := await self.words.get():
            on_text(word)
            text += word
        return Completion((Text(text),))


def waiters_for(run):
    feed = run._target._feed
    return len(feed.changed) + len(feed.watchers | run._loop.watchers)


@on_asyncio
async def test_a_wait_that_asyncio_abandons_leaves_nothing_behind(opening):
    async with opening(models=[model := Words()]) as runtime:
        run = await runtime.session().send("count")
        pieces = run.stream()
        assert await anext(pieces) == "One"
        assert waiters_for(run) == 0
        waits = [asyncio.ensure_future(each) for each in (anext(pieces), run.reply())]
        await asyncio.sleep(0)
        assert waiters_for(run) == 2
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)
        assert waiters_for(run) == 0

        for word in (" two", ""):
            model.words.put_nowait(word)
        assert (await run.reply()).text == "One two"
        assert [piece async for piece in pieces] == [" two"]


def test_a_wait_for_a_run_that_nothing_ends_is_over_when_the_loop_stops():
    feed = RunFeed("agent:main:main", "forgotten")
    with ThreadPoolExecutor() as pool:
        with open_loop("open_runtime") as loop:
            waiter = pool.submit(Watch(loop, feed, feed.has_ended).wait_blocking)
            while not feed.watchers:
                time.sleep(0.001)
        assert isinstance(waiter.exception(), UnavailableError)


def test_one_runtimes_thread_sees_an_end_in_another_that_comes_just_as_it_starts_to_wait():
    async def wait():
        Watch(other, feed, lambda: next(looks) > 0).wait_blocking()
        return "ended"

    feed, looks = RunFeed("agent:main:main", "ending"), iter(range(10))
    with open_loop("open_runtime") as other, open_loop("open_runtime") as loop:
        assert loop.start(wait).future.result(PATIENCE_SECONDS) == "ended"


@on_asyncio
async def test_a_stream_goes_on_in_another_asyncio_loop_than_its_first(opening):
    async def first(pieces):
        return await anext(pieces)

    async with opening(models=[model := Words()]) as runtime:
        pieces = (await runtime.session().send("count")).stream()
        assert await asyncio.to_thread(asyncio.run, first(pieces)) == "One"
        for word in (" two", ""):
            asyncio.get_running_loop().call_soon(model.words.put_nowait, word)
        assert [piece async for piece in pieces] == [" two"]


def test_threads_that_wait_on_a_stream_are_all_told_of_its_end(opening):
    class Mine:
        info = ModelInfo("my", "model")

        async def complete(self, request, on_text):
            on_text("One")
            await asyncio.Event().wait()

    with opening(models=[Mine()]) as runtime, ThreadPoolExecutor() as pool:
        run = runtime.session().send("count")
        pieces = run.stream()
        assert next(pieces) == "One"
        readers = [pool.submit(next, pieces) for _ in range(3)]
        run.abort()
        assert all(isinstance(reader.exception(), RunAbortedError) for reader in readers)


@on_asyncio
async def test_functions_see_the_openers_context_variables_and_no_senders(opening):
    async def waits() -> str:
        return REQUEST.get()

    def blocks() -> str:
        return REQUEST.get()

    REQUEST.set("opener")
    script = [call("waits"), echo_result, call("blocks"), echo_result]
    async with opening(*script, tools=[waits, blocks]) as runtime:
        REQUEST.set("sender")
        assert [await say(runtime.session(), text) for text in "ab"] == ["opener", "opener"]


@on_asyncio
async def test_a_tool_can_use_the_runtime_that_calls_it(opening):
    async def ask_colleague() -> str:
        return await say(runtime.session("colleague"), "help")

    async with opening(
        call("ask_colleague"), "Yes.", echo_result, tools=[ask_colleague]
    ) as runtime:
        assert await say(runtime.session(), "hello") == "Yes."


def test_a_threaded_programs_tools_may_be_plain_or_asyncio(opening):
    def ask_colleague() -> str:
        return runtime.session("colleague").send("help").reply().text

    async def double(number: int) -> int:
        return await asyncio.sleep(0, number * 2)

    script = [call("ask_colleague"), call("double", number=21), echo_result, echo_result]
    with opening(*script, tools=[ask_colleague, double]) as runtime:
        assert runtime.session().send("hello").reply().text == "42"


@on_asyncio
async def test_an_abort_cancels_a_tool_on_the_programs_loop(opening):
    stall = Stall()
    async with opening(call("stall"), tools=[stall.tool]) as runtime:
        run = await runtime.session().send("hello")
        await until(stall.started)
        assert [each.id for each in runtime.session().active_runs()] == [run.id]
        assert await runtime.session().active_runs()[0].abort()
        await until(stall.cleaned_up)
        with pytest.raises(RunAbortedError):
            await run.reply()


@on_asyncio
async def test_a_tool_that_ignores_cancellation_does_not_hold_up_an_abort(opening):
    started, released = asyncio.Event(), asyncio.Event()

    async def stubborn() -> str:
        started.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await released.wait()
        return "late"

    async with opening(call("stubborn"), tools=[stubborn]) as runtime:
        await runtime.session().send("one")
        await started.wait()
        await runtime.session().abort()
        assert await say(runtime.session(), "two") == "re: two"
        released.set()


@on_asyncio
async def test_a_tool_that_the_program_cancels_fails_alone(opening):
    async def doomed() -> str:
        raise asyncio.CancelledError

    async with opening(call("doomed"), echo_result, tools=[doomed]) as runtime:
        assert "may have taken effect" in await say(runtime.session(), "hello")


@on_asyncio
async def test_giving_up_a_wait_leaves_the_run_going(opening):
    go_on = asyncio.Event()

    async def slow() -> str:
        await go_on.wait()
        return "done"

    async with opening(call("slow"), echo_result, tools=[slow]) as runtime:
        run = await runtime.session().send("hello")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.reply(), 0.001)
        go_on.set()
        assert (await run.reply()).text == "done"


@on_asyncio
async def test_a_delivery_that_comes_as_its_reader_gives_up_is_not_lost(opening):
    async with opening() as runtime:
        await say(runtime.route(ROUTE), "hello")
        deliveries = runtime.deliveries()
        reading = asyncio.ensure_future(anext(deliveries))
        await asyncio.sleep(0)
        while not deliveries._fetched:  # The loop is held, so `reading` cannot hear of it.
            threading.Event().wait(0.001)
        reading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reading
        delivery = await anext(deliveries)
        assert (delivery.text, await deliveries.confirm(delivery)) == ("re: hello", True)


def test_a_thread_gets_a_cron_jobs_delivery(opening):
    job = cron.NewJob(
        name="Report",
        schedule=cron.Expression("@daily"),
        payload=cron.AgentTurn("Report."),
        delivery=cron.Delivery("announce", channel="chat", to="u17"),
    )
    heard = []
    with opening("All is well.") as runtime, runtime.cron.listen(heard.append):
        runtime.cron.run(runtime.cron.add(job).id)
        delivery = next(deliveries := runtime.deliveries("chat"))
        assert (delivery.text, delivery.route.peer) == ("All is well.", "u17")
        assert deliveries.confirm(delivery)
    assert [event.action for event in heard[:2]] == ["added", "started"]


@on_asyncio
async def test_a_listener_is_called_on_the_programs_loop_within_its_block(opening):
    heard = []
    async with opening() as runtime:
        with runtime.listen(lambda event: heard.append((event, asyncio.get_running_loop()))):
            await say(runtime.session(), "one")
        await say(runtime.session(), "two")
    assert {loop for _, loop in heard} == {asyncio.get_running_loop()}
    ended = [event.outcome.text for event, _ in heard if isinstance(event, events.RunEnded)]
    assert ended == ["re: one"]


@pytest.mark.parametrize("way", ["reply", "outcome", "stream"])
@on_asyncio
async def test_a_listener_hears_of_an_end_that_came_before_the_wait_for_it(opening, way):
    heard, go_on = [], threading.Event()

    def look() -> str:
        return str(go_on.wait(PATIENCE_SECONDS))

    async with opening(call("look"), "Seen.", tools=[look]) as runtime:
        with runtime.listen(heard.append, events.RunEnded):
            run = await runtime.session().send("Look.")
            go_on.set()
            while not run._target._feed.has_ended():  # asyncio is held, as by any busy program.
                threading.Event().wait(0.001)
            if way == "stream":
                assert [piece async for piece in run.stream()] == ["Seen."]
            else:
                await getattr(run, way)()
    assert [event.outcome.text for event in heard] == ["Seen."]


def test_a_thread_gets_its_reply_only_once_the_listeners_have_heard_of_it(opening):
    heard, (go_on, hearing, replied) = [], (threading.Event() for _ in range(3))

    def slow(event):
        hearing.set()
        heard.append((run.outcome_nowait().text, replied.wait(0.1)))

    def look() -> str:
        return str(go_on.wait(PATIENCE_SECONDS))

    with (
        opening(call("look"), "Seen.", tools=[look]) as runtime,
        runtime.listen(slow, events.RunEnded),
    ):
        run = runtime.session().send("Look.")
        go_on.set()
        hearing.wait(PATIENCE_SECONDS)
        run.reply()
        replied.set()
    assert heard == [("Seen.", False)]


def test_a_new_thread_is_not_taken_for_that_of_a_runtime_that_has_ended(opening):
    with opening() as runtime:
        (run := runtime.session().send("hello")).reply()
    with ThreadPoolExecutor(8) as pool:  # The system soon uses a thread's id again.
        together = threading.Barrier(8)

        def use(_):
            together.wait()
            with pytest.raises(UnavailableError):
                runtime.session().send("again")
            return run.reply().text

        assert set(pool.map(use, range(8))) == {"re: hello"}


def test_a_listener_that_waits_for_the_runtime_is_refused_and_stops_nothing(opening, caplog):
    with opening() as runtime, runtime.listen(lambda event: runtime.sessions()):
        assert runtime.session().send("hello").reply().text == "re: hello"
    assert "cannot wait for the runtime" in caplog.text


@on_asyncio
async def test_leaving_the_block_lets_runs_finish_and_then_ends_every_call(opening):
    async def look() -> str:
        return await asyncio.sleep(0.01, "found")

    async with opening(call("look"), echo_result, tools=[look]) as runtime:
        reader = asyncio.ensure_future(anext(runtime.deliveries()))
        run = await runtime.session().send("hello")
    assert run.outcome_nowait().text == "found"
    for waiting in (reader, runtime.session().send("late")):
        with pytest.raises(UnavailableError, match=r"open_runtime\(\) has ended"):
            await waiting


@on_asyncio
async def test_a_framework_may_enter_in_one_task_and_leave_in_another(opening):
    stack = AsyncExitStack()
    runtime = await asyncio.create_task(stack.enter_async_context(opening()))
    assert await say(runtime.session(), "hello") == "re: hello"
    await asyncio.create_task(stack.aclose())


@pytest.mark.parametrize("when", ["in the block", "while it drains", "by an anyio scope"])
@on_asyncio
async def test_cancellation_closes_at_once_and_the_run_resumes_next_time(opening, when):
    stall, scope, leaving = Stall(), anyio.CancelScope(), threading.Event()

    async def program():
        with scope:
            async with opening(call("stall"), tools=[stall.tool], drain_seconds=600) as runtime:
                await runtime.session().send("hello", idempotency_key="one")
                await until(stall.started)
                leaving.set()
                if when != "while it drains":
                    await asyncio.Event().wait()

    task = asyncio.create_task(program())
    await until(leaving)
    (scope if when == "by an anyio scope" else task).cancel()
    await asyncio.wait([task])
    assert scope.cancelled_caught or task.cancelled()
    assert stall.cleaned_up.is_set()
    async with opening("Resumed.") as runtime:
        assert (await (await runtime.find_run("one")).reply()).text == "Resumed."


@on_asyncio
async def test_cancellation_while_opening_frees_the_state_directory(opening):
    task = asyncio.create_task(opening().__aenter__())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    async with opening() as runtime:
        assert await say(runtime.session(), "hello") == "re: hello"


INTERRUPTED = """
import asyncio, sys, turnkeeper
from turnkeeper.testing import ScriptedModel, call

async def stall() -> str:
    try:
        print("started", flush=True)
        await asyncio.Event().wait()
    finally:
        print("cleaned up")

opening = turnkeeper.open_runtime(sys.argv[1], models=[ScriptedModel(call("stall"))], tools=[stall])

async def main():
    async with opening as runtime:
        await (await runtime.session().send("hello", idempotency_key="one")).reply()

try:
    if sys.argv[2] == "asyncio":
        asyncio.run(main())
    else:
        with opening as runtime:
            runtime.session().send("hello", idempotency_key="one").reply()
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("kind", ["asyncio", "threads"])
def test_ctrl_c_closes_cleanly_and_the_run_resumes_next_time(opening, tmp_path, kind):
    with subprocess.Popen(
        [sys.executable, "-W", "error", "-c", INTERRUPTED, tmp_path / "state", kind],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    ) as program:
        assert program.stdout.readline() == "started\n"
        program.send_signal(signal.SIGINT)
        assert program.communicate(timeout=PATIENCE_SECONDS)[0] == "cleaned up\ninterrupted\n"
    assert not list(tmp_path.rglob("*.jsonl.lock"))
    with opening("Resumed.") as runtime:
        assert runtime.find_run("one").reply().text == "Resumed."


@on_asyncio
async def test_a_failed_sync_interrupts_an_asyncio_program(opening, caplog):
    async def program():
        async with opening(disk=disk) as runtime, turnkeeper.open_gateway(runtime, port=0):
            disk.broken = True
            sending = asyncio.create_task(say(runtime.session(), "hello"))
            sending.add_done_callback(asyncio.Task.exception)
            await asyncio.Event().wait()

    disk = QuickDisk()
    with pytest.raises(StorageError, match="Input/output error"):
        await program()
    assert not asyncio.current_task().cancelling()
    assert ("turnkeeper.bridge.blocks", logging.ERROR) in [it[:2] for it in caplog.record_tuples]


def test_a_failed_sync_reaches_a_threads_calls_and_the_end_of_its_block(opening):
    def program():
        with opening(disk=disk) as runtime, ThreadPoolExecutor() as pool:
            reader = pool.submit(next, runtime.deliveries())
            disk.broken = True
            pool.submit(runtime.session().send, "hello")
            assert isinstance(reader.exception(PATIENCE_SECONDS), turnkeeper.TurnkeeperError)
            while "Input/output error" not in str(pool.submit(runtime.cron.status).exception()):
                pass
            reached.append("the end")

    disk, reached = QuickDisk(), []
    with pytest.raises(StorageError, match="Input/output error"):
        program()
    assert reached


@on_asyncio
async def test_asyncio_serves_a_gateway_and_is_a_client_of_it(opening, monkeypatch):
    async def look() -> str:
        return await asyncio.sleep(0, "found")

    monkeypatch.setenv("OPENCLAW_GATEWAY_TOKEN", "a-test-token")
    async with (
        opening(call("look"), echo_result, tools=[look]) as runtime,
        turnkeeper.open_gateway(runtime, port=0) as gateway,
        turnkeeper.connect(gateway.url, token="a-test-token") as client,
    ):
        async with client.follow("main") as messages:
            assert isinstance(messages, AsyncIterator)
            assert (await (await client.send("main", "hello")).reply()).text == "found"
        assert (await runtime.session().history()).messages[-1].text == "found"


def test_a_thread_serves_a_gateway_and_is_a_client_of_it(opening, monkeypatch):
    monkeypatch.setenv("OPENCLAW_GATEWAY_TOKEN", "a-test-token")
    with (
        opening() as runtime,
        turnkeeper.open_gateway(runtime, port=0) as gateway,
        turnkeeper.connect(gateway.url, token="a-test-token") as client,
        client.events("chat") as chat,
    ):
        assert client.send("main", "hello").reply().text == "re: hello"
        assert next(chat).payload["sessionKey"] == "agent:main:main"


def test_a_thread_takes_a_transcripts_lock(opening):
    with opening() as runtime:
        (session := runtime.session()).send("hello").reply()
        with turnkeeper.lock_transcript(session.info().row.session_file) as writer:
            writer.append("From outside.")
        assert session.history().messages[-1].text == "From outside."
