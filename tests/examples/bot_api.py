"""A stand-in for Telegram's Bot API on loopback. Like it, it forgets an update once it is asked
for a later one."""

import json
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl

BOT = {"id": 1, "is_bot": True, "first_name": "Help", "username": "help_bot"}


class BotApi(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.unconfirmed = []
        self.sent = []
        """Pairs of a chat's id and a text."""
        self.refusals = deque()
        """The status of each of the next `sendMessage` calls; `None` leaves one unanswered."""
        self.forgets = True
        """With `False`, it is as if the bot had died just before each confirmation."""
        self._ids, self._changed = count(1), threading.Condition()
        self._closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def server_close(self):
        self._closing.set()
        self.shutdown()
        super().server_close()

    def write(self, person, text, group=None):
        with self._changed:
            number = next(self._ids)
            message = {
                "message_id": number,
                "date": 0,
                "from": {"id": person, "is_bot": False, "first_name": f"Customer {person}"},
                "chat": {"id": group or person, "type": "supergroup" if group else "private"},
                "text": text,
            }
            self.unconfirmed.append({"update_id": number, "message": message})
            self._changed.notify_all()

    def texts(self, chat):
        return [text for chat_id, text in self.sent if chat_id == chat]

    def get_me(self):
        return 200, BOT

    def get_updates(self, offset=0, **_):
        def waiting():
            return [each for each in self.unconfirmed if each["update_id"] >= int(offset)]

        with self._changed:
            if self.forgets:
                self.unconfirmed = waiting()
            return 200, self._changed.wait_for(waiting, timeout=0.5)

    def send_message(self, chat_id, text):
        if not (status := self.refusals.popleft() if self.refusals else 200):
            self._closing.wait()
        if status != 200 or len(text.encode("utf-16-le")) // 2 > 4096:
            return 400 if status == 200 else status or 500, None
        self.sent.append((int(chat_id), text))
        return 200, {"message_id": 0, "date": 0, "chat": {"id": int(chat_id), "type": "private"}}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        api, form = self.server, self.rfile.read(int(self.headers["content-length"])).decode()
        methods = {"getMe": api.get_me, "getUpdates": api.get_updates}
        method = {**methods, "sendMessage": api.send_message}[self.path.split("/")[-1]]
        status, result = method(**dict(parse_qsl(form)))
        answer = {"ok": status == 200, "result": result, "description": "Refused"}
        if status == 429:
            answer["parameters"] = {"retry_after": 1}
        with suppress(OSError):  # The bot has been killed.
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())
