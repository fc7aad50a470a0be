"""Events go to the nodes that listen to them, from the moment that they do, and to no others.

Most run in real time, because subscriptions are dated by the database's clock.
"""

import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import trio

import turnkeeper
from tests.cluster.racing import started
from tests.gateway.peers import serving
from tests.http.web import Web, chat_post
from tests.storage.postgres.databases import ask, cut_off, expire
from tests.world import World, hang, say
from turnkeeper import events
from turnkeeper.clock import Clock
from turnkeeper.disk import Disk
from turnkeeper.protocol.frames import SESSION_SCOPED_EVENTS
from turnkeeper.runtime.background.peer_events import PeerEvents
from turnkeeper.storage.postgres import subscriptions
from turnkeeper.storage.postgres.node import ClusterNode
from turnkeeper.testing import call

pytestmark = pytest.mark.postgres


class QuietWorld(World):
    """It has no listener of its own."""

    def open(self, config=None, **options):
        real = {"models": [self.model], "disk": Disk(), "clock": Clock()}
        return turnkeeper.open_runtime(self.state, config=config, **real, **options)


@pytest.fixture
def mail(monkeypatch):
    """The kind and the session of each event that has reached a node, by the node's folder."""
    mail, receive = {}, PeerEvents.receive

    async def record(self, messages):
        for event in (event for message in messages for event in json.loads(message)):
            node = self._services.config.state_dir.name
            mail.setdefault(node, []).append((event["type"], event.get("session_key")))
        await receive(self, messages)

    monkeypatch.setattr(PeerEvents, "receive", record)
    return mail


@pytest.fixture
def gateways(tmp_path, database, monkeypatch):
    """Opens a gateway for each letter. No poll of sessions makes up for a lost event or notice."""
    monkeypatch.setattr(ClusterNode, "polled", lambda *_: None)
    monkeypatch.setattr("turnkeeper.runtime.supervision.loop.RETRY_SECONDS", 1000)

    @asynccontextmanager
    async def open_gateways(names, url=database, **options):
        async with AsyncExitStack() as stack:
            stack.enter_context(trio.fail_after(60))
            sites = []
            for name in names:
                world = QuietWorld(tmp_path / name)
                site = await stack.enter_async_context(serving(world, database=url, **options))
                site.model = world.model
                sites.append(site)
            yield sites

    return open_gateways


async def reach(condition):
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.01)


async def find(what: str) -> str:
    return "It is here."


async def test_a_node_gets_the_events_of_its_clients_sessions_and_no_others(gateways, mail):
    async with gateways("abc") as sites:
        a, b, c = [await site.connect(caps=[SESSION_SCOPED_EVENTS]) for site in sites]
        await c.turn("Hello", key="third")
        await a.turn("Hello", key="first")
        await b.call("sessions.messages.subscribe", key="shared")
        await a.turn("Hello", key="shared")
        assert (await b.ended())["state"] == "final"
    assert {node: {key for _, key in heard} for node, heard in mail.items()} == {
        "b": {"agent:main:shared"}
    }


async def test_a_listener_misses_nothing_though_its_subscription_is_stored_late(
    gateways,
):
    async with gateways("ab", tools=[find]) as (a, b):
        stored, here, there = trio.Event(), [], []
        table = b.runtime.storage.ownership.subscriptions

        async def store_late():
            await stored.wait()
            await store()

        store, table.store = table.store, store_late
        a.model.script.append(call("find", what="x"))
        with a.runtime.listen(here.append), b.runtime.listen(there.append):
            await say(a.runtime.session(), "Where is it?")
            await trio.sleep(0.2)
            assert there == []
            stored.set()
            await reach(lambda: there and isinstance(there[-1], events.RunEnded))
    assert there == [event for event in here if not isinstance(event, events.TextStreamed)]


