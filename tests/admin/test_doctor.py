import json
import shutil
from pathlib import Path

import pytest

import turnkeeper
from tests.stores import add_row, holding, limits, put_rows, snapshot, write_file
from tests.world import MAIN, entry, exchange, hang, lines, path_of, say, texts, until
from turnkeeper.admin.doctor import examine
from turnkeeper.admin.row_repairs import whole_rows
from turnkeeper.errors import StateDirInUseError, StorageError
from turnkeeper.storage.files.transcript import FileTranscript
from turnkeeper.testing import InlineDisk


def doctor(world, fix=False):
    return examine(world.state, fix=fix, clock=world.clock, disk=InlineDisk())


def kinds(findings):
    return [(finding.kind, finding.status) for finding in findings]


async def repair(world, kind):
    """Checking changes nothing, and after fixing there is nothing left to fix."""
    before = snapshot(world.state / "agents")
    assert (kind, "fixable") in kinds(await doctor(world))
    assert snapshot(world.state / "agents") == before
    fixed = [finding for finding in await doctor(world, fix=True) if finding.kind == kind]
    assert {finding.status for finding in await doctor(world)} <= {"note"}
    return fixed[0]


async def test_a_sound_directory_is_left_as_it_is(world):
    assert await doctor(world, fix=True) == []
    assert not world.state.exists()
    async with world.open() as runtime:
        await say(runtime.session(), "hi")
    before = snapshot(world.folder)
    assert await doctor(world, fix=True) == []
    assert snapshot(world.folder) == before


async def test_beside_a_runtime_it_checks_but_does_not_fix(world):
    async with world.open() as runtime:
        await say(runtime.session(), "hi")
        assert await doctor(world) == []
        with pytest.raises(StateDirInUseError):
            await doctor(world, fix=True)


async def test_after_a_kill_the_files_alone_tell_the_whole_story(world, monkeypatch):
    async def fail(self, new_path):
        raise StorageError("Killed here.")

    async with world.open_and_kill() as runtime:
        await say(runtime.session(), "before")
        old = await path_of(runtime.session())
        with monkeypatch.context() as patched:
            patched.setattr(FileTranscript, "rename", fail)
            row = await runtime.session().reset()
        world.model.otherwise = hang
        await runtime.session().send("are you there?")
    assert old.exists()
    await repair(world, "journal")
    assert world.rows()[MAIN]["sessionId"] == row.session_id
    assert (old.exists(), len(list(world.folder.glob("*.reset.*"))), world.locks()) == (
        False,
        1,
        [],
    )
    [note] = await doctor(world)
    assert (note.kind, note.details[0].endswith("are you there?")) == ("unanswered", True)


def test_every_whole_row_is_salvaged_wherever_the_damage_is():
    nested = {"report": {"sessionId": "inner"}, "label": '"agent:main:x": {"é": 1}'}
    rows = {
        key: {"sessionId": key, "updatedAt": 1, **nested}
        for key in ("agent:a:1", "old", "agent:a:3")
    }
    for indent in (None, 2):
        data = json.dumps(rows, indent=indent, ensure_ascii=False).encode()
        for at in range(len(data)):
            found = whole_rows(data[:at] + b"\0" + data[at + 1 :])
            assert len(found) >= 2, at
            assert all(json.loads(row) == rows[key] for key, row in found.items())


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d + b"junk", lambda d: d[:-40]])
async def test_a_damaged_store_is_kept_and_no_transcript_becomes_an_orphan(world, damage):
    async with world.open() as runtime:
        for name in ("a", "b", "c"):
            await say(runtime.session(name), name)
    write_file(world.folder, "openclaws.jsonl", text="whose?")
    world.store.write_bytes(bad := damage(world.store.read_bytes()))
    fixed = await repair(world, "damaged-store")
    assert snapshot(world.folder)[Path(fixed.backup).name] == bad
    world.clock.jump(99 * 86_400)
    async with world.open() as runtime:
        await runtime.cleanup()
        assert [(await texts(runtime.session(name)))[0] for name in "abc"] == ["a", "b", "c"]
        assert await texts(runtime.session("recovered:openclaws")) == ["whose?"]


async def test_a_damaged_transcript_is_backed_up_and_reads_as_before(world):
    first, second, _, fourth = exchange(4)
    glued = b'{"type":"message","id":"m2","par' + json.dumps(fourth, separators=(",", ":")).encode()
    path = world.seed([first, second, glued + b"\n", entry("m4", "m3", "user", "m4"), b'{"ty'])
    path.write_bytes(bad := path.read_bytes().partition(b"\n")[2])
    fixed = await repair(world, "damaged-transcript")
    assert snapshot(world.folder)[Path(fixed.backup).name] == bad
    header, *entries = lines(path)
    assert (header["type"], header["id"]) == ("session", "seeded")
    assert [(e["id"], e["parentId"]) for e in entries] == [
        ("m0", None),
        ("m1", "m0"),
        ("m3", "m1"),
        ("m4", "m3"),
    ]
    async with world.open() as runtime:
        await runtime.session().erase()
    assert holding(world.folder, "m4") == []


