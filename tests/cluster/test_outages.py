"""A run that is parked on one node, as the others see it."""

import pytest
import trio

from tests.runtime.test_outages import Provider, parked
from tests.world import say, until

pytestmark = pytest.mark.postgres


async def test_a_node_that_comes_late_sees_the_wait_while_it_lasts(cluster, autojump_clock):
    async with cluster("abc") as (a, b, c):
        provider = Provider(a.model)
        provider.fail()
        run = await parked(a.session())
        await trio.sleep(5)
        assert (await b.session().info()).parked == run.parked
        behind = await b.session().send("Anyone there?")
        assert "Down: server_error." in await say(b.session(), "/status")
        provider.recover()
        provider.seconds = 20
        await until(lambda: not run.parked)
        await trio.sleep(5)
        assert [(await node.session().info()).parked for node in (b, c)] == [None, None]
        assert (await behind.reply()).text == "re: Anyone there?"