async def test_a_listener_on_another_thread_gets_only_its_kinds_and_only_while_it_listens(
    gateways, mail, database, monkeypatch
):
    monkeypatch.setattr(subscriptions, "LINGER_SECONDS", 0)
    wanted = "SELECT 1 FROM peer_subscriptions WHERE topic = %s", subscriptions.hash_of("RunEnded")
    async with gateways("ab") as (a, b):
        block = b.runtime.listen((heard := []).append, events.RunEnded)
        await trio.to_thread.run_sync(block.__enter__)
        await say(a.runtime.session(), "Hello")
        await reach(lambda: heard)
        assert ask(database, *wanted)
        await trio.to_thread.run_sync(block.__exit__, None, None, None)
        await reach(lambda: not ask(database, *wanted))
        await say(a.runtime.session(), "Again")
    assert mail == {"b": [("RunEnded", "agent:main:main")]}
    assert ask(database, "SELECT * FROM peer_subscriptions") == []


async def test_a_client_of_all_events_that_comes_in_the_middle_of_a_run_gets_the_rest(gateways):
    async def in_two_parts(request, on_text):
        on_text("One, ")
        await connected.wait()
        on_text("two.")
        await hang(request)

    async with gateways("ab") as (a, b):
        connected = trio.Event()
        a.model.complete = in_two_parts
        run = await a.runtime.session().send("Count", idempotency_key="r")
        await reach(lambda: run.text)
        client = await b.connect()
        await client.call("sessions.subscribe")
        connected.set()
        delta = (await client.until(lambda frame: frame.get("event") == "chat"))["payload"]
        row = (await a.runtime.session().info()).row
        assert (delta["deltaText"], delta["sessionId"]) == ("One, two.", row.session_id)
        await run.abort()
        assert (await client.ended())["state"] == "aborted"
        await a.runtime.session().patch(label="desk")
        await client.until(lambda frame: frame.get("payload", {}).get("label") == "desk")


@pytest.mark.parametrize("is_pooled", [False, True])
async def test_a_message_an_abort_and_a_streamed_reply_cross_nodes(
    gateways, mail, database, pooler, is_pooled
):
    url = pooler(database) if is_pooled else database
    async with gateways("abc", url, tools=[find]) as (a, b, _):
        assert a.runtime.storage.database.is_pooled == is_pooled
        web = await Web(b).for_user("ann")
        a.model.script.extend([hang, call("find", what="x")])
        first = await a.runtime.session("web:ann:c1").send("Wait")
        await reach(lambda: len(a.model.script) == 1)
        response = await web.open("POST", "/api/chat", chat_post("Where is it?"))
        await reach(lambda: mail)  # Or b may read both outcomes before any mail has come.
        assert await b.runtime.session(first.session_key).abort(first.id) == [first.id]
        await response.until("It is here.")
        await response.until('"finish"')
    assert (list(mail), b.model.requests) == (["b"], [])


async def test_subscriptions_come_back_after_the_server_has_lost_them(gateways, database):
    async with gateways("ab") as (a, b):
        with b.runtime.listen((heard := []).append, events.RunEnded):
            await reach(lambda: len(ask(database, "SELECT 1 FROM peer_subscriptions")) == 5)
            ask(database, "DELETE FROM peer_subscriptions; UPDATE nodes SET expires_at = now()")
            await say(a.runtime.session(), "Hello")
            await reach(lambda: heard)


async def test_nodes_share_the_polls_until_a_lease_runs_out(
    cluster, database, autojump_clock, monkeypatch
):
    found = []
    async with cluster("abcd") as (a, *_, d):
        await started(a)
        await trio.sleep(10)
        monkeypatch.setattr(a.storage.node, "polled", lambda _, own: found.append(bool(own)))
        await trio.sleep(12)
        assert (len(found), sum(found)) == (12, 4)
        with cut_off(d):
            expire(database, d)
            await trio.sleep(6)
        assert found[12:] == [True] * 6
