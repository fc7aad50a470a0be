"""A message that really kills its process."""

import json
import signal
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, signal, sys, trio, turnkeeper
from turnkeeper.testing import ScriptedModel

async def answer(request):
    if request.messages[-1].text == "poison":
        await trio.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    await trio.sleep(0.4)
    return "fine"

async def main():
    models, keys = [ScriptedModel(otherwise=answer)], ("a", "poison", "z")
    async with turnkeeper.open_runtime(sys.argv[1], models=models) as runtime:
        runs = [await runtime.session(key).send(key, idempotency_key=key) for key in keys]
        print(json.dumps([(await run.outcome()).status for run in runs]))

trio.run(main)
"""


@pytest.mark.chaos
def test_it_ends_as_an_error_and_the_other_sessions_runs_finish(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    lives = [subprocess.run(command, capture_output=True, timeout=60) for _ in range(4)]
    assert [life.returncode for life in lives] == [-signal.SIGKILL] * 3 + [0]
    assert json.loads(lives[-1].stdout) == ["reply", "error", "reply"]
