"""A tool call that another agent answers, in a child session."""

import asyncio
from contextlib import asynccontextmanager, closing

import pytest
import trio

import turnkeeper
from tests.runtime.test_takeover import CHAT, delivered
from tests.world import hang, say, texts, until
from turnkeeper import ConfigError, ModelError, Query, RunAbortedError, Sender, events, subagent
from turnkeeper.runs.record import ParentRun, Request
from turnkeeper.testing import ScriptedModel, call, simulate
from turnkeeper.testing.postgres.client import URL, connecting_to
from turnkeeper.testing.postgres.server import SimulatedServer
from turnkeeper.transcript.messages import ToolResultMessage

ASK = call("research", task="Find PINEAPPLE Street.")


def config(**defaults):
    research = {"id": "research", "model": "test/child", "instructions": "You research."}
    agents = [{"id": "main", "default": True}, research, {"id": "archive", "model": "test/child"}]
    return {"agents": {"defaults": {"model": "test/scripted", **defaults}, "list": agents}}


class Team:
    """A parent's model that delegates once, a child's, and a tool that records its calls."""

    def __init__(self, world=None):
        self.world = world
        self.parent = ScriptedModel(ASK)
        self.child = ScriptedModel(ref="test/child", otherwise="It is in Leeds.")
        self.began, self.cancelled = [], []

    async def dig(self, context: turnkeeper.ToolContext, seconds: float = 0) -> str:
        """Dig."""
        self.began.append(context)
        try:
            await trio.sleep(seconds)
        except trio.Cancelled:
            self.cancelled.append(context)
            raise
        return "dug"

    def options(self, *tools, **limits):
        tools = [subagent("research", **limits), self.dig, *tools]
        return {"models": [self.parent, self.child], "tools": tools}

    def open(self, *tools, kill=False, settings=None, **limits):
        opener = self.world.open_and_kill if kill else self.world.open
        return opener(settings or config(), **self.options(*tools, **limits))


@pytest.fixture
def team(world):
    return Team(world)


async def children(runtime, parent):
    page = await runtime.sessions(Query(spawned_by=parent.key))
    return [runtime.session(info.key) for info in page.sessions]


def results(model):
    return [m.text for m in model.requests[-1].messages if isinstance(m, ToolResultMessage)]


