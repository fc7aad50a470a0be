"""Waits that several runtimes race to settle."""

import pytest
import trio

import turnkeeper
from turnkeeper import InvalidRequestError
from turnkeeper.clock import Clock
from turnkeeper.disk import Disk
from turnkeeper.runtime.background.expiry import LOOK_SECONDS
from turnkeeper.testing import FakeClock, InlineDisk, ScriptedModel, call

pytestmark = pytest.mark.postgres


@pytest.mark.parametrize("deniers", [0, 10])
async def test_twenty_clients_on_three_nodes_settle_one_approval_once(cluster, deniers):
    ran, runs, refused = [], [], []

    @turnkeeper.tool(approval=True)
    async def refund(number: int) -> str:
        ran.append(number)
        return "Refunded."

    async def decide(node, wait_id, client):
        try:
            settle = node.waits.deny if client < deniers else node.waits.approve
            run = await settle(wait_id, by=f"client {client}")
            runs.append((client < deniers, run.id, await run.reply()))
        except InvalidRequestError:
            refused.append(client)

    async with cluster("abc", tools=[refund], disk=Disk(), clock=Clock()) as nodes:
        for number in range(5):
            opener = nodes[number % 3]
            opener.model.script += [call("refund", number=number), "Asked."]
            (wait_id,) = (await (await opener.session().send("Refund.")).reply()).waits
            del ran[:], runs[:], refused[:]
            with trio.fail_after(30):
                async with trio.open_nursery() as nursery:
                    for client in range(20):
                        nursery.start_soon(decide, nodes[client % 3], wait_id, client)
            was_denied = runs[0][0]
            assert runs == [runs[0]] * (20 - deniers)
            assert (len(refused), ran) == (deniers, [] if was_denied else [number])
            for node in nodes:
                assert (await node.waits.get(wait_id)).ran is not was_denied


async def test_a_wait_expires_after_the_program_that_opened_it_has_left(
    cluster, database, tmp_path, autojump_clock
):
    @turnkeeper.tool(approval=True, expires_seconds=10)
    async def refund() -> str:
        return "Refunded."

    # Not one of `cluster`, whose nodes listen to every event.
    options = {"models": [ScriptedModel()], "disk": InlineDisk(), "clock": FakeClock()}
    options |= {"database": database, "tools": [refund]}
    async with turnkeeper.open_runtime(tmp_path, **options) as gateway:
        await trio.sleep(1)
        async with cluster("b", tools=[refund], clock=gateway.clock) as (program,):
            program.model.script += [call("refund"), "Asked."]
            (wait_id,) = (await (await program.session().send("Refund.")).reply()).waits
        await trio.sleep(LOOK_SECONDS + 5)
        wait = await gateway.waits.get(wait_id)
        assert wait.status == "expired"
        assert await (await gateway.find_run(wait.follow_up_id, wait.session_key)).reply()
