"""The usage ledger: what is charged, to whom, and where it shows."""

import asyncio
import json
import sqlite3
from contextlib import closing
from functools import partial

import pytest
import trio
from msgspec.structs import replace

import turnkeeper
from tests.gateway.peers import serving
from tests.http.web import Web, completion
from tests.mock_provider import MockProvider, Say
from tests.runtime.test_subagents import Team
from tests.world import MAIN, defaults, hang, row_of, say, until
from turnkeeper import (
    Completion,
    Inbound,
    InvalidRequestError,
    ModelError,
    RefuseCall,
    RunFailedError,
    Sender,
    Text,
    Usage,
)
from turnkeeper.config.schema import Prices
from turnkeeper.runs.usage import ERASED, Account, UsageQuery
from turnkeeper.storage.sql import usage
from turnkeeper.testing import ScriptedModel, call, simulate

PRICES = Prices(input=1000, output=2000)
ANSWER = Completion((Text("Fine."),), "stop", Usage(100, 10))  # It costs $0.12.


def priced(model):
    model.info = replace(model.info, prices=PRICES)
    return model


def bill(model):
    """Record the usage of each completion that `model` gives."""
    billed, complete = [], model.complete

    async def billing(request, on_text):
        completion = await complete(request, on_text)
        billed.append(completion.usage)
        return completion

    priced(model).complete = billing
    return billed


async def calls_by(runtime, by, **filters):
    return {group.name: group.calls for group in (await runtime.usage(by, **filters)).groups}


async def assert_one_number(runtime, session, billed):
    cost = sum(each.input * 0.001 + each.output * 0.002 for each in billed)
    total = (await runtime.usage(session=session.key)).total
    assert (total.calls, total.cost_usd) == (len(billed), pytest.approx(cost))
    assert (await row_of(session)).estimated_cost_usd == total.cost_usd
    assert f"Usage: {total.tokens:,} tokens, ${cost:,.4f}" in await say(session, "/status")


async def test_a_session_has_one_cost_through_compactions_resets_and_restarts(world):
    world.model = ScriptedModel(context_window=16_000)
    billed = bill(world.model)
    async with world.open() as runtime:
        session = runtime.session()
        for _ in range(12):
            await say(session, "word " * 1200)
            await trio.sleep(1)
        assert set(await calls_by(runtime, "purpose")) == {"reply", "summary", "flush"}
        await assert_one_number(runtime, session, billed)
        await say(session, "/new")
        await assert_one_number(runtime, session, billed)
    async with world.open() as runtime:
        await say(runtime.session(), "hi")
        await assert_one_number(runtime, runtime.session(), billed)


async def test_a_summary_that_fails_is_in_the_row_too(world):
    billed = bill(world.model)
    async with world.open(defaults(compaction={"keepRecentTokens": 10})) as runtime:
        session = runtime.session()
        for _ in range(3):
            await say(session, "word " * 500)
        world.model.otherwise = Completion((Text("Cut o"),), "length", Usage(100, 10))
        with pytest.raises(RunFailedError):
            await say(session, "/compact")
        assert len(billed) > 3
        await assert_one_number(runtime, session, billed)


async def test_a_failed_run_is_charged_for_its_calls_and_its_discarded_attempts(world):
    def look() -> str:
        """Look."""
        return "Seen."

    broken_off = Completion((Text("Hal"),), "interrupted", Usage(100, 1))
    world.model.script += [call("look"), broken_off, ModelError("auth", "No key.")]
    billed = bill(world.model)
    async with world.open(tools=[look]) as runtime:
        with pytest.raises(RunFailedError):
            await say(runtime.session(), "hi")
        assert len(billed) == 2
        await assert_one_number(runtime, runtime.session(), billed)


async def test_an_aborted_call_is_charged_by_an_estimate(world):
    priced(world.model).script.append(hang)
    async with world.open() as runtime:
        await runtime.session().send("word " * 1000)
        await until(lambda: world.model.requests)
        await runtime.session().abort()
        row, total = await row_of(runtime.session()), (await runtime.usage()).total
        assert total.calls == 1
        assert 1000 < total.input == total.estimated_tokens < 2000
        assert row.estimated_cost_usd == total.cost_usd > 1


