import trio

from tests.world import hang, say
from turnkeeper import Inbound, ModelError

CHAT = Inbound("Signal", "QmFz", "group", account="shop", thread="T")


async def waiting(reader):
    found = []
    with trio.move_on_after(20):
        async for delivery in reader:
            found.append(delivery)
    return found


async def test_a_reply_comes_with_its_route_until_it_is_confirmed(world):
    async with world.open_and_kill() as runtime:
        await runtime.route(CHAT).send("one", metadata={"id": 1})
        await runtime.route(CHAT).send("two")
        first, _ = await waiting(reader := runtime.deliveries("signal"))
        assert (first.text, first.route, first.metadata) == ("re: one", CHAT, {"id": 1})
        assert (await reader.confirm(first), await reader.confirm(first.id)) == (True, False)
        assert await waiting(runtime.deliveries("telegram")) == []
    async with world.open() as runtime:
        assert [each.text for each in await waiting(runtime.deliveries())] == ["re: two"]
        world.clock.jump(7 * 86_400)
        assert len(await waiting(runtime.deliveries())) == 1
        await trio.sleep(3610)  # Until the jump is believed.
        assert await waiting(runtime.deliveries()) == []


async def test_a_run_resumed_after_a_kill_is_delivered(world):
    world.model.script.append(hang)
    async with world.open_and_kill() as runtime:
        await runtime.route(CHAT).send("one")
        await trio.sleep(1)
    async with world.open() as runtime:
        assert [each.text for each in await waiting(runtime.deliveries())] == ["re: one"]


async def test_a_failure_is_delivered_without_its_cause_and_silence_not_at_all(world):
    world.model.script += ["unrouted", "NO_REPLY", ModelError("billing", "account 1234 is empty")]
    async with world.open() as runtime:
        await say(runtime.session(), "mine")
        for text in ("quiet", "fails"):
            await runtime.route(CHAT).send(text)
        (delivery,) = await waiting(runtime.deliveries())
    assert (delivery.status, delivery.error_kind) == ("error", "billing")
    assert "1234" not in delivery.text


async def test_tasks_that_share_a_reader_get_each_reply_once(world):
    found = []

    async def work(reader):
        found.extend(await waiting(reader))

    async with world.open() as runtime, trio.open_nursery() as nursery:
        for text in ("one", "two"):
            await say(runtime.route(CHAT), text)
        reader = runtime.deliveries()
        for _ in range(3):
            nursery.start_soon(work, reader)
        await trio.sleep(1)
        await say(runtime.route(CHAT), "three")
    assert sorted(each.text for each in found) == ["re: one", "re: three", "re: two"]
