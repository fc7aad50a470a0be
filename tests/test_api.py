import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import turnkeeper
from turnkeeper import blocking, client
from turnkeeper.runtime.background.cron.service import Cron
from turnkeeper.runtime.services import events as all_events
from turnkeeper.storage.files.writer import TranscriptWriter

ROOT = Path(__file__).parents[1]

NAMES = {
    turnkeeper: """
        open_runtime open_gateway asgi_app connect lock_transcript tool blocking cron events
        subagent
        Runtime Session Run Gateway Deliveries Delivery Inbound Sender ToolContext
        Request Reply Outcome Query QuotaError SessionInfo Row Entry
        UserMessage AssistantMessage ToolResultMessage Text Image ToolCall Usage
        Spend UsageReport SearchResults SessionHit Past
        Model ModelInfo ModelRequest Completion
        Plugins CompactionRequest CompactionResult CancelCompaction Summary
        ModelCall ModelCallResult RefuseCall
        TurnkeeperError ConfigError InvalidRequestError UnavailableError SessionBusyError
        StorageError TranscriptRetiredError ModelError CompactionError RunFailedError
        RunAbortedError ToolError
        App Document Settings Tool ToolUse ToolUseResult Wait Waits
    """,
    turnkeeper.cron: """
        NewJob Job At Every Expression AgentTurn SystemEvent Delivery
        JobPatch PayloadPatch DeliveryPatch JobQuery RunQuery CronEvent
    """,
    turnkeeper.events: """
        Event RunStarted TextStreamed ToolStarted FellBack RunEnded EntryStored
        RunParked RunResumed WaitChanged
        ToolProgressed ToolFinished RowChanged CompactionStarted CompactionEnded Notice
    """,
    blocking: "Runtime Session Run Gateway Deliveries Cron Client TranscriptWriter Waits",
}
TWINS = {
    blocking.Runtime: turnkeeper.Runtime,
    blocking.Session: turnkeeper.Session,
    blocking.Run: turnkeeper.Run,
    blocking.Gateway: turnkeeper.Gateway,
    blocking.Deliveries: turnkeeper.Deliveries,
    blocking.Waits: turnkeeper.Waits,
    blocking.Cron: Cron,
    blocking.Client: client.Client,
    blocking.TranscriptWriter: TranscriptWriter,
}


def methods(kind):
    found = inspect.getmembers(kind, inspect.isfunction)
    return {name: method for name, method in found if name[0] != "_" and name != "serve"}


@pytest.mark.parametrize("module", NAMES, ids=lambda module: module.__name__)
def test_the_public_names_are_these(module):
    assert sorted(module.__all__) == sorted(NAMES[module].split())
    assert all(getattr(module, name) for name in module.__all__)


def test_a_name_that_is_not_public_is_not_there():
    assert not hasattr(turnkeeper, "Supervisor")
    assert not hasattr(turnkeeper.api, "Supervisor")


def test_every_event_is_public():
    assert {kind.__name__ for kind in all_events.Event.__args__} < set(turnkeeper.events.__all__)


@pytest.mark.parametrize("twin", TWINS, ids=lambda twin: twin.__name__)
def test_every_method_has_its_line_in_blocking(twin):
    def parameters(method):
        return [(it.name, it.default) for it in inspect.signature(method).parameters.values()]

    real = {name: parameters(method) for name, method in methods(TWINS[twin]).items()}
    assert not real.keys() - methods(twin).keys(), "Add these to turnkeeper/blocking.py."
    assert {name: parameters(methods(twin)[name]) for name in real} == real


def test_a_trio_program_loads_neither_the_bridge_nor_websockets(tmp_path):
    program = """
import sys, trio, turnkeeper
async def main():
    async with turnkeeper.open_runtime(sys.argv[1]):
        print(*{"turnkeeper.bridge.loop", "trio_websocket"} & sys.modules.keys())
trio.run(main)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]) == b"\n"


TYPED = """
from typing import assert_type
import turnkeeper
from turnkeeper import Delivery, Reply, Row, blocking, cron

async def with_a_loop() -> None:
    async with turnkeeper.open_runtime("state", drain_seconds=1) as runtime:
        assert_type(await runtime.session().send("hi"), turnkeeper.Run)
        async with turnkeeper.open_gateway(runtime) as gateway, turnkeeper.connect("ws:") as client:
            assert_type(gateway.port, int)
            assert_type(await (await client.send("main", "hi")).reply(), Reply)

with turnkeeper.open_runtime() as runtime, turnkeeper.open_gateway(runtime) as gateway:
    assert_type(runtime, turnkeeper.blocking.Runtime)
    assert_type(gateway, blocking.Gateway)
    run = (session := runtime.session()).send("hi", sender="u17")
    assert_type(run.reply(), Reply)
    assert_type(list(run.stream()), list[str])
    assert_type(next(runtime.deliveries()), Delivery)
    assert_type(session.branch("id").create(parent=session, label="copy"), Row)
    assert_type(runtime.cron.get("id"), cron.Job)
    assert_type(turnkeeper.cron.Every(1000), cron.Every)
    session.send("hi", colour="red")  # type: ignore[call-arg]
    session.patch(pinned="yes")  # type: ignore[arg-type]

turnkeeper.open_runtime(tool=[])  # type: ignore[call-arg]
"""


@pytest.mark.examples
def test_a_type_checker_follows_both_kinds_of_program_and_the_examples(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent"]
    examples = sorted(ROOT.glob("docs/examples/*.py"))
    checked = subprocess.run(
        [*command, "--cache-dir", tmp_path, program, *examples], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout
