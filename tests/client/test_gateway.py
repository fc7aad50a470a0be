"""The client against the real gateway."""

import ssl
from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trustme

from tests.client.scripted import TOKEN
from tests.world import hang
from turnkeeper import RunAbortedError, open_runtime
from turnkeeper.client import NoAnswerError, connect
from turnkeeper.server.server import open_gateway
from turnkeeper.testing import InlineDisk, ScriptedModel


@asynccontextmanager
async def serving(state, model, port=0):
    options = {"config": {"gateway": {"auth": {"token": TOKEN}}}, "disk": InlineDisk()}
    async with (
        open_runtime(state, models=[model], drain_seconds=0, **options) as runtime,
        open_gateway(runtime, port=port) as gateway,
    ):
        yield gateway


async def test_replies_commands_repeats_and_aborts(tmp_path):
    model = ScriptedModel("Hello.", hang)
    async with serving(tmp_path, model) as gateway, connect(gateway.url, token=TOKEN) as client:
        reply = await (await client.send("main", "hi", idempotency_key="k")).reply()
        assert (reply.text, reply.model) == ("Hello.", "test/scripted")
        assert (await client.history("main")).messages[-1].id == reply.message_id

        again = await client.send("main", "hi", idempotency_key="k")
        assert again.repeated
        assert await again.reply() == reply

        hanging = await client.send("main", "wait")
        assert [run.id for run in await client.active_runs("main")] == [hanging.id]
        assert (await (await client.send("main", "/stop")).reply()).text == "Stopped."
        with pytest.raises(RunAbortedError):
            await hanging.reply()


async def test_a_colleague_replies_once_in_a_paused_session(tmp_path):
    model = ScriptedModel()
    async with serving(tmp_path, model) as gateway, connect(gateway.url, token=TOKEN) as client:
        await client.call("sessions.patch", key="main", paused=True)
        assert (await (await client.send("main", "hi")).reply()).stop_reason == "paused"
        for _ in range(2):
            run = await client.say("main", "Ana here.", sender="ana", idempotency_key="k")
            assert (await run.reply()).text == "Ana here."
        _, said = (await client.history("main")).messages
    assert (run.repeated, said.role, said.sender.id) == (True, "assistant", "ana")
    assert model.requests == []


async def test_runs_outlive_a_restart_of_the_gateway_and_each_is_stored_once(tmp_path, nursery):
    restart = trio.Event()

    async def serve(task_status):
        async with serving(tmp_path, ScriptedModel(hang)) as gateway:
            task_status.started(gateway.url)
            await restart.wait()
        async with serving(tmp_path, ScriptedModel(), gateway.port):
            await trio.sleep_forever()

    async with connect(await nursery.start(serve), token=TOKEN) as client:
        runs = [await client.send("main", text) for text in "abc"]
        restart.set()
        assert [(await run.reply()).text for run in runs] == ["re: a", "re: b", "re: c"]
        stored = [message.text for message in (await client.history("main")).messages]
    assert stored == ["a", "re: a", "b", "re: b", "c", "re: c"]


async def test_tls_is_checked(tmp_path, nursery):
    authority = trustme.CA()
    theirs, ours = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(theirs)
    authority.configure_trust(ours)

    async def copy(source, sink, scope):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                await sink.send_all(data)
        scope.cancel()

    async def proxy(outer):
        inner = await trio.open_tcp_stream("127.0.0.1", gateway.port)
        async with inner, trio.open_nursery() as both:
            both.start_soon(copy, outer, inner, both.cancel_scope)
            both.start_soon(copy, inner, outer, both.cancel_scope)

    async with serving(tmp_path, ScriptedModel()) as gateway:
        listeners = await trio.open_ssl_over_tcp_listeners(0, theirs, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, proxy, listeners)
        url = f"wss://127.0.0.1:{listeners[0].transport_listener.socket.getsockname()[1]}"
        async with connect(url, token=TOKEN, tls=ours) as client:
            assert (await client.call("health"))["ok"]
        with pytest.raises(NoAnswerError, match="certificate is not trusted"):
            async with connect(url, token=TOKEN):
                pass


async def test_a_follower_is_told_what_an_edit_and_a_regenerate_replace(tmp_path):
    async with (
        serving(tmp_path, ScriptedModel("One.", "Two.", "Three.")) as gateway,
        connect(gateway.url, token=TOKEN) as client,
        client.follow("main", "") as messages,
    ):
        await client.send("main", "old")
        old, _ = await anext(messages), await anext(messages)
        assert (await (await client.edit("main", old.id, "new")).reply()).text == "Two."
        new, _ = await anext(messages), await anext(messages)
        assert (await (await client.regenerate("main")).reply()).text == "Three."
        again = await anext(messages)
    assert [(m.text, m.replaces) for m in (new, again)] == [("new", old.id), ("new", new.id)]


async def test_a_colleagues_reply_is_said_through_the_client(tmp_path):
    async with (
        serving(tmp_path, ScriptedModel()) as gateway,
        connect(gateway.url, token=TOKEN) as client,
    ):
        await (await client.send("main", "hi")).reply()
        await (await client.say("main", "Ann here.", sender="ann")).reply()
        assert (await client.history("main")).messages[-1].text == "Ann here."
