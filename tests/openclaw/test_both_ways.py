"""One state directory, handed back and forth between the real OpenClaw and Turnkeeper.

OpenClaw starts the sessions. Then, twice, Turnkeeper changes them and OpenClaw carries on: after a
clean stop, and after `kill -9` and `doctor --fix`. What OpenClaw then sends to the model is
compared with what Turnkeeper sends from a copy of the directory.
"""

import json
import re
import shutil
import threading
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

import turnkeeper
from tests.mock_provider import Fail, MockProvider, Say
from tests.openclaw.programs import PATIENCE_SECONDS, TOKEN, Home, free_port
from tests.world import say
from turnkeeper.client import connect
from turnkeeper.transcript.stand_ins import STOPPED

pytestmark = pytest.mark.openclaw

ENDINGS = ("stop", "kill")
FILLER = " word" * 400
CLOCK_PREFIX = re.compile(r"^\[\w{3} [\d-]{10} [\d:]{5} UTC\] ")
KEYS = {
    "tool": "agent:main:main",
    "interrupted": "agent:main:interrupted",
    "compacted": "agent:main:compacted",
    "rotated": "agent:rotating:main",
    "reset": "agent:main:reset",
}


def settings(provider):
    config = provider.config(name="mock", compat={"supportsUsageInStreaming": True})
    config["models"]["mode"] = "replace"
    config["agents"]["list"] = [{"id": "main"}, {"id": "rotating"}]
    config["agents"]["defaults"] |= {
        "skipBootstrap": True,
        "heartbeat": {"every": "0m"},
        "memorySearch": {"enabled": False},
    }
    return config | {
        "browser": {"enabled": False},
        "skills": {"allowBundled": ["none"]},
        "tools": {"allow": ["read", "write"]},
        "session": {"reset": {"mode": "idle", "idleMinutes": 600}},  # It may be four o'clock.
    }


OUR_SETTINGS = {
    "agents": {
        "list": [
            {"id": "main", "compaction": {"keepRecentTokens": 100}},
            {"id": "rotating", "compaction": {"truncateAfterCompaction": True}},
        ]
    }
}


def steps(request):
    """A request's conversation, less the time prefix and the words that lead into a summary."""
    found = []
    for message in request["messages"][1:]:
        content = message.get("content") or []
        for text in [content] if isinstance(content, str) else [part["text"] for part in content]:
            text = CLOCK_PREFIX.sub("", text)
            found.append((message["role"], text[max(text.find("<summary>"), 0) :]))
        for call in message.get("tool_calls") or ():
            found.append((call["function"]["name"], json.loads(call["function"]["arguments"])))
    return found


def without_our_own(sent):
    """OpenClaw sends no call to a tool that it lacks, nor its result, nor our note on an abort."""
    sent = [step for step in sent if step != ("user", STOPPED)]
    calls = {at for at, (name, _) in enumerate(sent) if name == "memory_append"}
    return [step for at, step in enumerate(sent) if not {at, at - 1} & calls]


@asynccontextmanager
async def talking(home, provider):
    """Yields a client, and a function that takes a turn and returns what the model was sent."""
    async with connect(home.url, token=TOKEN, timeout_seconds=PATIENCE_SECONDS) as client:

        async def turn(key, text, *answers):
            provider.script(*answers, "Noted.")
            run = await client.send(key, text, idempotency_key=str(uuid.uuid4()))
            with trio.fail_after(PATIENCE_SECONDS):
                assert (await run.reply()).text == "Noted."
            return steps(provider.requests[-1])

        yield client, turn


async def openclaw_begins(home, provider):
    (home.state / "workspace/plan.txt").write_text("Sail at dawn.")
    async with talking(home, provider) as (_, turn):
        await turn(KEYS["tool"], "Read the plan.", Say(calls=[("read", {"path": "plan.txt"})]))
        for name in KEYS.keys() - {"tool"}:
            await turn(KEYS[name], f"OpenClaw began {name}.")


async def turnkeeper_changes(home, provider, ending, process):
    """Returns the first request of each session."""
    async with talking(home, provider) as (client, turn):
        first = {name: await turn(key, f"Before the {ending}.") for name, key in KEYS.items()}

        calls = [Say(calls=[("memory_append", {"text": ending})]), Say(calls=[("read", {})])]
        await turn(KEYS["tool"], "Take a note, and read.", *calls)

        provider.script(Say("Half of a", hold=threading.Event()))
        run = await client.send(KEYS["interrupted"], "This one is aborted.")
        await asked(provider, "This one is aborted.")
        assert await client.abort(KEYS["interrupted"]) == (run.id,)
        provider.script(Fail(400, "That will not do."))
        with pytest.raises(turnkeeper.RunFailedError):
            await (await client.send(KEYS["interrupted"], "This one fails.")).reply()

        for name in ("compacted", "rotated"):
            await turn(KEYS[name], f"A long message.{FILLER}")
            await turn(KEYS[name], f"The last before the {ending}.")
            provider.script(f"A summary, made before the {ending}.")
            assert (await client.call("sessions.compact", key=KEYS[name]))["compacted"]

        if ending == "kill":
            provider.script(Say("Half of a", hold=threading.Event()))
            await client.send("unanswered", "This one is cut off.")
            await asked(provider, "This one is cut off.")
        # These come last, so that a kill finds their rows in the journal only.
        parent = KEYS["compacted"]
        await client.call(
            "sessions.create", key=f"fork-{ending}", parentSessionKey=parent, fork=True
        )
        await client.call("sessions.reset", key=KEYS["reset"])
        if ending == "kill":
            process.kill()
        return first


