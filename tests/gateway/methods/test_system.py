from tests.gateway.peers import connected
from tests.world import World


async def test_health_and_status_count_sessions_as_they_are_now(world):
    async with connected(world) as peer:
        await peer.turn("hi")
        await peer.call("sessions.patch", key="unused", label="U")
        assert (await peer.call("health"))["sessions"]["count"] == 2
        recent = (await peer.call("status", includeCliProjection=True))["sessions"]["recent"]
    used = {row["key"]: row["percentUsed"] for row in recent}
    assert used == {"agent:main:main": 0, "agent:main:unused": None}


async def test_the_log_is_followed_by_cursor_across_a_half_line_and_a_rotation(tmp_path):
    world = World(tmp_path)  # In real time, as a thread reads the file.
    log = world.state / "turnkeeper/gateway.log"
    async with connected(world) as peer:
        assert (await peer.call("logs.tail"))["lines"] == []
        log.write_text("one\ntwo\nthr")
        first = await peer.call("logs.tail", limit=1)
        assert (first["lines"], first["truncated"]) == (["two"], True)
        log.write_text("one\ntwo\nthree\nfour\n")
        second = await peer.call("logs.tail", cursor=first["cursor"])
        assert second["lines"] == ["three", "four"]
        assert (await peer.call("logs.tail", maxBytes=7))["lines"] == ["four"]
        log.write_text("new\n")
        third = await peer.call("logs.tail", cursor=second["cursor"])
        assert (third["lines"], third["reset"]) == (["new"], True)


async def test_a_system_event_reaches_the_next_turn_and_no_chat(world):
    async with connected(world) as peer:
        await peer.call("system-event", text="The disk is full.", host="box")
        assert await peer.events("chat") == []
        await peer.call("wake", mode="now", text="Look.")
        assert (await peer.events("chat"))[-1]["isHeartbeat"]
    assert "System: The disk is full." in "".join(world.sent())


async def test_a_jobs_life_is_broadcast(world):
    job = {
        "name": "report",
        "schedule": {"kind": "every", "everyMs": 3_600_000},
        "payload": {"kind": "agentTurn", "message": "Report."},
    }
    async with connected(world) as peer:
        job_id = (await peer.call("cron.add", **job))["id"]
        await peer.call("cron.run", jobId=job_id)
        await peer.events("cron")
        assert (await peer.call("cron.runs", id=job_id))["entries"][0]["status"] == "ok"
        await peer.call("cron.update", id=job_id, patch={"enabled": False})
        await peer.call("cron.remove", id=job_id)
        actions = [event["action"] for event in await peer.events("cron")]
        assert await peer.refusal("cron.run", id=job_id) == "invalid cron.run params: id not found"
        assert "required property 'id'" in await peer.refusal("cron.get")
    assert actions == ["added", "started", "finished", "updated", "removed"]


async def test_a_deleted_agent_is_no_longer_listed_or_served(world):
    config = {"agents": {"list": [{"id": "main"}, {"id": "ops", "name": "Ops"}]}}
    async with connected(world, config) as peer:
        await peer.turn("hi", key="agent:ops:main")
        assert (await peer.call("agent.identity.get", sessionKey="agent:ops:x"))["name"] == "Ops"
        assert (await peer.call("agents.delete", agentId="ops"))["removedSessions"] == 1
        assert [agent["id"] for agent in (await peer.call("agents.list"))["agents"]] == ["main"]
        assert len((await peer.call("health"))["agents"]) == 1
        assert "ops" in await peer.refusal("agent", agentId="ops", message="x", idempotencyKey="2")


async def test_no_question_is_ever_pending(world):
    async with connected(world) as peer:
        assert await peer.call("question.list") == {"questions": []}
