import json

import msgspec
import pytest
import trio

from tests.runtime.cron.scheduling import add, logged, scheduling
from tests.world import hang
from turnkeeper.errors import InvalidRequestError, ModelError
from turnkeeper.runtime.background.cron.jobs import (
    AgentTurn,
    Delivery,
    DeliveryPatch,
    JobPatch,
    NewJob,
    PayloadPatch,
    SystemEvent,
)
from turnkeeper.runtime.background.cron.reports import JobQuery, RunQuery
from turnkeeper.runtime.background.cron.schedule import At, Every, Expression


async def test_a_job_runs_at_each_due_time_and_is_logged(world):
    events = []
    async with scheduling(world) as (_, cron):
        with cron.listen(events.append):
            start = (await add(cron)).created_at_ms
            await trio.sleep(130)
        runs = await logged(cron)
        assert [(run.run_at_ms - start, run.status, run.summary) for run in runs] == [
            (60_000, "ok", "re: report"),
            (120_000, "ok", "re: report"),
        ]
        assert (await cron.status()).next_wake_at_ms == start + 180_000
    assert [event.action for event in events] == ["added", *["started", "finished"] * 2]


async def test_a_job_never_overlaps_itself(world):
    world.model.seconds = 200
    async with scheduling(world) as (_, cron):
        await add(cron)
        await trio.sleep(250)
        assert (await cron.run("job")).reason == "already-running"
        assert len(world.model.requests) == 1
        await trio.sleep(20)
        assert len(world.model.requests) == 2


async def test_a_one_off_job_goes_when_it_has_succeeded_and_stays_disabled_otherwise(world):
    world.model.script += ["done", "done", ModelError("auth", "Bad key.")]
    async with scheduling(world) as (_, cron):
        await add(cron, "goes", schedule=At("2027-01-02T12:01Z"))
        await add(cron, "kept", schedule=At("2027-01-02T12:02Z"), delete_after_run=False)
        await add(cron, "fails", schedule=At("2027-01-02T12:03Z"))
        await trio.sleep(300)
        jobs = (await cron.list(JobQuery(include_disabled=True))).jobs
        assert [(job.id, job.enabled, job.last_run_status) for job in jobs] == [
            ("fails", False, "error"),
            ("kept", False, "ok"),
        ]
        assert "Bad key." in jobs[0].state.last_error
        assert [run.job_id for run in await logged(cron)] == ["goes", "kept", "fails"]


async def test_a_one_off_job_that_is_moved_while_it_runs_is_kept(world):
    world.model.seconds = 30
    async with scheduling(world) as (_, cron):
        await add(cron, schedule=At("2027-01-02T12:00Z"))
        await trio.sleep(10)
        await cron.update("job", JobPatch(schedule=At("2027-01-02T12:02Z")))
        await trio.sleep(200)
        assert len(await logged(cron)) == 2


async def test_a_forced_run_leaves_the_schedule_alone_and_needs_no_scheduling(world):
    async with scheduling(world, {"cron": {"enabled": False}}) as (_, cron):
        job = await add(cron)
        assert (await cron.run("job", "due")).reason == "not-due"
        forced = await cron.run("job")
        await trio.sleep(200)
        assert [run.run_id for run in await logged(cron)] == [forced.run_id]
        assert (await cron.get("job")).next_run_at_ms == job.next_run_at_ms
        assert (await cron.run("job", "due")).enqueued


async def test_disabled_and_removed_jobs_do_not_run_and_enabling_owes_nothing(world):
    async with scheduling(world) as (_, cron):
        await add(cron)
        await add(cron, "other")
        await cron.update("job", JobPatch(enabled=False))
        await cron.remove("other")
        await trio.sleep(200)
        await cron.update("job", JobPatch(enabled=True))
        await trio.sleep(30)
        assert not world.model.requests
        await trio.sleep(20)
        assert len(world.model.requests) == 1


async def test_a_patch_is_laid_over_the_job(world):
    async with scheduling(world) as (_, cron):
        delivery = Delivery("announce", "slack", "C1")
        job = await add(cron, payload=AgentTurn("a", "p/m", "low"), delivery=delivery)
        await trio.sleep(10)
        patch = JobPatch(
            payload=PayloadPatch("agentTurn", model=None), delivery=DeliveryPatch(to="C2")
        )
        changed = await cron.update("job", patch)
        assert changed.payload == AgentTurn("a", None, "low")
        assert changed.delivery == Delivery("announce", "slack", "C2")
        assert changed.next_run_at_ms == job.next_run_at_ms
        patch = JobPatch(payload=PayloadPatch("systemEvent", text="b"), session_target="main")
        assert (await cron.update("job", patch)).payload == SystemEvent("b")
        with pytest.raises(InvalidRequestError, match="systemEvent"):
            await cron.update("job", JobPatch(payload=PayloadPatch("agentTurn", message="c")))
        assert (await cron.get("job")).payload == SystemEvent("b")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"name": " "}, "name"),
        ({"schedule": At("2027-01-01T00:00Z")}, "in the past"),
        ({"schedule": Every("soon")}, "everyMs"),
        ({"payload": AgentTurn(" ")}, "blank"),
        ({"payload": AgentTurn("a", thinking="deep")}, "thinking level"),
        ({"payload": SystemEvent("a"), "session_target": "isolated"}, "agentTurn"),
        ({"session_target": "elsewhere"}, "sessionTarget"),
        ({"session_target": "session:cron:x"}, "isolated job"),
        ({"agent_id": "nobody"}, "no agent"),
        ({"delivery": Delivery("webhook")}, "webhook"),
        ({"job_id": "A:b"}, "id is"),
    ],
)
async def test_a_job_that_cannot_run_is_refused(world, fields, cause):
    async with scheduling(world) as (_, cron):
        with pytest.raises(InvalidRequestError, match=cause):
            await add(cron, **fields)
        assert (await cron.status()).jobs == 0


