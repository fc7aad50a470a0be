"""Faults that seeds with two nodes found, each spelt out on the simulated database."""

from contextlib import asynccontextmanager, closing

import pytest
import trio

from tests.testing.test_found_faults import opened
from turnkeeper.testing import simulate
from turnkeeper.testing.postgres.client import URL, connecting_to
from turnkeeper.testing.postgres.server import SimulatedServer


@asynccontextmanager
async def two_nodes(simulation, *script, **options):
    with closing(SimulatedServer()) as server, connecting_to(server, simulation):
        async with (
            opened(simulation, *script, database=URL, **options) as first,
            opened(simulation, database=URL, **options) as second,
        ):
            with trio.fail_after(120):
                yield server, first, second


@pytest.mark.parametrize("needs_the_owner", ["send", "inject"])
def test_a_session_whose_release_a_crash_undid_is_released_again(needs_the_owner):
    async def trial(simulation):
        async with two_nodes(simulation) as (server, first, second):
            await (await first.session().send("one")).reply()
            await trio.sleep(0.1)
            server.crash(0.5)
            assert server.select("SELECT owner FROM sessions") != [(None,)]
            await trio.sleep(3)
            if needs_the_owner == "send":
                assert (await (await second.session().send("two")).reply()).text == "re: two"
            else:
                await second.session().inject("A note.")

    simulate(trial)
