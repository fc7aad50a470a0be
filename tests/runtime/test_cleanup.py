import json

import msgspec
import pytest
import trio

import turnkeeper
from tests.stores import add_row, archived, limits, put_rows, snapshot, write_file
from tests.world import hang, say, until
from turnkeeper.runtime.background.maintenance.service import Maintenance
from turnkeeper.storage.files.survey import FileSurvey

UUID = "123e4567-e89b-12d3-a456-426614174000"


def names(world):
    return {key.removeprefix("agent:main:") for key in world.rows()}


def files(world):
    return {path.name for path in world.folder.iterdir()} - {"sessions.json"}


def clutter(world):
    add_row(world.folder, "main", "main", days=90)
    add_row(world.folder, "acp:old", "stale", days=31)
    for number in range(4):
        add_row(world.folder, f"hook:{number}", f"h{number}", days=number, text="x" * 5000)
    for name in ("orphan.jsonl", "orphan.trajectory.jsonl", f"x.checkpoint.{UUID}.jsonl"):
        write_file(world.folder, name, days=40)
    write_file(world.folder, "main.trajectory.jsonl", days=40)
    write_file(world.folder, archived("theirs.jsonl", "reset", 2))


async def test_dry_run_and_warn_change_no_byte_and_plan_what_enforcement_does(world):
    clutter(world)
    before = snapshot(world.folder)
    config = limits(mode="warn", maxEntries=3, maxDiskBytes=12_000, highWaterBytes=8000)
    async with world.open(config) as runtime:
        [dry] = await runtime.cleanup(dry_run=True, enforce=True)
        [warned] = await runtime.cleanup()
        await trio.sleep(60)
        assert snapshot(world.folder) == before
        [done] = await runtime.cleanup(enforce=True)
    assert (
        dry.planned_rows
        == warned.planned_rows
        == {
            "agent:main:acp:old": "age",
            "agent:main:hook:3": "cap",
            "agent:main:hook:2": "budget",
            "agent:main:hook:1": "budget",
        }
    )
    assert names(world) == {"main", "hook:0"}
    assert files(world) == before.keys() - {"sessions.json", *dry.planned_files}
    assert files(world) == {"main.jsonl", "main.trajectory.jsonl", "h0.jsonl"}
    assert (done.pruned, done.capped, done.applied, done.applied_count) == (1, 1, True, 2)
    assert (done.disk_budget, done.unreferenced_artifacts) == (
        dry.disk_budget,
        dry.unreferenced_artifacts,
    )
    assert not warned.applied


async def test_a_report_has_the_shape_of_openclaws(world, shared):
    frames = (shared / "openclaw/fixtures/wire/client-cli-cleanup.jsonl").read_text().splitlines()
    theirs = next(json.loads(line) for line in frames if "appliedCount" in line)["frame"]["payload"]
    async with world.open() as runtime:
        [ours] = msgspec.to_builtins(await runtime.cleanup())
    assert {k: type(v) for k, v in ours.items()} == {k: type(v) for k, v in theirs.items()}
    assert ours["unreferencedArtifacts"].keys() == theirs["unreferencedArtifacts"].keys()


async def test_a_pruned_rows_transcript_is_archived(world):
    data = add_row(world.folder, "acp:old", "stale", days=31).read_bytes()
    async with world.open() as runtime:
        await runtime.cleanup()
    [archive] = world.folder.glob("stale.jsonl.deleted.*")
    assert archive.read_bytes().startswith(data)


async def test_a_transcript_that_another_row_names_stays_in_place(world):
    add_row(world.folder, "cron:job", "both")
    add_row(world.folder, "cron:job:run:both", "both", days=31)
    async with world.open() as runtime:
        await runtime.cleanup()
    assert (names(world), files(world)) == ({"cron:job"}, {"both.jsonl"})


@pytest.mark.files
async def test_running_locked_active_and_legacy_rows_stay(world):
    for name in ("running", "active", "idle"):
        add_row(world.folder, f"hook:{name}", name, days=40)
    locked = add_row(world.folder, "hook:locked", "locked", days=40)
    put_rows(world.folder, {"hook:legacy": {"sessionId": "legacy", "updatedAt": 1}})
    world.model.otherwise = hang
    async with world.open(drain_seconds=0) as runtime:
        await runtime.session("hook:running").submit(turnkeeper.Request(text="hi", origin="cron"))
        async with turnkeeper.lock_transcript(locked, disk=runtime.storage.disk, clock=world.clock):
            [report] = await runtime.cleanup(active_key="Hook:Active")
    assert report.pruned == 1
    assert names(world) == {"hook:running", "hook:active", "hook:locked", "hook:legacy"}


@pytest.mark.files
async def test_a_row_that_changes_after_the_plan_keeps_its_files(world):
    add_row(world.folder, "hook:1", "one")
    async with world.open(limits(mode="warn", maxDiskBytes=1)) as runtime:

        class Overtaken(FileSurvey):
            async def lent(self):
                await runtime.session("hook:1").patch(pinned=True)
                return []

        runtime.storage.survey = lambda agent: Overtaken.of(runtime.storage, agent)
        maintenance = Maintenance(runtime._supervisor)
        [report] = await maintenance.cleanup(enforce=True)
    assert (names(world), files(world), report.would_mutate) == ({"hook:1"}, {"one.jsonl"}, False)


