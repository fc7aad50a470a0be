"""State directories that OpenClaw wrote, opened from another place."""

import json
import re
import shutil

import pytest

from tests.world import say
from turnkeeper.transcript.messages import AssistantMessage, ToolResultMessage

CLOCK_PREFIX = re.compile(r"^\[\w{3} [\d-]{10} [\d:]{5} UTC\] ")
FAILURE_PLACEHOLDER = re.compile(r"^\[assistant turn failed[^\]]*\]")


def summary_only(text):
    return text[text.index("<summary>") :] if "<summary>" in text else text


def theirs(messages):
    """What OpenClaw sent, less the commands and flush turns that we keep out of the context."""
    steps, flushing = [], False
    for message in messages[1:]:
        content = message.get("content") or ""
        parts = [content] if isinstance(content, str) else [part["text"] for part in content]
        if message["role"] == "user":
            for text in (CLOCK_PREFIX.sub("", part) for part in parts):
                flushing = text.endswith("runtime event.")
                if not flushing and not text.startswith("/"):
                    steps.append(("user", summary_only(text)))
        elif not flushing:
            calls = [
                (each["function"]["name"], json.loads(each["function"]["arguments"]))
                for each in message.get("tool_calls", ())
            ]
            steps.append((message["role"], FAILURE_PLACEHOLDER.sub("", "".join(parts)), *calls))
    return steps


def ours(messages):
    for message in messages:
        if isinstance(message, AssistantMessage):
            yield ("assistant", message.text, *((c.name, c.arguments) for c in message.tool_calls))
        else:
            role = "tool" if isinstance(message, ToolResultMessage) else "user"
            yield (role, summary_only(message.text))


@pytest.mark.parametrize("name", ["basic", "compact", "rotate"])
async def test_each_session_sends_what_openclaw_sent_and_keeps_its_fields(world, shared, name):
    source = shared / "openclaw/fixtures" / name
    shutil.copytree(source, world.state, copy_function=shutil.copyfile)
    for folder in (world.state, *world.state.rglob("*/")):
        folder.chmod(0o700)
    before = world.rows()
    world.clock.set("2027-01-01T23:30:00Z")
    models = {"mock/m1": world.model, "mock/m2": world.model}
    config = {"agents": {"defaults": {"workspace": str(world.state / "workspace")}}}
    expected = [json.loads(file.read_bytes()) for file in (source / "expected-context").iterdir()]
    assert len(expected) >= 7
    async with world.open(config, models=models) as runtime:
        for case in expected:
            session = runtime.session(case["sessionKey"])
            shown = [entry.id for entry in (await session.history()).entries]
            assert shown == [message["__openclaw"]["id"] for message in case["history"]], session
            await session.patch(archived=False)
            await say(session, case["probe"])
            assert list(ours(world.model.requests[-1].messages)) == theirs(case["messages"]), (
                session
            )
    for key, row in world.rows().items():
        for field in ("sessionId", "skillsSnapshot", "systemPromptReport", "compactionCheckpoints"):
            assert row.get(field) == before[key].get(field)
