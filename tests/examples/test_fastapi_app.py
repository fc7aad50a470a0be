import signal
import threading

import httpx2
import pytest

import turnkeeper
from tests.examples.waiting import PATIENCE_SECONDS, is_listening, until
from tests.mock_provider import Fail, Say

pytestmark = pytest.mark.examples


def test_users_chat_apart_stream_stop_and_are_seen_through_the_gateway(provider, python, free_port):
    port, gateway_port = free_port(), free_port()
    server = python(
        *("-m", "uvicorn", "fastapi_app:app", "--port", port, "--no-access-log"),
        OPENCLAW_GATEWAY_PORT=str(gateway_port),
    )
    until(lambda: is_listening(port))

    def user(name):
        url = f"http://127.0.0.1:{port}"
        return httpx2.Client(base_url=url, headers={"X-User": name}, timeout=PATIENCE_SECONDS)

    with user("u17") as u17, user("U17") as other:
        provider.script(Say(calls=[("open_ticket", {"problem": "A leak"})]), "I have told them.")
        for _ in range(2):
            sent = u17.post("/chat", json={"text": "It leaks."}, headers={"Idempotency-Key": "1"})
            assert sent.text == "I have told them."
        assert [each["messages"][-1]["content"] for each in provider.requests[1:]] == [
            "Opened ticket 1."
        ]

        provider.script(Say("Let me think", hold=threading.Event()))
        with other.stream("POST", "/chat", json={"text": "Why?"}) as response:
            pieces = response.iter_text()
            first = next(pieces)
            assert len(other.post("/stop").json()) == 1
            assert (first + "".join(pieces)).endswith("\n[aborted]")
        assert "leaks" not in str(provider.requests[-1])

        assert other.post("/chat", json={"text": "/reset"}).text == "re: /reset"
        assert other.post("/chat", json={"text": " "}).status_code == 400
        provider.script(Fail(401, "A secret detail."))
        assert other.post("/chat", json={"text": "Again?"}).text == "\n[auth]"
        assert u17.get("/history").json() == [
            {"role": "user", "text": "It leaks."},
            {"role": "assistant", "text": "I have told them."},
        ]

    with turnkeeper.connect(f"ws://127.0.0.1:{gateway_port}", token="a-test-token") as operator:
        assert len(operator.call("sessions.list")["sessions"]) == 2
    server.send_signal(signal.SIGINT)
    assert server.wait(PATIENCE_SECONDS) == 0
