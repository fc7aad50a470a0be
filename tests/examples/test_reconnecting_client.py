import signal
import threading

import pytest

from tests.examples.waiting import PATIENCE_SECONDS, is_listening, until
from tests.mock_provider import Say

pytestmark = pytest.mark.examples


def test_each_message_is_printed_once_across_a_killed_gateway(provider, python, free_port):
    port, lines = free_port(), []
    gateway = python("-m", "turnkeeper", "gateway", "--port", port)
    until(lambda: is_listening(port))
    client = python("reconnecting_client.py", f"ws://127.0.0.1:{port}")
    reader = threading.Thread(target=lambda: [lines.append(line.strip()) for line in client.stdout])
    reader.start()

    provider.script("re: one", Say("Half of a", hold=threading.Event()))
    client.stdin.write("one\ntwo\n")
    until(lambda: len(provider.requests) == 2 and len(lines) == 3)
    gateway.kill()
    gateway.wait()
    client.stdin.write("three\n")
    python("-m", "turnkeeper", "gateway", "--port", port)
    until(lambda: "assistant: re: three" in lines)
    client.send_signal(signal.SIGINT)
    assert client.wait(PATIENCE_SECONDS) == 0
    reader.join()

    said = ("one", "two", "three")
    assert lines == [line for text in said for line in (f"user: {text}", f"assistant: re: {text}")]
