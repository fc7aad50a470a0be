"""An HTTP client for a gateway on memory streams. It sends whatever a test likes."""

import json

import h11
import trio

from tests.gateway.peers import TOKEN
from turnkeeper import ModelError
from turnkeeper.testing import ScriptedModel


class Flaky(ScriptedModel):
    """Its first attempt fails after it has streamed "Wrong start"."""

    async def complete(self, request, on_text):
        if not self.requests:
            self.requests.append(request)
            on_text("Wrong start")
            await trio.sleep(1)
            raise ModelError("server_error", "Cut.")
        return await super().complete(request, on_text)


class Response:
    """Its body is read as it is asked for."""

    def __init__(self, stream, parser, head):
        self.stream, self._parser = stream, parser
        self.status = head.status_code
        self.headers = {name.decode(): value.decode() for name, value in head.headers}
        self.body = b""

    async def more(self):
        """Read the next piece of the body. Returns whether there was one."""
        event = await next_event(self.stream, self._parser)
        self.body += event.data if isinstance(event, h11.Data) else b""
        return isinstance(event, h11.Data)

    async def whole(self):
        while await self.more():
            pass
        return self

    async def until(self, text):
        while text.encode() not in self.body:
            assert await self.more(), self.body

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        lines = (line.removeprefix("data: ") for line in self.text.split("\n\n"))
        return [json.loads(line) for line in lines if line.startswith("{")]


class Web:
    def __init__(self, site, secret=TOKEN, address="127.0.0.1"):
        self._site, self._address = site, address
        self._headers = {"host": "localhost"} | (
            {"authorization": f"Bearer {secret}"} if secret else {}
        )

    async def open(self, verb, path, body=b"", headers=None):
        """Send a request on a new connection, and read only the head of its response."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = self._headers | {"content-length": str(len(data))} | (headers or {})
        stream, parser = self._site.dial(self._address), h11.Connection(h11.CLIENT)
        head = parser.send(h11.Request(method=verb, target=path, headers=list(headers.items())))
        await stream.send_all(head + data)
        return Response(stream, parser, await next_event(stream, parser))

    async def ask(self, verb, path, body=b"", headers=None):
        response = await (await self.open(verb, path, body, headers)).whole()
        await response.stream.aclose()
        return response

    async def get(self, path, headers=None):
        return await self.ask("GET", path, headers=headers)

    async def post(self, path, body=b"", headers=None):
        return await self.ask("POST", path, body, headers)

    async def rpc(self, method, /, **params):
        response = await self.post(f"/rpc/{method}", params)
        assert response.status == 200, response.text
        return response.json["payload"]

    async def for_user(self, user):
        made = await self.rpc("tokens.create", sessions=f"web:{user}:*", sender={"id": user})
        return Web(self._site, made["secret"])


async def next_event(stream, parser):
    with trio.fail_after(3000):
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(await stream.receive_some())
    return event


def ui_message(text, message_id="m1", parts=()):
    return {"id": message_id, "role": "user", "parts": [*parts, {"type": "text", "text": text}]}


def chat_post(text, message_id="m1", chat="c1", **more):
    return {"id": chat, "messages": [ui_message(text, message_id)], **more}


def completion(*texts, **more):
    """The texts are the user's and the assistant's in turn."""
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"model": "openclaw", "messages": messages, **more}
