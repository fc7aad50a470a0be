import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.examples.waiting import EXAMPLES
from tests.mock_provider import MockProvider


@pytest.fixture
def provider(monkeypatch):
    """The model of the default state directory, which is the one that the examples use."""
    with MockProvider() as provider:
        (state := Path(os.environ["OPENCLAW_STATE_DIR"])).mkdir()
        (state / "openclaw.json").write_text(json.dumps(provider.config()))
        monkeypatch.setenv("OPENCLAW_GATEWAY_TOKEN", "a-test-token")
        yield provider


@pytest.fixture
def free_port():
    def free_port():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    return free_port


@pytest.fixture
def python(provider):
    """Starts Python in the examples' folder. What still runs at the end of the test is killed."""
    with ExitStack() as stack:

        def start(*arguments, **environment):
            process = subprocess.Popen(
                [sys.executable, "-B", *map(str, arguments)],
                cwd=EXAMPLES,
                env={**os.environ, **environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                bufsize=1,
                preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start
