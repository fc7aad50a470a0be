"""Promise 9: a passing outage fails nothing."""

import pytest
import trio

import turnkeeper
from tests.world import MAIN, defaults, say, texts, until
from turnkeeper import ModelError, Request, RunFailedError
from turnkeeper.events import RunParked, RunResumed
from turnkeeper.models.health import PROBE_TEXT
from turnkeeper.testing import ScriptedModel, call

KINDS = ["server_error", "unreachable", "timeout", "overloaded", "rate_limit"]
CHAIN = defaults(model={"primary": "test/scripted", "fallbacks": ["test/spare"]})


class Provider:
    """A line for a scripted model, which echoes unless it has a `fault`."""

    def __init__(self, model):
        model.otherwise = self
        self.fault, self.seconds = None, 0
        self.refused, self.probes = [], 0
        self.in_flight = 0
        self.answers = []
        """When each call that was answered began, and how many were then in flight."""

    def fail(self, kind="server_error", **options):
        self.fault = ModelError(kind, f"Down: {kind}.", **options)

    def recover(self):
        self.fault = None

    async def __call__(self, request):
        text = request.messages[-1].text
        self.probes += text == PROBE_TEXT
        if fault := self.fault:
            self.refused.append(trio.current_time())
            await trio.sleep(self.seconds)
            raise fault
        self.in_flight += 1
        self.answers.append((trio.current_time(), self.in_flight))
        try:
            await trio.sleep(self.seconds)
        finally:
            self.in_flight -= 1
        return f"re: {text}"


@pytest.fixture
def provider(world):
    return Provider(world.model)


async def parked(session, text="Hello"):
    run = await session.send(text)
    while not run.parked:
        assert not run.outcome_nowait()
        await trio.sleep(1)
    return run


async def failure_of(run):
    """Its kind and text, and how long it took."""
    began = trio.current_time()
    with pytest.raises(RunFailedError) as failure:
        await run.reply()
    return failure.value.kind, str(failure.value), trio.current_time() - began


@pytest.mark.parametrize("kind", KINDS)
async def test_messages_wait_in_order_and_each_is_answered_once(world, provider, kind):
    async with world.open() as runtime:
        await say(runtime.session("first"), "Hello")
        provider.fail(kind)
        runs = [await runtime.session(f"u{n % 3}").send(f"q{n}") for n in range(9)]
        await trio.sleep(600)
        assert [bool(run.parked) for run in runs] == [True] * 3 + [False] * 6
        assert (runtime.activity().turns, runtime.activity().locks_held) == (0, 0)
        provider.recover()
        assert [(await run.reply()).text for run in runs] == [f"re: q{n}" for n in range(9)]
        assert await texts(runtime.session("u0")) == [
            "q0",
            "re: q0",
            "q3",
            "re: q3",
            "q6",
            "re: q6",
        ]
    assert len(world.of_type(RunParked)) == len(world.of_type(RunResumed)) == 3


async def test_a_parked_run_says_so_at_once_with_the_cause(world, provider, caplog):
    caplog.set_level("INFO")
    async with world.open() as runtime:
        provider.fail()
        sent_at = runtime.clock.now_ms()
        run = await parked(session := runtime.session())
        assert runtime.clock.now_ms() - sent_at < 5000
        assert (run.parked.kind, run.parked.until_ms) == ("server_error", sent_at + 1_800_000)
        assert world.of_type(RunParked) == [run.parked] == [(await session.info()).parked]
        assert "Down: server_error." in await say(session, "/status")
        (model,) = runtime.activity().models
        assert (model.is_out, model.parked_runs, model.kind) == (True, 1, "server_error")
    assert "waits for a model. test/scripted: Down" in caplog.text


async def test_a_customer_who_may_ask_for_the_status_is_not_shown_the_errors_text(world, provider):
    async with world.open({"commands": {"allowFrom": {"*": ["ada"]}}}) as runtime:
        provider.fail()
        await parked(session := runtime.session())
        status = await say(session, "/status", sender="ada")
    assert "Outage: server error. The reply waits for up to 30 more min." in status


