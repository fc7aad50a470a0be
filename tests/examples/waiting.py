"""Waiting for other processes, which mock time cannot hurry."""

import socket
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
PATIENCE_SECONDS = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
