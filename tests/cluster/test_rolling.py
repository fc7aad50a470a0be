"""Nodes that know different things: one lacks an agent, or has not heard of a link yet."""

import pytest
import trio

import turnkeeper
from tests.cluster.racing import started
from turnkeeper import cron
from turnkeeper.testing import FakeClock

pytestmark = pytest.mark.postgres

WITH_SALES = {"agents": {"list": [{"id": "main"}, {"id": "sales"}]}}
KEY = "agent:sales:ada"


async def leave_a_run(cluster, clock):
    async with cluster("a", config=WITH_SALES, clock=clock) as (a,):
        return await started(a, key=KEY)


async def test_its_runs_wait_for_a_node_that_has_the_agent(cluster, autojump_clock):
    run = await leave_a_run(cluster, clock := FakeClock())
    async with cluster("b", clock=clock) as (lacking,):
        await trio.sleep(15)
        watched = await lacking.find_run(run.id)
        assert watched.outcome_nowait() is None
        async with cluster("c", config=WITH_SALES, clock=clock):
            assert (await watched.reply()).text == "re: slow"


async def test_a_run_that_no_node_takes_fails_after_a_day(cluster, autojump_clock, monkeypatch):
    monkeypatch.setattr("turnkeeper.runs.recovery.MAX_AGE_MS", 20_000)
    run = await leave_a_run(cluster, clock := FakeClock())
    async with cluster("b", clock=clock) as (lacking,):
        with trio.fail_after(60):
            outcome = await (await lacking.find_run(run.id)).outcome()
        assert (outcome.status, "sales" in outcome.text) == ("error", True)


async def test_its_jobs_wait_for_a_node_that_has_the_agent(cluster, autojump_clock):
    clock, turn = FakeClock(), cron.AgentTurn("Report")
    async with cluster("a", config=WITH_SALES, clock=clock) as (a,):
        new = cron.NewJob(name="n", schedule=cron.Every(60_000), payload=turn, agent_id="sales")
        job = await a.cron.add(new)
    async with cluster("b", clock=clock) as (lacking,):
        await trio.sleep(70)
        assert not (await lacking.cron.runs()).entries
        async with cluster("c", config=WITH_SALES, clock=clock):
            await trio.sleep(10)
        runs = (await lacking.cron.runs()).entries
        assert [(each.job_id, each.status) for each in runs] == [(job.id, "ok")]


async def test_every_node_follows_a_link(cluster, autojump_clock):
    web, phone = turnkeeper.Inbound("web", "555"), turnkeeper.Inbound("sms", "447")
    async with cluster() as (a, b):
        await a.link("bob", web, phone)
        await trio.sleep(2)
        assert b.route(web).key == b.route(phone).key
        await a.unlink(phone)
        await trio.sleep(2)
        assert b.route(phone).key != b.route(web).key == a.route(web).key