async def test_a_stale_lock_goes_and_a_held_one_stays(world):
    held, stale = (add_row(world.folder, name, name) for name in ("held", "stale"))
    for path in (stale, world.folder / "gone.jsonl"):
        path.with_suffix(".jsonl.lock").write_text(
            '{"pid": 2147483646, "createdAt": "2027-01-02T12:00:00Z"}'
        )
    async with turnkeeper.lock_transcript(held, disk=InlineDisk(), clock=world.clock):
        await repair(world, "stale-lock")
        assert [path.name for path in world.locks()] == ["held.jsonl.lock"]


async def test_legacy_keys_are_renamed_and_no_row_is_lost(world):
    add_row(world.folder, "main", "new")
    rows = {
        "main": {},
        "group:7": {"lastChannel": "irc"},
        "agent:main:Loud": {"odd": [None]},
        "global": {},
    }
    put_rows(world.folder, {key: {"sessionId": f"s{len(key)}", **row} for key, row in rows.items()})
    before = world.store.read_bytes()
    fixed = await repair(world, "legacy-key")
    assert snapshot(world.folder)[Path(fixed.backup).name] == before
    assert {
        key.removeprefix("agent:main:"): row["sessionId"] for key, row in world.rows().items()
    } == {"main": "new", "legacy:main": "s4", "irc:group:7": "s7", "loud": "s15", "global": "s6"}
    assert world.rows()["agent:main:loud"]["odd"] == [None]


async def test_legacy_settings_are_cut_out_and_comments_stay(world):
    world.state.mkdir()
    text = '{session: {\n// Mine.\nparentForkMaxTokens: 1,\nmaintenance: {rotateBytes: "1mb"}}}'
    (config := world.state / "openclaw.json").write_text(text)
    fixed = await repair(world, "legacy-setting")
    assert config.read_text() == "{session: {\n// Mine.\nmaintenance: {}}}"
    assert snapshot(world.state)[Path(fixed.backup).name] == text.encode()


async def test_a_refused_config_is_reported_and_the_stores_are_still_repaired(world):
    add_row(world.folder, "main", "one")
    world.store.write_bytes(world.store.read_bytes() + b"junk")
    (world.state / "openclaw.json").write_text("{gateway: {port: 'x'}}")
    assert kinds(await doctor(world, fix=True)) == [
        ("config", "problem"),
        ("damaged-store", "fixed"),
    ]
    assert list(world.rows()) == [MAIN]


async def test_it_lists_what_openclaw_would_prune_until_that_is_prevented(world):
    add_row(world.folder, "main", "old", days=31, pinnedAt=1)
    add_row(world.folder, "irc:group:1", "group", days=99)
    recent = world.clock.now_ms() - 1000
    put_rows(
        world.folder,
        {f"agent:main:dm{n}": {"sessionId": f"s{n}", "updatedAt": recent + n} for n in range(500)},
    )
    (world.state / "turnkeeper.json").write_text(json.dumps(limits(mode="warn")))  # Unseen by it.
    [note] = await doctor(world)
    assert note.details == (f"{MAIN}: too old", "agent:main:dm0: over the cap of 500")
    assert 'session.maintenance.mode to "warn"' in note.message
    (world.state / "turnkeeper.json").rename(world.state / "openclaw.json")
    assert await doctor(world) == []


@pytest.mark.parametrize("name", ["basic", "compact", "rotate"])
async def test_in_a_moved_openclaw_directory_only_the_paths_change(world, shared, name):
    source = shared / "openclaw/fixtures" / name / "agents"
    shutil.copytree(source, world.state / "agents", copy_function=shutil.copyfile)
    for folder in world.state.rglob("*/"):
        folder.chmod(0o700)
    before = world.store.read_text().replace(
        "/home/user/.openclaw/agents/main/sessions", str(world.folder)
    )
    assert set(kinds(await doctor(world, fix=True))) == {("moved-paths", "fixed")}
    assert world.rows() == json.loads(before)


async def test_a_transcript_with_no_reply_gets_a_silent_one_so_that_openclaw_keeps_it(world):
    world.model.script += [hang]
    async with world.open(drain_seconds=0) as runtime:
        await (await runtime.session().send("overheard", respond=False)).outcome()
        await runtime.session().send("cut off")
        await until(lambda: world.model.requests)
        path = await path_of(runtime.session())
    before = path.read_bytes()
    assert ("openclaw-empties", "note") in kinds(await doctor(world))
    assert path.read_bytes() == before
    assert ("openclaw-empties", "fixed") in kinds(await doctor(world, fix=True))
    assert kinds(await doctor(world, fix=True)) == [("unanswered", "note")]
    assert path.read_bytes().startswith(before)
    assert lines(path)[-1]["message"]["role"] == "assistant"
    async with world.open() as runtime:
        await say(runtime.session(), "next")
        assert (await texts(runtime.session()))[:3] == ["overheard", "cut off", "re: cut off"]
    assert world.sent() == ["overheard", "cut off", "re: cut off", "next"]