async def test_one_probe_serves_all_sessions_and_the_backlog_starts_gently(world, provider):
    async with world.open() as runtime:
        provider.fail()
        runs = [await runtime.session(f"u{n}").send("Hello") for n in range(40)]
        await trio.sleep(600)
        assert len(provider.refused) < 32 + 55  # The first burst, and the probes.
        assert sum(at > trio.current_time() - 300 for at in provider.refused) == 15
        provider.recover()
        provider.seconds, back_at = 5, trio.current_time()
        for run in runs:
            await run.reply()
    (probed_at, _), (began, _), *_ = provider.answers
    assert probed_at - back_at <= 20
    assert max(in_flight for at, in_flight in provider.answers if at < began + 1) <= 12
    assert trio.current_time() - began < 30


async def test_nothing_is_sent_for_as_long_as_the_model_asked(world, provider):
    async with world.open() as runtime:
        provider.fail("rate_limit", retry_after_seconds=90)
        runs = [await parked(runtime.session(name)) for name in "abc"]
        provider.recover()
        for run in runs:
            await run.reply()
    (refused_at,) = provider.refused
    assert 90 <= provider.answers[0][0] - refused_at < 95


async def test_a_model_that_hangs_is_out_though_its_probe_never_returns(world, provider):
    async with world.open() as runtime:
        provider.fail("timeout")
        provider.seconds = 120
        began, run = trio.current_time(), await parked(runtime.session())
        assert trio.current_time() - began < 120 + 35  # One time-out and one probe.
        provider.seconds = 0
        provider.recover()
        assert (await run.reply()).text == "re: Hello"


async def test_an_outage_that_ends_before_its_probe_fails_nothing(world):
    world.model.script += [ModelError("server_error", "Down.")] * 3
    async with world.open() as runtime:
        assert await say(runtime.session(), "Hello")
    assert not world.of_type(RunParked)


async def test_a_models_first_failure_is_not_the_runs_own_though_it_comes_in_a_later_round(world):
    down = ModelError("server_error", "Down.")
    spare = ScriptedModel(*[down] * 6, ref="test/spare")
    world.model.script += [ModelError("bad_request", "Not now."), *[down] * 3]
    async with world.open(CHAIN, models=[world.model, spare]) as runtime:
        assert await say(runtime.session(), "Hello") == "re: Hello"


@pytest.mark.parametrize("after_an_outage", [False, True])
async def test_a_poisoned_message_fails_alone_and_parks_nobody(world, provider, after_an_outage):
    async def line(request):
        if request.messages[-1].text == "Poison":
            raise ModelError("server_error", "Choked.")
        return await provider(request)

    world.model.otherwise = line
    async with world.open(defaults(timeoutSeconds=30)) as runtime:
        if after_an_outage:
            provider.fail()
            run = await parked(runtime.session("early"))
            provider.recover()
            await run.reply()
            world.events.clear()
        poisoned = await runtime.session("mallory").send("Poison")
        while not poisoned.outcome_nowait():
            assert await say(runtime.session("ada"), "Hello") == "re: Hello"
            await trio.sleep(5)
    assert poisoned.outcome_nowait().error_kind == "server_error"
    assert not world.of_type(RunParked)
    tries = sum(request.messages[-1].text == "Poison" for request in world.model.requests)
    assert tries <= (21 if after_an_outage else 6)


@pytest.mark.parametrize("kind", ["auth", "billing", "model_not_found", "unreachable"])
async def test_a_mistake_in_the_settings_fails_at_once(world, provider, kind):
    async with world.open() as runtime:
        provider.fail(kind)
        found, _, seconds = await failure_of(await runtime.session().send("Hello"))
    assert (found, seconds < 5, world.of_type(RunParked)) == (kind, True, [])