def test_a_restriction_that_we_cannot_honour_is_refused():
    with pytest.raises(msgspec.ValidationError, match="toolsAllow"):
        msgspec.convert({"kind": "agentTurn", "message": "a", "toolsAllow": []}, AgentTurn)


async def test_unknown_and_repeated_ids_are_errors(world):
    async with scheduling(world) as (_, cron):
        await add(cron)
        with pytest.raises(InvalidRequestError, match="already"):
            await add(cron)
        for method in (cron.get, cron.run, cron.remove, lambda it: cron.update(it, JobPatch())):
            with pytest.raises(InvalidRequestError, match="id not found"):
                await method("z\ud800")


async def test_jobs_are_filtered_sorted_and_paged(world):
    async with scheduling(world) as (_, cron):
        await add(cron, "a", schedule=Expression("@daily"), description="Sales")
        await add(cron, "b")
        await add(cron, "c", enabled=False)

        async def ids(**query):
            return "".join(job.id for job in (await cron.list(JobQuery(**query))).jobs)

        assert await ids() == "ba"
        assert await ids(enabled="all", sort_by="name", sort_dir="desc") == "cba"
        assert await ids(query="SALES") == await ids(schedule_kind="cron") == "a"
        assert await ids(agent_id="ops") == await ids(last_run_status="ok") == ""
        page = await cron.list(JobQuery(include_disabled=True, offset=1, limit=1))
        assert (page.jobs[0].id, page.total, page.next_offset) == ("a", 3, 2)


async def test_the_log_keeps_each_jobs_latest_runs_and_can_be_searched(world):
    world.model.script += ["rare", "one", "two", "100% Done", ModelError("auth", "No."), "100 done"]
    async with scheduling(world, {"cron": {"runLog": {"keepLines": 3}}}) as (_, cron):
        await add(cron, "rare", schedule=At("2027-01-02T12:00Z"))
        await add(cron)
        await trio.sleep(310)

        async def summaries(**query):
            return [run.summary for run in (await cron.runs(RunQuery(**query))).entries]

        assert await summaries() == ["100 done", None, "100% Done", "rare"]
        assert await summaries(job_id="job", sort_dir="asc", limit=1) == ["100% Done"]
        assert await summaries(status="error") == [None]
        assert await summaries(query="0% d") == ["100% Done"]


async def test_a_run_that_takes_too_long_is_an_error_and_a_listeners_fault_is_its_own(world):
    world.model.otherwise = hang
    async with scheduling(world) as (_, cron):
        with cron.listen(lambda event: 1 / 0):
            await add(cron, payload=AgentTurn("report", timeout_seconds=5))
            await trio.sleep(130)
        assert (await cron.get("job")).state.consecutive_errors == 2


def lacking(ours, theirs, path=""):
    if isinstance(theirs, list):
        return [it for a, b in zip(ours, theirs, strict=True) for it in lacking(a, b, path)]
    if not isinstance(theirs, dict):
        return [] if type(ours) is type(theirs) else [path]
    return [
        it
        for name, value in theirs.items()
        for it in (lacking(ours[name], value, f"{path}.{name}") if name in ours else [name])
    ]


async def test_answers_and_events_have_the_shapes_that_openclaw_sent(world, shared):
    recorded = (shared / "openclaw/fixtures/wire/methods.jsonl").read_text().splitlines()
    frames = [json.loads(line).get("frame", {}) for line in recorded]
    asked, answered = {}, {frame["id"]: frame for frame in frames if frame.get("type") == "res"}
    for frame in frames:
        if frame.get("method", "").startswith("cron.") and answered[frame["id"]]["ok"]:
            asked[frame["method"][5:]] = (frame["params"], answered[frame["id"]]["payload"])
    job_id, events, ours = asked["add"][1]["id"], [], {}
    async with scheduling(world) as (_, cron):
        with cron.listen(events.append):
            ours["status"] = await cron.status()
            ours["add"] = await cron.add(msgspec.convert(asked["add"][0], NewJob), job_id)
            ours["run"] = await cron.run(job_id)
            await trio.sleep(1)
            ours["runs"] = await cron.runs(msgspec.convert(asked["runs"][0], RunQuery))
            ours["list"], ours["get"] = await cron.list(), await cron.get(job_id)
            patch = msgspec.convert(asked["update"][0]["patch"], JobPatch)
            ours["update"] = await cron.update(job_id, patch)
            ours["remove"] = await cron.remove(job_id)
    theirs = {name: answer for name, (_, answer) in asked.items()}
    theirs["events"] = [frame["payload"] for frame in frames if frame.get("event") == "cron"]
    assert lacking(json.loads(msgspec.json.encode({**ours, "events": events})), theirs) == []
