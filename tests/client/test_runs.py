import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from turnkeeper.client import NoAnswerError, RefusedError
from turnkeeper.errors import RunAbortedError, RunFailedError, UnavailableError


async def started(client, peer, key="main", run_id="r"):
    async def acknowledge():
        await peer.ack(await peer.request())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(acknowledge)
        return await client.send(key, "hello", idempotency_key=run_id)


async def test_a_reply_streams_and_ends_as_its_final_text(gateway, clock):
    async with gateway.connect() as client:
        run = await started(client, peer := await gateway.peer())
        pieces = run.stream()
        await peer.chat("r", "delta", "Hel")
        assert await anext(pieces) == "Hel"
        await peer.chat("r", "final", "Hello.")
        assert [piece async for piece in pieces] == ["lo."]
        assert (await run.reply()).text == "Hello."


async def test_silence_an_error_and_an_abort_are_told_apart(gateway, clock):
    async with gateway.connect() as client:
        peer = await gateway.peer()
        silent, failed, aborted = [await started(client, peer, run_id=name) for name in "sfa"]
        await peer.chat("s", "final")
        await peer.chat("f", "error", errorMessage="No credit.", errorKind="billing")
        await peer.chat("a", "aborted", "Hal")
        assert (await silent.reply()).silent
        with pytest.raises(RunFailedError, match="No credit") as failure:
            await failed.reply()
        assert failure.value.kind == "billing"
        with pytest.raises(RunAbortedError):
            await aborted.reply()


async def test_one_idempotency_key_in_two_sessions_is_two_runs(gateway, clock):
    gateway.hello["snapshot"] = {"sessionDefaults": {"defaultAgentId": "ops", "mainKey": "home"}}
    async with gateway.connect() as client:
        peer = await gateway.peer()
        runs = [await started(client, peer, key) for key in ("main", "Other")]
        await peer.chat("r", "final", "two", key="agent:ops:other")
        await peer.chat("r", "final", "one", key="agent:ops:home")
        assert [(await run.reply()).text for run in runs] == ["one", "two"]


async def test_a_reply_may_overtake_its_acknowledgement(gateway, clock, nursery):
    async def serve(peer):
        request = await peer.request()
        await peer.chat("r", "final", "Done.")
        await peer.ack(request)

    async with gateway.connect() as client:
        nursery.start_soon(serve, await gateway.peer())
        run = await client.send("main", "/status", idempotency_key="r")
        assert (await run.reply()).text == "Done."


async def test_sends_without_an_outcome_are_resent_in_order_under_their_keys(
    gateway, clock, nursery
):
    async with gateway.connect() as client:
        peer = await gateway.peer()
        ended, running = [await started(client, peer, run_id=name) for name in ("ended", "running")]
        await peer.chat("ended", "final", "Done.")
        await ended.reply()
        nursery.start_soon(client.send, "main", "unacknowledged")
        first = await peer.request()
        await peer.cut()
        await wait_all_tasks_blocked(0.005)
        nursery.start_soon(client.send, "main", "while away")

        peer = await gateway.peer()
        resent = [await peer.request() for _ in range(3)]
        assert resent[0]["params"]["idempotencyKey"] == "running"
        assert resent[1]["params"] == first["params"]
        assert resent[2]["params"]["message"] == "while away"
        for request in resent:
            await peer.ack(request, "ok")
        await peer.chat("running", "final", "It ended meanwhile.")
        assert (await running.reply()).text == "It ended meanwhile."


async def test_a_resend_that_finds_the_gateway_busy_is_tried_again(gateway, clock):
    async with gateway.connect() as client:
        run = await started(client, peer := await gateway.peer())
        await peer.cut()
        peer = await gateway.peer()
        await peer.refuse(await peer.request(), "UNAVAILABLE", "Stopping.", retryable=True)
        await peer.ack(await peer.request(), "in_flight")
        await peer.chat("r", "final", "Here.")
        assert (await run.reply()).text == "Here."


@pytest.mark.parametrize(
    ("code", "error"), [("INVALID_REQUEST", RefusedError), ("UNAVAILABLE", UnavailableError)]
)
async def test_a_refused_send_raises_and_is_never_resent(gateway, clock, nursery, code, error):
    async def serve():
        peer = await gateway.peer()
        await peer.refuse(await peer.request(), code, "No.")
        await peer.cut()
        peer = await gateway.peer()
        await peer.answer(request := await peer.request(), method=request["method"])

    nursery.start_soon(serve)
    async with gateway.connect() as client:
        with pytest.raises(error, match="No"):
            await client.send("main", "hello")
        await trio.sleep(5)
        assert await client.call("health") == {"method": "health"}


async def test_a_send_that_is_never_acknowledged_names_the_key_to_retry_with(gateway, clock):
    async with gateway.connect() as client:
        with pytest.raises(NoAnswerError, match="idempotency key 'mine'"):
            await client.send("main", "hello", idempotency_key="mine")


async def test_a_run_raises_when_the_gateway_does_not_come_back(gateway, clock):
    async with gateway.connect(reconnect_seconds=0.3) as client:
        run = await started(client, peer := await gateway.peer())
        gateway.down = True
        await peer.cut()
        with pytest.raises(NoAnswerError):
            await run.reply()


async def test_an_abort_of_one_run_outlives_its_connection(gateway, clock, nursery):
    async def serve(peer):
        await peer.request()
        await peer.cut()
        peer = await gateway.peer()
        await peer.ack(await peer.request(), "in_flight")
        request = await peer.request()
        await peer.answer(request, runIds=[request["params"]["runId"]])

    async with gateway.connect() as client:
        run = await started(client, peer := await gateway.peer())
        nursery.start_soon(serve, peer)
        assert await run.abort()


async def test_another_clients_run_is_seen_to_end_even_while_it_is_looked_up(
    gateway, clock, nursery
):
    async def serve(peer):
        await peer.answer(await peer.request())
        request = await peer.request()
        await peer.chat("first", "final", "All of it.")
        await peer.answer(
            request,
            sessionInfo={"activeRunIds": ["first", "second"]},
            inFlightRun={"runId": "first", "text": "All"},
        )

    async with gateway.connect() as client:
        nursery.start_soon(serve, peer := await gateway.peer())
        first, second = await client.active_runs("main")
        assert (await first.reply()).text == "All of it."
        await peer.cut()
        with pytest.raises(NoAnswerError, match="goes on there"):
            await second.reply()
