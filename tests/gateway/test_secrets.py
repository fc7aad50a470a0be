import json
import logging

import trio

import turnkeeper
from tests.mock_provider import Fail, MockProvider
from turnkeeper.client import connect
from turnkeeper.server.server import open_gateway

KEY, HEADER, TOKEN = "sk-planted-0123456789", "planted-header-secret", "planted-gateway-token"


async def test_no_credential_reaches_a_log_an_event_an_error_or_a_file(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "turnkeeper")
    told = []
    with MockProvider() as provider:
        provider.script(
            "Hello.", Fail(401, f"Bad key {KEY}"), Fail(400, f"Bad header {HEADER} {KEY}")
        )
        config = provider.config() | {"gateway": {"auth": {"token": TOKEN}}}
        (block,) = config["models"]["providers"].values()
        block |= {"apiKey": KEY, "headers": {"X-Api-Secret": HEADER}}
        async with (
            turnkeeper.open_runtime(tmp_path, config=config) as runtime,
            open_gateway(runtime, port=0) as gateway,
            connect(gateway.url, token=TOKEN) as client,
        ):
            with runtime.listen(told.append), trio.fail_after(30):
                for text in ("one", "two", "three", "/status"):
                    told.append(await (await client.send("main", text)).outcome())
                for method in ("health", "status", "models.list", "agents.list", "sessions.list"):
                    told.append(await client.call(method))
                told += [client.hello, await client.history("main"), runtime.config]
        assert KEY in json.dumps(dict(provider.headers[0]))
    assert "Bad key" in repr(told)
    files = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    for secret in (KEY, HEADER, TOKEN):
        assert secret not in repr(told) + caplog.text + files.decode(errors="replace")
