import random

import pytest
import trio

from turnkeeper.client import RefusedError, backoff


def message(number):
    return {"role": "user", "content": f"text {number}", "__openclaw": {"id": f"id{number}"}}


async def replay(peer, count):
    """Answer a subscription with at most `count` of the messages after the one it names."""
    request = await peer.request()
    start = int(request["params"]["after"].removeprefix("id") or -1) + 1
    await peer.answer(request, subscribed=True)
    for n in range(start, start + count):
        await peer.event("session.message", messageId=f"id{n}", message=message(n))


async def test_a_hundred_cuts_leave_no_gap_and_no_repeat(gateway, clock, nursery, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_WAIT_SECONDS", 0)
    counts = random.Random(1).choices(range(4), k=100)

    async def serve():
        for count in counts:
            await replay(peer := await gateway.peer(), count)
            await peer.cut()

    async with gateway.connect() as client:
        await gateway.peer()
        nursery.start_soon(serve)
        async with client.follow("main", after="") as messages:
            seen = [await anext(messages) for _ in range(sum(counts))]
    assert [(m.id, m.text) for m in seen] == [(f"id{n}", f"text {n}") for n in range(sum(counts))]


@pytest.mark.parametrize(("stored", "first"), [([message(6)], "id7"), ([], "id0")])
async def test_following_from_now_misses_nothing_before_its_first_message(
    gateway, clock, nursery, stored, first
):
    async def serve():
        peer = await gateway.peer()
        await peer.answer(await peer.request(), messages=stored)
        await (await gateway.peer()).cut()
        await replay(await gateway.peer(), 1)

    nursery.start_soon(serve)
    async with gateway.connect() as client, client.follow("main") as messages:
        assert (await anext(messages)).id == first


async def test_a_place_that_the_gateway_does_not_know_is_an_error(gateway, clock, nursery):
    async def serve():
        await gateway.peer()
        peer = await gateway.peer()
        await peer.refuse(await peer.request(), "INVALID_REQUEST", "No such message.")

    nursery.start_soon(serve)
    async with gateway.connect() as client:
        with pytest.raises(RefusedError, match="No such message"):
            async with client.follow("main", "id9") as messages:
                await anext(messages)


async def test_leaving_the_block_closes_the_followers_connection(gateway, clock, nursery):
    peers = []

    async def serve():
        await gateway.peer()
        peers.append(await gateway.peer())
        await replay(peers[0], 1)

    nursery.start_soon(serve)
    async with gateway.connect() as client:
        async with client.follow("main", "") as messages:
            await anext(messages)
        await trio.sleep(2)
        assert peers[0].socket.closed