def files_with(world, text):
    return [p for p in world.state.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


async def test_the_child_works_for_the_same_person_and_only_the_parent_is_delivered(world, team):
    team.child.script.append(call("dig"))
    settings = config(maxConcurrent=1)
    settings["session"] = {
        "sendPolicy": {
            "default": "deny",
            "rules": [{"action": "allow", "match": {"channel": "slack"}}],
        }
    }
    async with world.open(settings, **team.options(), instructions="You sell.") as runtime:
        chat = runtime.route(CHAT)
        reply = await (await chat.send("where?", sender="u17", metadata={"plan": "gold"})).reply()
        assert await delivered(runtime) == ["re: It is in Leeds."]
        (child,) = await children(runtime, chat)
        assert await texts(child) == ["Find PINEAPPLE Street.", "", "dug", "It is in Leeds."]
    (context,) = team.began
    assert (context.sender, context.metadata) == (Sender("u17"), {"plan": "gold"})
    assert (context.session_key, context.agent_id) == (child.key, "research")
    assert context.chat_key == chat.key
    assert team.child.requests[0].system.startswith("You research.")
    assert [tool.name for tool in team.child.requests[0].tools][:1] == ["dig"]
    (of_child,) = [e.outcome for e in world.of_type(events.RunEnded) if e.session_key == child.key]
    assert reply.usage.output > of_child.usage.output + 10  # The parent's own call is 10.


@pytest.mark.parametrize("stuck", ["child's tool", "child's model", "parent's model"])
async def test_after_a_kill_the_parent_finds_its_child_and_counts_its_usage_once(
    world, team, stuck
):
    team.child.script += [call("dig", seconds=60 if stuck == "child's tool" else 0)]
    if stuck != "child's tool":
        (team.child if stuck == "child's model" else team.parent).script.append(hang)
    async with team.open(kill=True) as runtime:
        run = await runtime.route(CHAT).send("where?")
        await trio.sleep(5)
    async with team.open() as runtime:
        chat = runtime.route(CHAT)
        reply = await (await runtime.find_run(run.id, chat.key)).reply()
        (child,) = await children(runtime, chat)
        assert (await texts(child)).count("Find PINEAPPLE Street.") == 1
        messages = [m for each in (chat, child) for m in (await each.history()).messages]
    assert (reply.text, len(team.began)) == ("re: It is in Leeds.", 1)
    written = [m for m in messages if isinstance(m, turnkeeper.AssistantMessage)]
    assert (len(written), reply.usage.output) == (4, sum(m.usage.output for m in written))


async def test_a_parent_that_two_crashes_made_a_suspect_does_not_hold_up_its_child(world, team):
    team.child.script += [hang, hang]
    for _ in range(2):
        async with team.open(kill=True) as runtime:
            run = await runtime.session().send("where?", idempotency_key="k")
            await trio.sleep(5)
    async with team.open() as runtime:
        with trio.fail_after(10):
            assert "Leeds" in (await (await runtime.find_run(run.id)).reply()).text


@pytest.mark.parametrize("how", ["abort", "reset", "delete"])
async def test_an_abort_reaches_children_and_theirs(world, team, how):
    team.child.script += [call("archive", task="Look."), call("dig", seconds=60)]
    async with team.open(subagent("archive")) as runtime:
        chat = runtime.route(CHAT)
        run = await chat.send("where?")
        await until(lambda: team.began)
        (child,) = await children(runtime, chat)
        await getattr(chat, how)()
        assert how != "abort" or not child.active_runs()
        await trio.sleep(1)
        assert team.cancelled == team.began
        with pytest.raises(RunAbortedError):
            await run.reply()
    assert [e.outcome.status for e in world.of_type(events.RunEnded)] == ["aborted"] * 3
    assert len(team.child.requests) == 2


async def test_an_abort_made_while_the_program_is_down_reaches_the_child(world, team):
    team.child.script.append(hang)
    async with team.open(kill=True) as runtime:
        await runtime.session().send("where?")
        await trio.sleep(5)
    async with world.open(config(), models=[], resume=False) as runtime:
        assert await runtime.session().abort()
    async with team.open() as runtime:
        await trio.sleep(5)
        (child,) = await children(runtime, runtime.session())
        assert not child.active_runs()
    assert len(team.child.requests) == 1


async def test_an_erasure_reaches_running_finished_and_deleted_children(world, team):
    team.parent.script += ["Found.", ASK, "Found.", ASK]
    team.child.script += ["One.", "Two.", call("archive", task="PINEAPPLE?"), hang]
    async with team.open(subagent("archive")) as runtime:
        chat, other = runtime.route(CHAT), runtime.session("other")
        await say(chat, "one")
        await (await children(runtime, chat))[0].delete()
        await say(chat, "two")
        await chat.send("three")
        await until(lambda: len(team.child.requests) == 4)
        await runtime.session("subagent:own").create(spawned_by=chat.key, archived=True)
        await say(other, "mine")
        erased = await chat.erase()
        assert (len(erased.subagents), erased.forks) == (5, ())
        assert [info.key for info in (await runtime.sessions()).sessions] == [other.key]
        assert (await chat.erase()).subagents == ()
    assert files_with(world, "PINEAPPLE") == []


async def test_sessions_that_name_each_other_as_parent_are_erased(world):
    async with world.open() as runtime:
        first, second = runtime.session("a"), runtime.session("b")
        await first.create(spawned_by=second.key)
        await second.create(spawned_by=first.key)
        assert (await first.erase()).subagents == (second.key,)


async def test_a_child_that_takes_too_long_is_aborted_and_its_usage_counts(world, team):
    team.child.script.append(call("dig", seconds=60))
    async with team.open(timeout_seconds=5) as runtime:
        reply = await (await runtime.session().send("where?")).reply()
    assert results(team.parent)[0].startswith("The agent was stopped after 5 s.")
    assert team.cancelled
    assert reply.usage.output > 20


async def test_an_outage_of_the_childs_model_parks_the_parent_and_times_nothing_out(world, team):
    team.child.otherwise = ModelError("overloaded", "Busy.")
    team.parent.script[0] = [ASK, ASK]
    async with team.open(timeout_seconds=100, settings=config(timeoutSeconds=100)) as runtime:
        run = await runtime.session().send("where?")
        await trio.sleep(600)
        assert run.parked.kind == "overloaded"
        team.child.otherwise = "It is in Leeds."
        await run.reply()
    assert results(team.parent) == ["It is in Leeds."] * 2
    told = [type(e) for e in world.events if getattr(e, "run_id", None) == run.id]
    assert (told.count(events.RunParked), told.count(events.RunResumed)) == (1, 1)


async def test_a_childs_failure_is_a_result_that_quotes_no_provider(world, team):
    team.child.otherwise = ModelError("billing", "account 1234 is empty")
    async with team.open() as runtime:
        await say(runtime.session(), "where?")
    assert results(team.parent)[0].startswith("The agent failed (billing).")
    assert "1234" not in results(team.parent)[0]


async def test_calls_run_side_by_side_up_to_a_limit_and_a_task_is_no_command(world, team):
    team.parent.script[0] = [call("research", task=task) for task in ("/new", " ", "c", "d")]
    team.child.seconds = 10
    async with team.open(max_calls=3) as runtime:
        with trio.fail_after(15):
            await say(runtime.session(), "where?")
    assert results(team.parent) == [
        "It is in Leeds.",
        "Not run: the task is blank.",
        "It is in Leeds.",
        "Not run: one reply may call research at most 3 times.",
    ]


@pytest.mark.parametrize("max_depth", [1, 2, 3])
async def test_agents_that_always_delegate_stop_at_the_depth_limit(world, team, max_depth):
    def delegate(request):
        names = [tool.name for tool in request.tools if tool.name in ("research", "archive")]
        return call(names[0], task="More.") if names and len(request.messages) == 1 else "Done."

    team.child.otherwise = delegate
    async with team.open(subagent("archive", max_depth=max_depth), max_depth=max_depth) as runtime:
        await say(runtime.session(), "where?")
        assert (await runtime.sessions()).total == 1 + max_depth


async def test_a_take_over_stops_the_child(world, team):
    team.child.script.append(hang)
    async with team.open() as runtime:
        chat = runtime.route(CHAT)
        await chat.send("where?")
        await trio.sleep(5)
        await chat.patch(paused=True)
        await chat.say("Ana here.")
        assert await delivered(runtime) == ["Ana here."]
        assert not (await children(runtime, chat))[0].active_runs()


@pytest.mark.files  # A node that drains leaves new sessions to the others.
async def test_a_drain_lets_an_accepted_run_start_its_child(world, team):
    team.parent.script[0] = lambda request: _after(1, ASK)
    async with team.open() as runtime:
        run = await runtime.session().send("where?")
    assert run.outcome_nowait().text == "re: It is in Leeds."


async def _after(seconds, line):
    await trio.sleep(seconds)
    return line


def refund_tool(ran):
    @turnkeeper.tool(approval="user")
    async def refund(context: turnkeeper.ToolContext) -> str:
        """Refund it."""
        ran.append(context)
        return "Refunded."

    return refund


async def test_a_wait_that_a_child_opens_is_the_chats(world, team):
    ran, settings = [], config()
    settings["agents"]["list"][0]["tools"] = {"deny": ["refund"]}
    team.child.script += [call("refund"), "I have asked."]
    async with team.open(refund_tool(ran), settings=settings, kill=True) as runtime:
        chat = runtime.route(CHAT)
        reply = await (await chat.send("refund", sender="u17")).reply()
        (wait,) = await runtime.waits.list(chat.key)
        assert (len(reply.waits), wait.route) == (1, CHAT)
        assert wait.id in results(team.parent)[0]
    async with team.open(refund_tool(ran), settings=settings) as runtime:
        await (await runtime.waits.approve(wait.id, by="u17")).reply()
        assert len(await delivered(runtime)) == 2
    assert results(team.parent)[-1].endswith("Refunded.")
    assert [(each.agent_id, each.sender.id) for each in ran] == [("research", "u17")]
    assert ran[0].chat_key == chat.key


async def test_an_abort_of_the_chat_cancels_the_wait_of_its_child(world, team):
    team.child.script += [call("refund"), hang]
    async with team.open(refund_tool([])) as runtime:
        await runtime.session().send("refund")
        await trio.sleep(5)
        assert await runtime.waits.list()
        await runtime.session().abort()
        assert await runtime.waits.list() == []


async def test_a_sub_agent_can_need_an_approval(world, team):
    async with team.open(approval=True) as runtime:
        await say(runtime.session(), "where?")
        assert team.child.requests == []
        (wait,) = await runtime.waits.list()
        await (await runtime.waits.approve(wait.id)).reply()
    assert results(team.parent)[-1].endswith("It is in Leeds.")


async def test_an_unknown_agent_or_a_bad_limit_is_an_error_at_the_start(world):
    with pytest.raises(ConfigError, match="there is no agent 'reserch'"):
        async with world.open(config(), tools=[subagent("reserch")]):
            pass
    for bad in ({"max_depth": 0}, {"max_calls": "2"}, {"timeout_seconds": 0}, {"name": "a b"}):
        with pytest.raises(ConfigError):
            subagent("research", **bad)


@asynccontextmanager
async def two_nodes(simulation, options):
    options = {"config": config(), "database": URL, **options}
    with closing(SimulatedServer()) as server, connecting_to(server, simulation):
        async with (
            simulation.open_runtime(**options) as first,
            simulation.open_runtime(**options) as second,
        ):
            yield server, first, second


def test_an_abort_and_an_erasure_through_another_node_reach_the_child():
    async def trial(simulation):
        team = Team()
        team.child.script.append(call("dig", seconds=100))
        async with two_nodes(simulation, team.options()) as (server, first, second):
            await first.route(CHAT).send("where?")
            await until(lambda: team.began)
            with trio.fail_after(30):
                assert len((await second.route(CHAT).erase()).subagents) == 1
            assert team.cancelled
            assert b"PINEAPPLE" not in b"".join(server.transcripts.values())

    simulate(trial)


def test_a_child_that_another_node_parked_earlier_is_not_timed_out(monkeypatch):
    key, task = "agent:research:subagent:1", ASK.arguments["task"]
    monkeypatch.setattr("turnkeeper.runs.subagents.child_of", lambda *_: (key, "task"))

    async def trial(simulation):
        team = Team()
        team.parent.script[0] = lambda request: _after(100, ASK)
        team.child.otherwise = ModelError("overloaded", "Busy.")
        async with two_nodes(simulation, team.options(timeout_seconds=30)) as (_, first, second):
            run = await first.session().send("where?")
            request = Request(text=task, parents=(ParentRun(run.session_key, run.id),))
            child = await second.session(key).submit(request, "task")
            await trio.sleep(300)
            assert child.parked
            team.child.otherwise = "It is in Leeds."
            assert (await run.reply()).text == "re: It is in Leeds."

    simulate(trial)


async def test_the_ledger_charges_a_child_to_its_chat_and_sender(world, team):
    async with team.open() as runtime:
        chat = runtime.route(CHAT)
        reply = await (await chat.send("where?", sender="u17")).reply()
        report = await runtime.usage("agent", session=chat.key, sender="slack:u17")
    assert {group.name: group.calls for group in report.groups} == {"main": 2, "research": 1}
    assert report.total.output == reply.usage.output


def test_from_threads_and_from_asyncio(tmp_path):
    def options():
        child = ScriptedModel("It is in Leeds.", ref="test/child")
        models = [ScriptedModel(ASK), child]
        return {"config": config(), "models": models, "tools": [subagent("research")]}

    with turnkeeper.open_runtime(tmp_path / "threads", **options()) as runtime:
        session = runtime.session()
        assert session.send("where?").reply().text == "re: It is in Leeds."
        session.patch(paused=True)
        assert session.say("Ana here.", sender="ana").reply().text == "Ana here."

    async def main():
        async with turnkeeper.open_runtime(tmp_path / "asyncio", **options()) as runtime:
            session = runtime.session()
            assert await say(session, "where?") == "re: It is in Leeds."
            assert (await (await session.say("Ana here.")).reply()).text == "Ana here."

    asyncio.run(main())