async def test_that_an_address_has_answered_is_known_after_a_restart(world, provider):
    async with world.open() as runtime:
        await say(runtime.session(), "Hello")
        await trio.sleep(1)
    async with world.open() as runtime:
        provider.fail("unreachable")
        assert (await parked(runtime.session())).parked.kind == "unreachable"


async def test_a_key_that_is_revoked_during_an_outage_ends_the_wait(world, provider):
    async with world.open() as runtime:
        provider.fail()
        run = await parked(runtime.session())
        provider.fail("auth")
        kind, _, seconds = await failure_of(run)
    assert (kind, seconds < 5) == ("auth", True)


async def test_the_wait_is_counted_from_each_messages_arrival(world, provider):
    async with world.open(defaults(outageSeconds=100)) as runtime:
        provider.fail()
        first = await (session := runtime.session()).send("One")
        await trio.sleep(30)
        second = await session.send("Two")
        kind, text, seconds = await failure_of(first)
        assert (kind, round(seconds)) == ("server_error", 70)
        assert "Down: server_error. No model came back within 100 s." in text
        assert round((await failure_of(second))[2]) == 30


async def test_with_no_outage_seconds_a_run_fails_at_once_and_the_next_finds_it_back(
    world, provider
):
    async with world.open(defaults(outageSeconds=0)) as runtime:
        provider.fail()
        for _ in range(5):
            assert (await failure_of(await runtime.session().send("Hello")))[2] < 5
        provider.recover()
        await trio.sleep(1)
        assert await say(runtime.session(), "Again") == "re: Again"
    assert not world.of_type(RunParked)


async def test_parked_time_counts_for_a_callers_time_out_and_not_for_the_agents(world, provider):
    async with world.open(defaults(timeoutSeconds=60)) as runtime:
        provider.fail()
        patient = await runtime.session("a").send("Hello")
        hasty = await runtime.session("b").submit(Request(text="Hello", timeout_seconds=200))
        kind, text, seconds = await failure_of(hasty)
        assert text.endswith("It was waiting for a model. test/scripted: Down: server_error.")
        assert (kind, round(seconds), hasty.parked) == ("timeout", 200, None)
        provider.recover()
        assert (await patient.reply()).text == "re: Hello"


async def test_the_agents_time_out_holds_again_after_the_outage(world, provider):
    async with world.open(defaults(timeoutSeconds=20)) as runtime:
        provider.fail()
        run = await parked(runtime.session())
        provider.seconds = 25
        provider.recover()
        assert (await failure_of(run))[0] == "timeout"


async def test_a_heartbeat_never_parks(world, provider):
    async with world.open() as runtime:
        provider.fail()
        beat = await runtime.session().submit(Request(text="Anything?", origin="heartbeat"))
        assert (await failure_of(beat))[2] < 5


@pytest.mark.parametrize("how", ["abort", "reset", "delete"])
async def test_a_parked_run_can_be_stopped_and_probes_stop_with_it(world, provider, how):
    async with world.open() as runtime:
        provider.fail()
        run = await parked(session := runtime.session("ada"))
        await getattr(session, how)()
        assert (run.outcome_nowait().status, run.parked) == ("aborted", None)
        asked = len(world.model.requests)
        await trio.sleep(600)
    assert len(world.model.requests) == asked


async def test_a_drain_does_not_wait_and_the_next_start_answers(world, provider):
    async with world.open(drain_seconds=600) as runtime:
        provider.fail()
        runs = [await runtime.session().send(text) for text in ("One", "Two")]
        began = trio.current_time()
    assert trio.current_time() - began < 10
    provider.recover()
    async with world.open() as runtime:
        await (await runtime.find_run(runs[1].id)).reply()
        assert await texts(runtime.session()) == ["One", "re: One", "Two", "re: Two"]


