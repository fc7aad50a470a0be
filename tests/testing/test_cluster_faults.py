"""Faults that seeds with two nodes found, each spelt out on the simulated database."""

from contextlib import asynccontextmanager, closing
from functools import partial

import pytest
import trio

from tests.testing.test_found_faults import opened
from tests.world import hang
from turnkeeper import Inbound, UnavailableError
from turnkeeper.runtime.actor import transcripts
from turnkeeper.storage.postgres import handouts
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


def test_a_node_that_has_stopped_hands_out_no_delivery_that_it_was_taking():
    """Another node has it by then, and this one could not confirm it."""

    async def answer_late(transact, job, **options):
        result = await transact(job, **options)
        if getattr(job, "func", None) is handouts._take:
            taken.set()
            await stopped.wait()
        return result

    async def read(reader):
        with pytest.raises(UnavailableError, match="stopped"):
            await anext(reader)

    async def trial(simulation):
        async with two_nodes(simulation) as (_, first, _), trio.open_nursery() as nursery:
            await (await first.route(Inbound("sms", "ann")).send("one")).reply()
            async with opened(simulation, database=URL) as leaving:
                database = leaving.storage.database
                database.transact = partial(answer_late, database.transact)
                nursery.start_soon(read, leaving.deliveries())
                await taken.wait()
            assert (await anext(first.deliveries())).text == "re: one"
            stopped.set()

    taken, stopped = trio.Event(), trio.Event()
    simulate(trial)


def test_a_trim_that_has_aborted_a_run_does_not_say_it_had_nothing_to_cut(monkeypatch):
    """The owner starts a new transcript after the other node has found lines to cut."""

    async def trial(simulation):
        async def reset_first(state):
            monkeypatch.undo()
            await first.session().reset()
            runs.append(await first.session().send("new"))
            await trio.sleep(1)
            await transcripts.clear(state)

        async with two_nodes(simulation, "1", "2", "3", hang, hang) as (_, first, second):
            for text in ("one", "two", "three"):
                await (await first.session().send(text)).reply()
            runs = []
            await first.session().send("keeps the session on its node")
            await trio.sleep(1)
            monkeypatch.setattr(transcripts, "clear", reset_first)
            with pytest.raises(UnavailableError, match="reset during its trim"):
                await second.session().trim(5)
            assert (await runs[0].outcome()).status == "aborted"

    simulate(trial)
