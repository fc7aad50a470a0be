"""A scriptable model server on loopback, which refuses what a real one would.

    with MockProvider() as provider:
        provider.script("Hello.", Say(calls=[("find", {"n": 1})]), Fail(429, "Slow down."))
        (state_dir / "openclaw.json").write_text(json.dumps(provider.config()))
        ...
        assert provider.requests[0]["messages"][-1]["content"] == "hi"

Once the script is used up, `provider.respond(body)` answers: by default, `re: <last user text>`.
It runs in threads, so it serves trio tests and subprocesses alike.

It speaks all four APIs, and checks every request by the rules of its API. With `vendor`, it also
keeps that provider's own rules and answers in its manner. Both are in `tests/vendors`.
"""

import json
import socket
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.vendors.checks import complaints
from tests.vendors.streams import AFTER_TEXT, STREAMS, Asked
from tests.vendors.streams import sse as sse

APIS = ("openai-completions", "openai-responses", "anthropic-messages", "ollama")
_API_BY_PATH = dict(zip(("completions", "responses", "messages", "chat"), APIS, strict=True))


@dataclass
class Say:
    """A streamed reply, a word at a time."""

    text: str = ""
    calls: list = field(default_factory=list)
    """Pairs of a tool's name and its arguments."""
    thinking: str = ""
    signature: str = ""
    prompt_tokens: int | None = None
    """By default, a quarter of the request's bytes."""
    cached_tokens: int = 0
    cut_off: bool = False
    """End as a reply does that reaches its output limit."""
    ending: str | None = None
    """The API's own word for why the reply stopped, in place of the usual one."""
    hold: threading.Event | None = None
    """After the text, wait for this. The server's shutdown ends the wait too."""
    drop: bool = False
    """After the text, hang up."""


@dataclass
class Fail:
    """An error. Text is put in OpenAI's envelope; a dict is the whole body."""

    status: int
    body: str | dict = "The server had an error."
    headers: dict = field(default_factory=dict)


@dataclass
class Raw:
    """A 200 whose body is these pieces of bytes."""

    pieces: list


def last_user_text(body):
    messages = body.get("messages") or body["input"]
    content = next(m["content"] for m in reversed(messages) if m.get("role") == "user")
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


class MockProvider:
    def __init__(self, *, context_window=None, api_key=None, tls=None, vendor=None, sdk_types=None):
        self.vendor = vendor
        self.sdk_types = sdk_types
        """`tests.vendors.sdk_types`, to check requests and answers against the SDKs too."""
        self.refused = []
        """The complaints and the body of each request that broke a rule."""
        self.issued = {}
        self.context_window = context_window
        """If set, a request of more than four bytes for each token is refused as too long."""
        self.api_key = api_key
        """If set, any other key is refused."""
        self.respond = lambda body: f"re: {last_user_text(body)}"
        self.documents = {}
        """What GET answers, by path."""
        self.requests = []
        """The body of each POST, parsed. `raw_requests`, `headers` and `paths` run beside it."""
        self.raw_requests, self.headers, self.paths = [], [], []
        self.connections = []
        self._script = deque()
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_address[1]
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.base_url = f"{self.origin}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._server.shutdown()
        self.hang_up()
        self._server.server_close()

    def script(self, *answers):
        """Queue answers for the next requests: text, `Say`, `Fail` or `Raw`."""
        self._script.extend(answers)

    def hang_up(self):
        """Close every connection, as a server does with idle ones."""
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def config(self, api=APIS[0], **model):
        """An `openclaw.json` whose model, `mock/mock`, is this server."""
        model = {"id": "mock", "contextWindow": self.context_window or 200_000, **model}
        block = {"baseUrl": self.base_url, "apiKey": self.api_key or "test-key", "api": api}
        return {
            "models": {"providers": {"mock": {**block, "models": [model]}}},
            "agents": {"defaults": {"model": {"primary": f"mock/{model['id']}"}}},
        }

    def _answer(self, api, path, headers, raw, body):
        with self._lock:
            self.raw_requests.append(raw)
            self.headers.append(headers)
            self.paths.append(path)
            self.requests.append(body)
            key = headers.get("x-api-key") or headers.get("authorization", "").split(" ")[-1]
            key = headers.get("api-key") if self.vendor == "azure" else key
            if self.api_key and key != self.api_key:
                return Fail(401, f"Incorrect API key provided: {key}.")
            found = list(complaints(self.vendor, api, body, self.issued))
            if self.sdk_types:
                found += self.sdk_types.request_complaints(self.vendor, api, body)
            if found:
                self.refused.append((found, body))
                return Fail(400, found[0])
            if self.context_window and len(raw) // 4 > self.context_window:
                return Fail(
                    400,
                    f"This model's maximum context length is {self.context_window} tokens. "
                    f"However, your messages resulted in {len(raw) // 4} tokens.",
                )
            if self._script:
                return self._script.popleft()
        return self.respond(body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        with suppress(OSError):  # Clients hang up, in aborts and kills.
            raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.provider = self.server.provider
        self.provider.connections.append(self.connection)

    def log_message(self, *_):
        pass

    def do_GET(self):
        document = self.provider.documents.get(self.path)
        self._send(200 if document else 404, document or {})

    def do_POST(self):
        length = int(self.headers["content-length"])
        if len(raw := self.rfile.read(length)) < length:
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        provider, body = self.provider, json.loads(raw)
        api = _API_BY_PATH[self.path.partition("?")[0].rpartition("/")[2]]
        answer = provider._answer(api, self.path, headers, raw, body)
        if isinstance(answer, Fail):
            is_text = isinstance(answer.body, str)
            error = {"error": {"message": answer.body}} if is_text else answer.body
            self._send(answer.status, error, answer.headers)
        elif isinstance(answer, Raw):
            self._stream(answer.pieces, Say())
        else:
            say = Say(answer) if isinstance(answer, str) else answer
            tokens = len(raw) // 4 if say.prompt_tokens is None else say.prompt_tokens
            asked = Asked(provider.vendor, body, len(provider.requests), tokens, provider.issued)
            pieces = list(STREAMS[api](say, asked))
            for piece in pieces if provider.sdk_types else ():
                if piece is not AFTER_TEXT:
                    provider.sdk_types.check_event(provider.vendor, api, piece)
            self._stream(pieces, say)

    def _send(self, status, document, headers=None):
        body = json.dumps(document).encode()
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def _stream(self, pieces, say):
        self.send_response(200)
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            if piece is not AFTER_TEXT:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
                continue
            while say.hold and not say.hold.wait(0.02) and not self.provider._closing.is_set():
                pass
            if say.drop:
                self.close_connection = True
                return
        self.wfile.write(b"0\r\n\r\n")