async def asked(provider, text):
    with trio.fail_after(PATIENCE_SECONDS):
        while steps(provider.requests[-1])[-1] != ("user", text):  # noqa: ASYNC110
            await trio.sleep(0.02)
    await trio.sleep(0.3)  # For the first words to stream.


async def turnkeeper_would_send(state, provider, keys):
    sent = {}
    async with turnkeeper.open_runtime(state) as runtime:
        for run in runtime.session("unanswered").active_runs():
            await run.reply()
        for name, key in keys.items():
            await say(runtime.session(key), "Are you there?")
            sent[name] = steps(provider.requests[-1])
    return sent


async def openclaw_sends(home, provider, keys):
    async with talking(home, provider) as (_, turn):
        return {name: await turn(key, "Are you there?") for name, key in keys.items()}


def rows(home):
    stores = home.state.glob("agents/*/sessions/sessions.json")
    return {key: row for store in stores for key, row in json.loads(store.read_bytes()).items()}


@pytest.fixture(scope="module")
def trips(installed, tmp_path_factory):
    with MockProvider() as provider:
        home = Home(
            installed, tmp_path_factory.mktemp("home"), free_port(), config=settings(provider)
        )
        (home.state / "turnkeeper.json").write_text(json.dumps(OUR_SETTINGS))
        with home.serving(home.openclaw("gateway", "run")):
            trio.run(openclaw_begins, home, provider)
        return {ending: take_trip(home, provider, ending) for ending in ENDINGS}


def take_trip(home, provider, ending):
    trip = SimpleNamespace(rows_before=rows(home))
    with home.serving(home.turnkeeper("gateway")) as process:
        trip.first = trio.run(turnkeeper_changes, home, provider, ending, process)
    assert process.returncode == {"stop": 0, "kill": -9}[ending]
    copy = shutil.copytree(home.state, home.path / f"copy-{ending}", symlinks=True)
    keys = KEYS | {"fork": f"agent:main:fork-{ending}"}
    trip.ours = trio.run(turnkeeper_would_send, copy, provider, keys)
    if ending == "kill":
        trip.doctor = home.run(home.turnkeeper("doctor", "--fix"))
        keys["unanswered"] = "agent:main:unanswered"
    trip.rows_left = rows(home)
    with home.serving(home.openclaw("gateway", "run")):
        trip.theirs = trio.run(openclaw_sends, home, provider, keys)
    trip.rows_after = rows(home)
    return trip


def test_we_continue_what_openclaw_began(trips):
    assert trips["stop"].first["tool"] == [
        ("user", "Read the plan."),
        ("read", {"path": "plan.txt"}),
        ("tool", "Sail at dawn."),
        ("assistant", "Noted."),
        ("user", "Before the stop."),
    ]


@pytest.mark.parametrize("name", KEYS)
def test_we_continue_what_openclaw_added_to_our_files(trips, name):
    added = [("assistant", "Noted."), ("user", "Before the kill.")]
    assert trips["kill"].first[name] == trips["stop"].ours[name] + added


@pytest.mark.parametrize("name", [*KEYS, "fork"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_openclaw_sends_the_context_that_we_would(trips, ending, name):
    assert trips[ending].theirs[name] == without_our_own(trips[ending].ours[name])


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_change_shows_in_what_openclaw_sends(trips, ending):
    sent, probe = trips[ending].theirs, ("user", "Are you there?")
    assert [name for name, _ in sent["tool"][-5:]] == ["user", "read", "tool", "assistant", "user"]
    assert ("memory_append", {"text": ending}) in trips[ending].ours["tool"]
    lost = [("user", "This one is aborted."), ("user", "This one fails.")]
    assert sent["interrupted"][-3:] == [*lost, probe]
    for name in ("compacted", "rotated", "fork"):
        assert f"A summary, made before the {ending}." in sent[name][0][1]
    tail = [("user", f"The last before the {ending}."), ("assistant", "Noted."), probe]
    assert sent["compacted"][-3:] == sent["fork"][-3:] == tail
    assert sent["rotated"][1:] == sent["reset"] == [probe]


@pytest.mark.parametrize("ending", ENDINGS)
def test_openclaw_stays_in_the_transcripts_that_we_moved_to(trips, ending):
    def ids(rows):
        return {name: rows[key]["sessionId"] for name, key in KEYS.items()}

    trip = trips[ending]
    before, left = ids(trip.rows_before), ids(trip.rows_left)
    assert {name for name in KEYS if before[name] != left[name]} == {"rotated", "reset"}
    assert ids(trip.rows_after) == left


def test_a_message_that_the_kill_cut_off_is_listed_and_stays_in_the_context(trips):
    assert "This one is cut off." in trips["kill"].doctor
    assert trips["kill"].theirs["unanswered"] == [
        ("user", "This one is cut off."),
        ("user", "Are you there?"),
    ]
