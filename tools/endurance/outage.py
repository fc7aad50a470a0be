"""A provider's bad ten minutes, with a kill -9 of the gateway in the middle."""

import asyncio
import re
import time
from contextlib import closing, suppress
from urllib.parse import urlsplit

from tools.bench.client import Client
from tools.bench.script import expect
from tools.bench.trial import Trial
from tools.endurance.faults import Ledger

MAX_REQUESTS_WHILE_DOWN = 200
DRAIN_SECONDS = 600

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_BODY = b'{"error": {"message": "Service Unavailable"}}'
_UNAVAILABLE = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\n\r\n%s" % (len(_BODY), _BODY)
)


class FlakyProxy:
    """Passes requests on to the mock model. While it is down, it counts them and answers 503."""

    def __init__(self, model_url: str) -> None:
        self._model = urlsplit(model_url)
        self.is_down = False
        self.refused = 0

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, model = await asyncio.open_connection(self._model.hostname, self._model.port)

        async def pass_answers_back() -> None:
            with closing(writer), suppress(ConnectionError):
                while piece := await answers.read(1 << 16):
                    writer.write(piece)

        passing = asyncio.create_task(pass_answers_back())
        with closing(model), suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = _LENGTH.search(head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if self.is_down:
                    self.refused += 1
                    writer.write(_UNAVAILABLE)
                else:
                    model.write(head + body)
        await passing


async def outage(trial: Trial, minutes: float, sessions: int) -> None:
    """The model answers 503 for a while, and the gateway is killed halfway through."""
    proxy, ledger = FlakyProxy(trial.bench.model_url), Ledger()

    async def send_to_all(client: Client) -> None:
        await asyncio.gather(*(ledger.send(client, f"s{n}") for n in range(sessions)))

    async def report_at(share: float, client: Client) -> None:
        await asyncio.sleep(began + share * minutes * 60 - time.monotonic())
        parked = (await client.call("runtime.activity", limit=0))["parked"]
        print(
            f"{time.monotonic() - began:.0f} s: {parked:,} runs are parked, the model has had "
            f"{proxy.refused} requests, and the gateway uses {trial.memory_mb():.0f} MB.",
            flush=True,
        )
        expect("Parked runs", parked, sessions)

    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0, backlog=1024)
    with closing(server):
        await trial.prepare(url=f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1")
        client = await trial.start()
        await ledger.wait(client, await ledger.send(client, "before"))
        proxy.is_down, began = True, time.monotonic()
        await send_to_all(client)
        await send_to_all(client)
        await report_at(0.5, client)
        trial.kill()
        await send_to_all(client := await trial.start())
        await report_at(1, client)
        proxy.is_down, back_at = False, time.monotonic()
        async with asyncio.timeout(DRAIN_SECONDS):
            while (await client.call("runtime.activity", limit=0))["busy"]:  # noqa: ASYNC110
                await asyncio.sleep(0.5)
        print(f"The backlog took {time.monotonic() - back_at:.0f} s from the model's return.")
        await ledger.audit(trial, client)
    expect("The outcomes", set(ledger.outcomes.values()), {"ok"})
    expect("Requests while down", proxy.refused, min(proxy.refused, MAX_REQUESTS_WHILE_DOWN - 1))
