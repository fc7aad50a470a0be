"""A node that has none of the program's code, beside nodes that have it."""

import pytest
import trio

from tests.cluster.racing import started
from tests.storage.postgres.databases import ask
from tests.world import World

pytestmark = pytest.mark.postgres


async def leave_a_run(cluster):
    async with cluster("a") as (a,):
        return await started(a), a.clock


async def test_it_leaves_a_programs_run_unowned_for_the_next_node_that_has_the_code(
    cluster, database, tmp_path, autojump_clock
):
    run, clock = await leave_a_run(cluster)
    async with World(tmp_path / "bare").open(models=(), database=database, clock=clock) as bare:
        await trio.sleep(5)
        before = ask(database, "SELECT owner, epoch FROM sessions")
        await trio.sleep(10)
        assert ask(database, "SELECT owner, epoch FROM sessions") == before
        assert before[0][0] is None
        watched = await bare.find_run(run.id)
        async with cluster("b", clock=clock):
            assert (await watched.reply()).text == "re: slow"


async def test_it_can_abort_that_run(cluster, database, tmp_path, autojump_clock):
    run, clock = await leave_a_run(cluster)
    async with World(tmp_path / "bare").open(models=(), database=database, clock=clock) as bare:
        await trio.sleep(5)
        with trio.fail_after(30):
            assert await bare.session().abort() == [run.id]
