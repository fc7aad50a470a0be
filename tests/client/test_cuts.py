"""A real gateway, a proxy that keeps cutting the line, and restarts."""

import random
from contextlib import suppress

import trio

from tests.client.scripted import TOKEN
from turnkeeper import open_runtime
from turnkeeper.client import connect
from turnkeeper.server.server import open_gateway
from turnkeeper.testing import InlineDisk, ScriptedModel

CUTS, RESTARTS, TURNS = 100, 3, 40
CONFIG = {
    "gateway": {"auth": {"token": TOKEN}},
    "agents": {
        "defaults": {"compaction": {"truncateAfterCompaction": True, "model": "test/short"}}
    },
}


async def test_a_client_that_is_cut_a_hundred_times_ends_with_exactly_the_transcript(
    tmp_path, nursery, monkeypatch
):
    monkeypatch.setattr("turnkeeper.client.backoff.FIRST_WAIT_SECONDS", 0.005)
    rng, upstream, cuts, restart = random.Random(1), {}, [], trio.Semaphore(0)

    async def serve():
        while True:
            models = [
                ScriptedModel(context_window=4096),
                ScriptedModel(otherwise="Words.", ref="test/short"),
            ]
            options = {"config": CONFIG, "disk": InlineDisk(), "drain_seconds": 0}
            async with (
                open_runtime(tmp_path, models=models, **options) as runtime,
                open_gateway(runtime, port=0) as gateway,
            ):
                upstream.update(port=gateway.port, runtime=runtime)
                await restart.acquire()

    async def copy(source, sink, scope, allowance):
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in source:
                await sink.send_all(data[:allowance])
                if (allowance := allowance - len(data)) <= 0:
                    cuts.append(True)
                    break
        scope.cancel()

    async def proxy(near):
        with suppress(OSError, KeyError):
            async with (
                await trio.open_tcp_stream("127.0.0.1", upstream["port"]) as far,
                trio.open_nursery() as both,
            ):
                both.start_soon(copy, near, far, both.cancel_scope, 10**9)
                both.start_soon(
                    copy,
                    far,
                    near,
                    both.cancel_scope,
                    rng.randint(3000, 7000) if len(cuts) < CUTS else 10**9,
                )

    nursery.start_soon(serve)
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, proxy, listeners)
    while not upstream:  # noqa: ASYNC110
        await trio.sleep(0.01)
    url, followed, turns = f"ws://127.0.0.1:{listeners[0].socket.getsockname()[1]}", [], 0

    async def talk():
        nonlocal turns
        while turns < TURNS or len(cuts) < CUTS:
            if turns % 10 == 5 and turns < 10 * RESTARTS:
                restart.release()
            await (await client.send("main", f"t{turns}" + " word" * 150)).reply()
            turns += 1
        await (await client.send("main", "last")).reply()

    with trio.fail_after(120):
        async with (
            connect(url, token=TOKEN) as client,
            client.follow("main", "") as messages,
            trio.open_nursery() as talking,
        ):
            talking.start_soon(talk)
            async for message in messages:
                followed.append(message)
                if message.text == "re: last":
                    break
    stored = [entry.id for entry in await upstream["runtime"].session().entries_after("")]
    assert [message.id for message in followed] == stored[: len(followed)]
    asked = [message.text.split()[0] for message in followed if message.role == "user"]
    assert asked == [*(f"t{number}" for number in range(turns)), "last"]
    assert sum(message.role == "assistant" for message in followed) == turns + 1
    assert len(list(tmp_path.rglob("*.jsonl"))) > 2
