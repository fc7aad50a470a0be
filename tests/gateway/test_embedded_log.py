import json
import logging

import pytest

import turnkeeper
from tests.world import say
from turnkeeper import ModelError, RunFailedError
from turnkeeper.server import logs
from turnkeeper.testing import ScriptedModel


async def test_an_embedded_gateway_logs_its_own_runtime_and_leaves_the_programs_log_alone(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logs, "_FLUSH_SECONDS", 60)
    ours, models = (
        logging.getLogger("turnkeeper"),
        [ScriptedModel(otherwise=ModelError("auth", "."))],
    )
    monkeypatch.setattr(ours, "level", logging.NOTSET)
    async with (
        turnkeeper.open_runtime(tmp_path / "a", models=models) as runtime,
        turnkeeper.open_runtime(tmp_path / "b", models=models) as other,
        turnkeeper.open_gateway(runtime, port=0),
    ):
        for session in (runtime.session("here"), other.session("elsewhere")):
            with pytest.raises(RunFailedError):
                await say(session, "hi")
        logging.getLogger("turnkeeper.test").warning("For both.")
    text = (tmp_path / "a/turnkeeper/gateway.log").read_text()
    records = [json.loads(line) for line in text.splitlines()]
    assert {record.get("session_key") for record in records} == {None, "agent:main:here"}
    assert [record["level"] for record in records if "failed" in record["event"]][-1] == "info"
    assert records[-1]["event"] == "For both."
    assert caplog.messages.count("For both.") == 1
    assert all(record.levelno >= logging.WARNING for record in caplog.records)
    assert (ours.level, ours.propagate, ours.handlers) == (logging.NOTSET, True, [])