async def test_probes_are_charged_to_no_session_and_refusals_are_free(world):
    world.model.otherwise = ModelError("server_error", "Down.")
    async with world.open() as runtime:
        run = await runtime.session().send("hi")
        await until(lambda: run.parked)
        world.model.otherwise = ANSWER
        await run.reply()
        assert await calls_by(runtime, "purpose") == {"reply": 1, "probe": 1}
        assert await calls_by(runtime, "session") == {MAIN: 1, "": 1}


async def test_a_subagents_calls_count_toward_its_chat_and_sender(world):
    team = Team(world)
    billed = [bill(team.parent), bill(team.child)]
    async with team.open() as runtime:
        await say(runtime.session(), "where?", sender="ann")
        assert await calls_by(runtime, "agent", sender="ann") == {"main": 2, "research": 1}
        await assert_one_number(runtime, runtime.session(), billed[0] + billed[1])


async def test_an_http_request_with_no_session_is_charged_to_none(world):
    async with serving(world) as site:
        await Web(site).post("/v1/chat/completions", completion("hi"), {})
    async with world.open() as runtime:
        assert await calls_by(runtime, "session", agent="main") == {"": 1}


async def test_calls_are_grouped_and_filtered(world):
    priced(world.model).otherwise = ANSWER
    async with world.open({"agents": {"list": [{"id": "main"}, {"id": "shop"}]}}) as runtime:
        await say(runtime.session("a"), "hi", sender=Sender("ann"))
        await say(runtime.session("b", "shop"), "hi", sender=Sender("ann"))
        world.clock.jump(86_400)
        for channel in ("telegram", "signal"):
            await say(runtime.route(Inbound(channel, "7")), "hi")
        await say(runtime.session("a"), "hi")

        assert await calls_by(runtime, "sender") == {
            "ann": 2,
            "": 1,
            "signal:7": 1,
            "telegram:7": 1,
        }
        assert await calls_by(runtime, "agent") == {"main": 4, "shop": 1}
        assert await calls_by(runtime, "model", session="a") == {"test/scripted": 2}
        assert await calls_by(runtime, "agent", sender="ann", days=1) == {}
        today, yesterday = (await runtime.usage("day")).groups
        assert (today.calls, yesterday.calls) == (3, 2)
        assert await calls_by(runtime, "sender", until=yesterday.name) == {"ann": 2}
        assert (await runtime.usage(since=today.name)).total == replace(today, name="")
        first = await runtime.usage("session", limit=1)
        assert [group.name for group in first.groups] == ["agent:main:a"]
        assert (first.has_more, first.total.cost_usd, first.total.tokens) == (True, 0.6, 550)
        for wrong in ({"by": "colour"}, {"since": "May"}, {"limit": 0}, {"sesion": "a"}):
            with pytest.raises(InvalidRequestError):
                await runtime.usage(**wrong)


async def test_an_erasure_keeps_the_amounts_with_no_name(world):
    priced(world.model).otherwise = ANSWER
    async with world.open() as runtime:
        for sender in ("zelda", "zorro"):
            await say(runtime.session("secret"), "hi", sender=Sender(sender))
        await say(runtime.session("other"), "hi", sender=Sender("bob"))
        before = (await runtime.usage()).total
        await runtime.session("secret").erase()
        assert (await runtime.usage()).total == before
        assert await calls_by(runtime, "session") == {"(erased)": 2, "agent:main:other": 1}
        assert await calls_by(runtime, "sender") == {"(erased)": 2, "bob": 1}
        await runtime.storage.usage.forget_sender("bob")
        assert await calls_by(runtime, "sender") == {"(erased)": 3}
    assert not [p for p in world.state.rglob("*") if p.is_file() and b"zelda" in p.read_bytes()]


async def test_a_batch_that_is_written_twice_counts_once(world):
    async with world.open() as runtime:
        ledger = runtime.storage.usage
        for _ in range(2):
            ledger.charge(Account(MAIN, "main", "", "reply"), "a/b", Usage(5), estimated=False)
            write = partial(usage.write, ledger.unsaved())
            await runtime.storage._transact(write)
            await runtime.storage._transact(write)
        assert (await ledger.report(UsageQuery())).total.input == 10