@pytest.mark.files
async def test_a_transcript_whose_row_is_on_its_way_is_no_orphan(world):
    async with world.open(limits(mode="warn", maxDiskBytes=1)) as runtime:
        await say(runtime.session(), "hi")
        commit = runtime.storage._commit

        async def slow_commit(what):
            await trio.sleep(5)
            return await commit(what)

        runtime.storage._commit = slow_commit
        async with trio.open_nursery() as nursery:
            nursery.start_soon(runtime.session().reset)
            await trio.sleep(1)
            await runtime.cleanup(enforce=True)
    assert f"{world.rows()['agent:main:main']['sessionId']}.jsonl" in files(world)


@pytest.mark.files
async def test_fix_missing_drops_rows_with_no_conversation_but_not_a_torn_one(world):
    add_row(world.folder, "gone", "gone").unlink()
    add_row(world.folder, "blank", "blank", text=None)
    torn = add_row(world.folder, "torn", "torn", text=None)
    torn.write_bytes(torn.read_bytes() + b'{"type":"message","id":"m","mess')
    add_row(world.folder, "astray", "astray", sessionFile="/old/other.jsonl")
    async with world.open() as runtime:
        assert not (await runtime.cleanup())[0].would_mutate
        [report] = await runtime.cleanup(fix_missing=True)
    assert (report.missing, report.repaired, names(world)) == (2, 1, {"torn", "astray"})
    assert world.rows()["agent:main:astray"]["sessionFile"] == str(world.folder / "astray.jsonl")
    assert not list(world.folder.glob("gone*"))


async def test_the_parent_of_another_agents_fork_is_referenced(world):
    write_file(world.folder, "parent.jsonl", days=40)
    ops = world.state / "agents/ops/sessions"
    add_row(ops, "subagent:1", "fork", parent="parent.jsonl", parentSessionKey="agent:main:main")
    async with world.open({"agents": {"list": [{"id": "main"}, {"id": "ops"}]}}) as runtime:
        assert [report.agent_id for report in await runtime.cleanup()] == ["main", "ops"]
        with pytest.raises(turnkeeper.InvalidRequestError, match="no agent 'ghost'"):
            await runtime.cleanup(agent_ids=["ghost"])
    assert files(world) == {"parent.jsonl"}


async def test_openclaws_rotated_files_are_all_referenced(world, shared):
    source = shared / "openclaw/fixtures/rotate/agents/main/sessions"
    world.folder.mkdir(parents=True)
    for path in source.iterdir():
        (world.folder / path.name).write_bytes(path.read_bytes())
    world.clock.set("2099-01-01T00:00:00Z")
    async with world.open() as runtime:
        [report] = await runtime.cleanup()
    assert (report.unreferenced_artifacts.scanned_files, report.would_mutate) == (18, False)


async def test_starting_and_reading_prune_nothing_and_a_write_does(world):
    clutter(world)
    async with world.open() as runtime:
        add_row(world.folder, "edited-in", "edited")
        await runtime.sessions()
        await runtime.session("acp:old").history()
        await trio.sleep(60)
        assert "acp:old" in names(world)
        await runtime.session().patch(label="home")
        await until(lambda: "acp:old" not in names(world))
    assert "orphan.jsonl" in files(world)


async def test_writes_apply_the_cap_in_batches(world):
    counts = []
    async with world.open(limits(maxEntries=50)) as runtime:
        for number in range(76):
            await runtime.session(f"hook:{number}").patch(category="x")
            await trio.sleep(2 if number > 70 else 0)
            counts.append((await runtime.sessions()).total)
    assert counts[-4:] == [73, 74, 50, 51]


@pytest.mark.files
async def test_writes_below_every_limit_do_not_look_over_the_store(world, monkeypatch):
    async with world.open() as runtime:
        await say(runtime.session(), "the first write after a start has it looked over")
        await trio.sleep(5)
        passes, rows = [], FileSurvey.rows
        monkeypatch.setattr(FileSurvey, "rows", lambda *given: passes.append(1) or rows(*given))
        for number in range(20):
            await runtime.session(f"sms:direct:{number}").patch(category="x")
            await trio.sleep(5)
        assert not passes
        world.clock.jump(3600)
        await runtime.session().patch(category="x")
        await until(lambda: passes)


@pytest.mark.files
@pytest.mark.parametrize("limit", [{"resetArchiveRetention": "1d"}, {"maxDiskBytes": 5000}])
async def test_a_write_applies_the_limits_on_files(world, limit):
    archive = write_file(world.folder, archived("a.jsonl", "reset", 2), text="x" * 6000)
    async with world.open(limits(**limit)) as runtime:
        await say(runtime.session(), "hi")
        await until(lambda: not archive.exists())
    assert names(world) == {"main"}


async def test_warn_mode_says_once_what_writes_would_remove(world, caplog):
    clutter(world)
    async with world.open(limits(mode="warn", maxEntries=1)) as runtime:
        for _ in range(3):
            await say(runtime.session(), "hi")
            await trio.sleep(5)
    assert caplog.text.count("would remove 4 row(s)") == 1
    assert len(names(world)) == 6


@pytest.mark.parametrize(
    "limit", [{"pruneAfter": True}, {"pruneAfter": "0d"}, {"maxEntries": 0}, {"maxDiskBytes": -1}]
)
async def test_a_limit_that_makes_no_sense_is_refused_and_deletes_nothing(world, limit):
    clutter(world)
    before = snapshot(world.state)
    with pytest.raises(turnkeeper.ConfigError, match=next(iter(limit))):
        async with world.open(limits(**limit)):
            pass
    assert snapshot(world.state) == before
