"""The real OpenClaw 2026.9 holds conversations, and Turnkeeper imports them while it runs.

Then both are sent one more message in each session, and their requests to the model are compared.
"""

import json
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

import turnkeeper
from tests.mock_provider import MockProvider, Say
from tests.openclaw.programs import NEW, PATIENCE_SECONDS, TOKEN, Home, free_port
from tests.openclaw.test_both_ways import FILLER, steps
from tests.stores import holding
from tests.world import say
from turnkeeper.client import connect
from turnkeeper.cron import JobQuery

pytestmark = pytest.mark.openclaw

NAMES = ("main", "compacted", "fork", "reset")
PROBE = "Are you there?"


def settings(provider):
    config = provider.config(name="mock", compat={"supportsUsageInStreaming": True})
    config["models"]["mode"] = "replace"
    config["agents"]["entries"] = {"main": {}}
    config["agents"]["defaults"] |= {
        "skipBootstrap": True,
        "heartbeat": {"every": "0m"},
        "compaction": {
            "mode": "default",
            "keepRecentTokens": 100,
            "memoryFlush": {"enabled": False},
        },
    }
    return config | {
        "browser": {"enabled": False},
        "skills": {"allowBundled": ["none"]},
        "tools": {"allow": ["read", "write"]},
    }


def conversation(request):
    """Less what OpenClaw adds about its own process, which it does not store."""
    return [
        (name, said.partition("\n\nRuntime: ")[0] if name == "user" else said)
        for name, said in steps(request)
        if not str(said).startswith(("Runtime: ", "<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>"))
    ]


@asynccontextmanager
async def talking(home, provider):
    """Yields a client, and a function that takes a turn and returns what the model was sent."""
    async with connect(home.url, token=TOKEN, timeout_seconds=PATIENCE_SECONDS) as client:

        async def turn(name, text, *answers):
            provider.script(*answers)
            run_id, key = str(uuid.uuid4()), f"agent:main:{name}"
            await client.call("chat.send", sessionKey=key, message=text, idempotencyKey=run_id)
            ended = await client.call("agent.wait", runId=run_id, timeoutMs=PATIENCE_SECONDS * 1000)
            assert ended["status"] == "ok"
            with trio.fail_after(PATIENCE_SECONDS):  # Until then, it would steer the next message.
                while await is_active(key):  # noqa: ASYNC110
                    await trio.sleep(0.1)
            return conversation(provider.requests[-1])

        async def is_active(key):
            listed = (await client.call("sessions.list"))["sessions"]
            return any(row["key"] == key and row["hasActiveRun"] for row in listed)

        yield client, turn


async def openclaw_talks(home, provider):
    (home.state / "workspace/plan.txt").write_text("Sail at dawn.")
    async with talking(home, provider) as (client, turn):
        await turn("main", "Read the plan.", Say(calls=[("read", {"path": "plan.txt"})]))
        for text in (f"The anchor is rusty.{FILLER}", f"So is the chain.{FILLER}", "The last."):
            await turn("compacted", text)
        assert (await client.call("sessions.compact", key="agent:main:compacted"))["compacted"]
        await turn("compacted", "After the summary.")
        fork = {"key": "agent:main:fork", "parentSessionKey": "agent:main:compacted", "fork": True}
        await client.call("sessions.create", **fork)
        await turn("reset", "My locker is number 12.")
        await client.call("sessions.reset", key="agent:main:reset")
        await turn("reset", "After the reset.")
        await turn("gone", "This one is deleted.")
        await client.call("sessions.delete", key="agent:main:gone")
        await client.call(
            "cron.add",
            name="Report",
            schedule={"kind": "cron", "expr": "0 7 1 1 *"},
            sessionTarget="isolated",
            wakeMode="now",
            payload={"kind": "agentTurn", "message": "Report."},
            delivery={"mode": "none"},
        )


async def openclaw_sends(home, provider):
    async with talking(home, provider) as (_, turn):
        return {name: await turn(name, PROBE) for name in NAMES}


async def turnkeeper_goes_on(move, provider):
    async with turnkeeper.open_runtime(move.copy) as runtime:
        move.ours = {}
        for name in NAMES:
            await say(runtime.session(name), PROBE)
            move.ours[name] = conversation(provider.requests[-1])
        move.before_reset = await runtime.session("reset").search("locker")
        move.before_summary = await runtime.session("compacted").search("anchor")
        move.jobs = (await runtime.cron.list(JobQuery(include_disabled=True))).jobs


@pytest.fixture(scope="module")
def move(installed, tmp_path_factory):
    with MockProvider() as provider:
        provider.respond = lambda body: "Noted." if body.get("tools") else "A summary."
        folder = tmp_path_factory.mktemp("home")
        home = Home(installed, folder, free_port(), NEW, settings(provider))
        move = SimpleNamespace(copy=folder / "copy")
        with home.serving(home.openclaw("gateway", "run")):
            trio.run(openclaw_talks, home, provider)
            command = home.turnkeeper("import", home.state, "--state-dir", move.copy, "--json")
            move.report = json.loads(home.run(command))
            move.theirs = trio.run(openclaw_sends, home, provider)
        trio.run(turnkeeper_goes_on, move, provider)
        return move


@pytest.mark.parametrize("name", NAMES)
def test_we_send_the_context_that_openclaw_does(move, name):
    assert move.ours[name] == move.theirs[name]


def test_the_tool_call_the_compaction_and_the_reset_show_in_that_context(move):
    assert move.ours["main"][1:3] == [("read", {"path": "plan.txt"}), ("tool", "Sail at dawn.")]
    for name in ("compacted", "fork"):
        assert "A summary." in move.ours[name][0][1]
        assert "anchor" not in str(move.ours[name])
    after = [("user", "After the reset."), ("assistant", "Noted."), ("user", PROBE)]
    assert move.ours["reset"] == after


def test_search_finds_what_was_said_before_the_reset_and_the_summary(move):
    assert "My locker is number 12." in [hit.text for hit in move.before_reset]
    assert any("The anchor is rusty." in hit.text for hit in move.before_summary)


def test_the_job_and_the_archive_come_and_nothing_is_left_to_do(move):
    assert [(job.name, job.enabled) for job in move.jobs] == [("Report", False)]
    [archive] = holding(move.copy, "This one is deleted.")
    assert ".jsonl.deleted." in archive
    assert [move.report[name] for name in ("sessions", "lost", "problems")] == [4, [], []]