@pytest.mark.parametrize("erased", [["sender"], ["session"], ["sender", "session"]])
async def test_a_batch_in_doubt_counts_once_though_another_node_has_erased_its_names(world, erased):
    def erase(sql):
        if "sender" in erased:
            usage._rename(sql, "sender", "zelda", sender=ERASED)
        if "session" in erased:
            usage.anonymise(sql, MAIN)

    async with world.open() as runtime:
        ledger, transact = runtime.storage.usage, runtime.storage._transact
        ledger.charge(Account(MAIN, "main", "zelda", "reply"), "a/b", Usage(5), estimated=False)
        await transact(partial(usage.write, ledger.unsaved()))
        await transact(erase)
        ledger.charge(Account(MAIN, "main", "bob", "reply"), "a/b", Usage(5), estimated=False)
        assert await calls_by(runtime, "sender") == {ERASED: 1, "bob": 1}


async def test_absurd_counts_and_names_fail_no_commit(world):
    priced(world.model).otherwise = replace(ANSWER, usage=Usage(10**30, -5))
    async with world.open(defaults(compaction={"enabled": False})) as runtime:
        ledger, name = runtime.storage.usage, "\0\ud800" + "".join(map(chr, range(20_000, 29_000)))
        ledger.charge(Account(MAIN, "main", name, "reply"), name, Usage(10**30), estimated=False)
        assert (await runtime.usage()).total.calls == 1
        assert (await ledger.report(UsageQuery(sender=name))).total.calls == 1


@pytest.mark.files
async def test_calls_are_durable_with_the_outcome_or_within_two_seconds(world):
    async def slow() -> str:
        """Take long."""
        await trio.sleep_forever()

    async with world.open_and_kill() as runtime:
        await say(runtime.session("a"), "hi")
    world.model.script.append(call("slow"))
    async with world.open_and_kill(tools=[slow]) as runtime:
        await runtime.session("b").send("hi")
        await trio.sleep(2.1)
    with closing(sqlite3.connect(world.state / "turnkeeper/journal.sqlite")) as journal:
        assert journal.execute("SELECT sum(calls) FROM usage").fetchone() == (2,)


def spending_cap(api):
    async def check(call):
        today = await api.usage(sender=call.billed_to, days=1)
        if call.billed_to and today.total.cost_usd >= 0.2:
            return RefuseCall("today's budget is used up")
        return None

    api.on("before_model_call", check)


def test_the_ledger_and_a_cap_that_reads_it_add_no_commit_to_a_plain_turn():
    async def main(simulation):
        commits = []
        async with simulation.open_runtime(models=[ScriptedModel()], plugins=[spending_cap]) as rt:
            await say(rt.session(), "hi")
            await trio.sleep(30)
            simulation.watchers.append(commits.append)
            await say(rt.session(), "hi", sender=Sender("ann"))
            during = sum(step.action == "commit" for step in commits)
            assert not rt.storage.usage.unsaved()
        return during

    assert simulate(main) == 2  # The message, and its outcome.


def test_a_cap_reads_the_ledger_from_asyncio_and_from_threads(tmp_path):
    def options():
        return {"models": [priced(ScriptedModel(otherwise=ANSWER))], "plugins": [spending_cap]}

    async def main():
        async with turnkeeper.open_runtime(tmp_path, **options()) as runtime:
            for _ in range(2):
                await say(runtime.session(), "hi", sender=Sender("ann"))
            assert (await runtime.usage()).total.cost_usd == 0.24

    asyncio.run(main())
    with turnkeeper.open_runtime(tmp_path, **options()) as runtime:
        with pytest.raises(RunFailedError, match="budget is used up"):
            runtime.session().send("hi", sender=Sender("ann")).reply()
        assert runtime.session().send("hi", sender=Sender("bob")).reply().text == "Fine."
        assert [group.name for group in runtime.usage("sender").groups] == ["ann", "bob"]


async def test_an_empty_reply_that_the_provider_billed_is_charged(tmp_path):
    with MockProvider() as provider:
        provider.script(Say("", prompt_tokens=700, cut_off=True))
        (tmp_path / "openclaw.json").write_text(json.dumps(provider.config()))
        async with turnkeeper.open_runtime(tmp_path) as runtime:
            with pytest.raises(RunFailedError):
                await say(runtime.session(), "hi")
            total = (await runtime.usage()).total
    assert (total.calls, total.input, total.estimated_tokens) == (1, 700, 0)
