"""Commands beside a program that has tools, instructions or agents in code."""

import json
import signal
import subprocess
import sys
import threading
import time

import pytest

import turnkeeper
from tests.mock_provider import Say
from turnkeeper.testing import ScriptedModel

SHOP = """
import {library}, turnkeeper

async def find_order(number: str) -> str:
    await {library}.sleep(0.001)
    return f"Order {{number}} is in Oslo."

app = turnkeeper.App(tools=[find_order], instructions="SHOP POLICY")
"""
LEAVES_A_FILE_OPEN = """
audit = open("audit.log", "w")
audit.write("Opened.")
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    sys.modules.pop("shop", None)


def assert_the_tool_runs(shell, *options):
    shell.provider.script(Say("", calls=[("find_order", {"number": "7"})]), "In Oslo.")
    assert shell("chat", *options, "-m", "Where is it?").stdout == "In Oslo.\n"
    sent = json.dumps(shell.provider.requests[-1])
    assert "SHOP POLICY" in sent
    assert "Order 7 is in Oslo." in sent


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_chat_loads_an_app_from_the_current_directory(shell, folder, library):
    (folder / "shop.py").write_text(SHOP.format(library=library))
    assert_the_tool_runs(shell, "--app", "shop:app")


def test_a_file_that_an_app_leaves_open_is_written_as_the_command_ends(shell, folder):
    (folder / "shop.py").write_text(SHOP.format(library="trio") + LEAVES_A_FILE_OPEN)
    words = ["chat", "--app=shop:app", "-m", "Hi", f"--state-dir={shell.state}"]
    subprocess.run([sys.executable, "-m", "turnkeeper", *words], check=True, capture_output=True)
    assert (folder / "audit.log").read_text() == "Opened."


def test_the_gateway_serves_an_app(shell, folder):
    (folder / "shop.py").write_text(SHOP.format(library="asyncio") + LEAVES_A_FILE_OPEN)
    words = ["gateway", "--port=0", "--app=shop:app", f"--state-dir={shell.state}"]
    command = [sys.executable, "-P", "-m", "turnkeeper", *words]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as gateway:
        try:
            assert any("Listening on" in line for line in gateway.stderr)
            assert_the_tool_runs(shell)
        finally:
            gateway.send_signal(signal.SIGTERM)
            gateway.stderr.read()
    assert gateway.returncode == 0
    assert (folder / "audit.log").read_text() == "Opened."


@pytest.mark.parametrize(
    ("reference", "cause"),
    [("shops:app", "no module shops"), ("shop:find_order", "no turnkeeper.App"), (":", "such as")],
)
def test_an_app_that_is_not_there_is_named(shell, folder, reference, cause):
    (folder / "shop.py").write_text(SHOP.format(library="trio"))
    assert cause in shell("chat", "--app", reference, "-m", "Hi", code=78).stderr


def test_chat_resumes_no_other_session(shell):
    shell.provider.script(Say("Held.", hold=threading.Event()))
    with turnkeeper.open_runtime(shell.state, drain_seconds=0) as runtime:
        runtime.session("ada").send("Refund me")
        while not shell.provider.requests:
            time.sleep(0.01)
    shell("chat", "-m", "Testing")
    assert len(shell.provider.requests) == 2
    assert shell.json("status")["unfinishedRuns"] == 1


def test_commands_know_an_agent_that_was_given_in_code_until_it_is_deleted(shell):
    config = {"agents": {"list": [{"id": "main"}, {"id": "florist"}]}}
    with turnkeeper.open_runtime(shell.state, models=[ScriptedModel()], config=config) as runtime:
        runtime.session("c17", "florist").send("Hello").reply()
    assert shell.keys("--all-agents") == shell.keys("--agent", "florist") == ["agent:florist:c17"]
    assert "florist" in shell("status").stdout
    shell("agents", "delete", "florist", "--force")
    assert "florist" not in shell("status").stdout
