import json
import os
import sqlite3
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest

import turnkeeper
from tests.examples.waiting import EXAMPLES, PATIENCE_SECONDS, is_listening, until
from tests.mock_provider import Say

pytestmark = pytest.mark.examples


@contextmanager
def channel():
    """Takes messages only with the secret. Yields its URL, and what it has taken, by id."""
    posted = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sms = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if is_ours := self.headers["x-secret"] == "shared":
                posted[sms["id"]] = (sms["to"], sms["text"])
            self.send_response(204 if is_ours else 403)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posted
        server.shutdown()


def test_the_example_is_short():
    assert len((EXAMPLES / "shop/shop.py").read_text().splitlines()) < 120


def test_a_day_in_the_shop(provider, python, free_port, tmp_path):
    port, gateway_port, path = free_port(), free_port(), tmp_path / "shop.db"
    gateway, secret = f"ws://127.0.0.1:{gateway_port}", os.environ["OPENCLAW_GATEWAY_TOKEN"]

    def start(export_seconds):
        shop = python(
            *("-m", "uvicorn", "--app-dir", "shop", "shop:web", "--port", port, "--no-access-log"),
            OPENCLAW_GATEWAY_PORT=str(gateway_port),
            CHANNEL_URL=url,
            CHANNEL_SECRET="shared",
            SHOP_DB=str(path),
            EXPORT_SECONDS=export_seconds,
        )
        until(lambda: is_listening(port))
        return shop

    def text(words, secret="shared"):
        sms, headers = {"from": "+1555", "id": words, "text": words}, {"X-Secret": secret}
        address = f"http://127.0.0.1:{port}/sms"
        return httpx2.post(address, json=sms, headers=headers, timeout=PATIENCE_SECONDS).status_code

    def hears(words, to="+1555"):
        until(lambda: any(to == who and words in said for who, said in list(posted.values())))

    def sql(statement):
        with closing(sqlite3.connect(path)) as database, database:
            return database.execute(statement).fetchall()

    def last_sent():
        return provider.requests[-1]["messages"][-1]["content"]

    with channel() as (url, posted):
        shop = start(export_seconds="3600")
        sql("INSERT INTO orders VALUES ('1042', '+1555', 'kettle', 80), ('7', 'u2', 'mug', 9)")
        assert text("Forged", secret="guess") == 403
        provider.script(Say(calls=[("refund", {"number": "1042", "dollars": 80})]), "I have asked.")
        text("Refund 1042")
        hears("I have asked.")
        hears("Approve refund", to="staff")
        provider.script(Say(calls=[("export_orders", {})]), "It is on its way.")
        text("And export my orders")
        hears("It is on its way.")
        shop.kill()
        shop.wait()

        provider.script("Here is your export.")
        start(export_seconds="0")
        hears("Here is your export.")
        assert '["1042","kettle",80]' in last_sent()
        assert sql("SELECT * FROM refunds") == []
        with turnkeeper.connect(gateway, token=secret) as staff:
            (wait,) = staff.waits.list()
            provider.script("You have your money back.")
            for _ in range(2):
                assert staff.waits.approve(wait, by="ana").reply().text.endswith("money back.")
            hears("You have your money back.")
            assert sql("SELECT number, dollars FROM refunds") == [("1042", 80)]

            staff.call("sessions.patch", key=wait.session_key, paused=True)
            asked = len(provider.requests)
            text("I want a person")
            staff.say(wait.session_key, "Ana here.", sender="ana").reply()
            hears("Ana here.")
            assert len(provider.requests) == asked
            made = staff.call("tokens.create", sessions="web:u2:*", sender={"id": "u2"})

        with turnkeeper.connect(gateway, token=made["secret"]) as customer:
            provider.script(Say(calls=[("refund", {"number": "1042", "dollars": 5})]), "Not yours.")
            customer.send("web:u2:chat", "Refund 1042").reply()
            assert "no such order" in last_sent()
            provider.script(Say(calls=[("research", {"task": "Mugs"})]), "Blue is best.", "Blue.")
            assert customer.send("web:u2:chat", "Which mug?").reply().text == "Blue."
            assert "Blue is best." in last_sent()
