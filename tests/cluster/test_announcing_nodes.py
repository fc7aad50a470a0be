"""A reminder on several runtimes, each of which schedules jobs and has an adapter."""

import pytest
import trio

from tests.runtime.cron.scheduling import add, logged
from tests.runtime.test_heartbeat import delivered
from tests.world import defaults, say, texts
from turnkeeper import Inbound, ModelError
from turnkeeper.cron import At, Delivery

pytestmark = pytest.mark.postgres


async def test_a_reminder_is_retried_once_and_stored_in_its_chat_once(cluster, autojump_clock):
    config = defaults(outageSeconds=0) | {"commands": {"ownerAllowFrom": ["telegram:7"]}}
    async with cluster(config=config) as nodes:
        chats = [node.route(Inbound("telegram", "7")) for node in nodes]
        await say(chats[0], "Hello")
        await trio.sleep(2)
        for node in nodes:
            node.model.otherwise = ModelError("overloaded", "Busy.")
        await add(nodes[1].cron, schedule=At("2027-01-02T12:00:10Z"), delivery=Delivery("announce"))
        await trio.sleep(25)
        for node in nodes:
            node.model.otherwise = "Tablets!"
        await trio.sleep(60)
        for node in nodes:
            assert [text for _, text in await delivered(node)] == ["re: Hello", "Tablets!"]
            await trio.sleep(10)  # Its reader is dropped, so the next node gets the same.
        assert await texts(chats[1]) == ["Hello", "re: Hello", "Tablets!"]
        assert [run.status for run in await logged(nodes[0].cron)] == ["ok"]
