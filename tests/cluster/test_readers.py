"""Readers of deliveries and of notices on several nodes."""

import pytest
import trio

import turnkeeper
from tests.gateway.peers import serving
from tests.runtime.test_delivering import waiting
from tests.storage.postgres.databases import cut_off, expire
from tests.world import World, say
from turnkeeper import Inbound, UnavailableError
from turnkeeper.clock import Clock
from turnkeeper.disk import Disk
from turnkeeper.storage.postgres import handouts
from turnkeeper.storage.postgres.database import UncertainCommitError
from turnkeeper.testing import call

pytestmark = pytest.mark.postgres

ANN, BOB = Inbound("sms", "ann", account="shop"), Inbound("sms", "bob")


@turnkeeper.tool(approval=True)
async def refund() -> str:
    return "Refunded."


async def texts_for(reader):
    return [each.text.removeprefix("re: ") for each in await waiting(reader)]


async def add_a_delivery(node):
    await say(node.route(ANN), "one")


async def add_a_wait(node):
    node.model.script += [call("refund"), "Asked."]
    await say(node.session(), "Refund.")


each_kind = pytest.mark.parametrize(
    ("add", "read"),
    [
        (add_a_delivery, lambda node: node.deliveries()),
        (add_a_wait, lambda node: node.waits.notices()),
    ],
    ids=["deliveries", "notices"],
)


async def test_racing_readers_get_each_reply_once_and_each_chat_in_order(cluster):
    posted, all_posted = {str(chat): [] for chat in range(6)}, trio.Event()

    async def adapt(deliveries):
        async for delivery in deliveries:
            await trio.sleep(0.002)
            posted[delivery.route.peer].append(delivery.text)
            assert await deliveries.confirm(delivery)
            if sum(map(len, posted.values())) == 60:
                all_posted.set()

    async def chat(nodes, peer):
        for n in range(10):
            await say(nodes[int(peer) % 3].route(Inbound("sms", peer)), str(n))

    async with cluster("abc", disk=Disk(), clock=Clock()) as nodes:
        with trio.fail_after(60):
            async with trio.open_nursery() as nursery:
                for node, channel in zip(nodes, (None, "sms", "SMS"), strict=True):
                    nursery.start_soon(adapt, node.deliveries(channel))
                for peer in posted:
                    nursery.start_soon(chat, nodes, peer)
                await all_posted.wait()
                nursery.cancel_scope.cancel()
    assert [*posted.values()] == [[f"re: {n}" for n in range(10)]] * 6


async def test_an_unconfirmed_reply_keeps_only_its_own_chat_from_other_nodes(
    cluster, autojump_clock
):
    async with cluster() as (a, b):
        for chat, text in [(ANN, "one"), (ANN, "two"), (BOB, "three")]:
            await say(a.route(chat), text)
        here, there = a.deliveries("sms", "shop"), b.deliveries()
        one = await anext(here)
        assert await texts_for(there) == ["three"]
        await there.confirm(one)
        assert await texts_for(there) == ["two"]
        assert await texts_for(here) == []


async def test_a_chat_stays_in_order_whichever_session_its_replies_come_from(
    cluster, autojump_clock
):
    async with cluster() as (a, b):
        for thread in ("1", "2"):
            await say(a.route(Inbound("slack", "C1", "channel", thread=thread)), thread)
        assert (await anext(here := a.deliveries())).text == "re: 1"
        assert (await texts_for(b.deliveries()), await texts_for(here)) == ([], ["2"])


@each_kind
async def test_an_item_stays_with_a_node_until_its_last_reader_is_dropped(
    cluster, autojump_clock, add, read
):
    async with cluster(tools=[refund]) as (a, b):
        await add(a)
        first, second, elsewhere = read(a), read(a), read(b)
        item = await anext(first)
        assert await anext(second) == item
        del first
        assert await waiting(elsewhere) == []
        del second
        assert await waiting(elsewhere) == [item]


@each_kind
async def test_what_a_stopped_node_took_comes_to_another(cluster, autojump_clock, add, read):
    async with cluster("a", tools=[refund]) as (a,):
        await add(a)
        async with cluster("b") as (b,):
            item = await anext(taker := read(b))
            assert await waiting(taker) == await waiting(reader := read(a)) == []
        assert await waiting(reader) == [item]


async def test_a_node_that_outlived_its_lease_has_lost_the_whole_chat(
    cluster, database, autojump_clock
):
    async with cluster() as (a, b):
        for text in ("one", "two"):
            await say(a.route(ANN), text)
        here, there = a.deliveries(), b.deliveries()
        assert await texts_for(here) == ["one", "two"]
        with cut_off(a):
            expire(database, a)
            assert (await anext(there)).text == "re: one"
        await trio.sleep(10)
        await say(a.route(ANN), "three")
        assert (await texts_for(here), await texts_for(there)) == ([], ["two", "three"])


async def test_a_take_whose_answer_was_lost_is_handed_out_first(cluster, autojump_clock):
    async def lose_the_answer(job, **options):
        result = await transact(job, **options)
        if getattr(job, "func", None) is handouts._take:
            del database.transact
            raise UncertainCommitError("Lost.")
        return result

    async with cluster("a") as (a,):
        for text in ("one", "two"):
            await say(a.route(ANN), text)
        database, reader = a.storage.database, a.deliveries()
        transact, database.transact = database.transact, lose_the_answer
        with pytest.raises(UnavailableError):
            await anext(reader)
        assert await texts_for(reader) == ["one", "two"]


async def test_an_adapter_that_connects_to_another_node_gets_what_it_had_not_confirmed(
    cluster, database, tmp_path, autojump_clock
):
    async with cluster("a") as (a,), serving(World(tmp_path / "b"), database=database) as site:
        for text in ("one", "two", "three"):
            await say(a.route(ANN), text)
        adapter = await site.connect()
        await adapter.call("deliveries.subscribe", channel="sms")
        one, _, _ = await adapter.events("delivery")
        await adapter.call("deliveries.confirm", id=one["id"])
        assert await texts_for(reader := a.deliveries()) == []
        await adapter.stream.aclose()
        assert await texts_for(reader) == ["two", "three"]