async def test_crashes_while_parked_are_not_counted_and_each_start_sends_one_probe(world, provider):
    provider.fail()
    async with world.open_and_kill() as runtime:
        runs = [await parked(runtime.session(f"u{n}")) for n in range(3)]
    for _ in range(4):
        asked = len(world.model.requests)
        async with world.open_and_kill() as runtime:
            await until(lambda: runtime.activity().parked == 3)
            assert [each.messages[-1].text for each in world.model.requests[asked:]] == [PROBE_TEXT]
    provider.recover()
    async with world.open() as runtime:
        for run in runs:
            assert (await (await runtime.find_run(run.id)).reply()).text == "re: Hello"
        assert await texts(runtime.session("u0")) == ["Hello", "re: Hello"]


async def test_a_crash_after_the_outage_is_counted_again(world, provider):
    async with world.open_and_kill() as runtime:
        provider.fail()
        run = await parked(runtime.session())
        provider.recover()
        provider.seconds = 10
        await until(lambda: len(provider.answers) == 2)
    async with world.open(drain_seconds=0) as runtime:
        await trio.sleep(5)
        assert (await runtime.storage.find_run(MAIN, run.id)).interruptions == 1


async def test_an_outage_between_two_calls_repeats_no_tool(world, provider):
    refunds = []

    async def refund() -> str:
        """Refund the order."""
        refunds.append(provider.fail())
        return "Refunded."

    world.model.script.append(call("refund"))
    async with world.open(tools=[refund]) as runtime:
        run = await parked(runtime.session())
        provider.recover()
        assert ((await run.reply()).text, len(refunds)) == ("re: Refunded.", 1)


@pytest.mark.parametrize("first_back", [0, 1])
async def test_a_run_parks_only_if_its_fallback_is_out_too(world, provider, first_back):
    models = [world.model, ScriptedModel(ref="test/spare")]
    providers = [provider, Provider(models[1])]
    async with world.open(CHAIN, models=models) as runtime:
        provider.fail()
        assert (await (await runtime.session().send("One")).reply()).model == "test/spare"
        assert not world.of_type(RunParked)
        providers[1].fail()
        run = await parked(runtime.session())
        providers[first_back].recover()
        assert (await run.reply()).model == models[first_back].info.ref


async def test_a_request_that_the_first_model_rejects_does_not_wait_for_a_fallback(world, provider):
    spare = ScriptedModel(ref="test/spare")
    Provider(spare).fail()
    async with world.open(CHAIN, models=[world.model, spare]) as runtime:
        provider.fail("bad_request")
        assert (await failure_of(await runtime.session().send("Hello")))[0] == "bad_request"
    assert not world.of_type(RunParked)


async def test_a_session_on_another_model_is_not_held_up(world, provider):
    config = defaults(maxConcurrent=1, model="test/scripted")
    async with world.open(config, models=[world.model, ScriptedModel(ref="test/spare")]) as runtime:
        provider.fail()
        await parked(runtime.session(MAIN))
        await (other := runtime.session("other")).patch(model="test/spare")
        with trio.fail_after(1):
            assert await say(other, "Hello")


async def test_a_delivery_is_the_reply_and_no_apology_comes_first(world, provider):
    async with world.open() as runtime:
        provider.fail()
        await parked(runtime.route(turnkeeper.Inbound("slack", peer="C1")))
        provider.recover()
        delivery = await anext(runtime.deliveries("slack"))
    assert (delivery.status, delivery.text) == ("reply", "re: Hello")


async def test_a_turn_that_needs_a_summary_waits_for_the_model_that_writes_it(world):
    writer = ScriptedModel(ref="test/spare")
    summaries = Provider(writer)
    config = defaults(
        model="test/scripted",
        compaction={"model": "test/spare", "memoryFlush": {"enabled": False}},
    )
    world.model.otherwise = "Fine."
    async with world.open(config, models=[world.model, writer]) as runtime:
        session = runtime.session()
        for _ in range(6):
            await say(session, "More words. " * 1000)
        summaries.fail()
        world.model.real_window = 12_000
        run = await parked(session)
        await trio.sleep(300)
        writer.otherwise = "They said more words."
        assert (await run.reply()).text == "Fine."
        assert (await session.info()).row.compaction_count == 1
