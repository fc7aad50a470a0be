import json
import os
import shutil
from contextlib import suppress

import pytest
import trio

import turnkeeper
from tests.stores import add_row, archived, holding, snapshot, write_file
from tests.world import hang, path_of, say, texts, until
from turnkeeper.errors import StorageError
from turnkeeper.storage.sql import cron
from turnkeeper.testing import InlineDisk
from turnkeeper.transcript.entries import iso_time

SECRET = "zebrafinch"
KEY = "agent:main:sms:direct:1"


async def plant(world, runtime):
    """Leave the secret everywhere that a session's text can get to."""
    session = runtime.route(turnkeeper.Inbound(channel="sms", peer="1"))
    assert session.key == KEY
    await say(session, f"{SECRET} before the reset " + "x" * 20_000)
    first = await path_of(session)
    first.with_suffix(".trajectory.jsonl").write_text(SECRET)
    await session.reset()
    await say(session, f"{SECRET} again")
    await session.patch(label=SECRET)
    await runtime.storage.notes(KEY, None).append("2027-01-02", SECRET)
    assert await runtime.storage.search(KEY, runtime.storage.row(KEY), SECRET)
    run = cron.RunColumns("job", "run", KEY, 0, "ok", "", SECRET, SECRET.encode())
    await runtime.storage.cron.add("job", cron.JobColumns(None, None, 0, b""))
    await runtime.storage.cron.swap("job", 0, None, run, 10)
    await say(runtime.session(f"{KEY}2"), "a neighbour")
    await trio.sleep(2)
    data = world.store.read_bytes()
    (world.folder / "sessions.json.edited.1").write_bytes(data)
    (world.folder / "sessions.json.rejected.1").write_bytes(data.replace(b'"label"', b"label"))
    records = [f"1 failed in {KEY}: no\nTraceback: {SECRET}", f'{{"event": "{KEY}2 is well"}}']
    (world.state / "turnkeeper/gateway.log").write_text("\n".join([*records, ""]))
    return session


@pytest.mark.files
async def test_a_planted_string_is_in_no_file_afterwards(world):
    async with world.open() as runtime:
        session = await plant(world, runtime)
        assert len(holding(world.state, SECRET)) >= 10
        erased = await session.erase()
        assert holding(world.state, SECRET) == []
        assert (erased.had_row, await session.info()) == (True, None)
        assert await texts(runtime.session(f"{KEY}2")) == ["a neighbour", "re: a neighbour"]
        assert await say(session, "anew") == "re: anew"
    assert holding(world.state, SECRET) == []
    assert list(json.loads((world.folder / "sessions.json.edited.1").read_bytes())) == [f"{KEY}2"]
    assert f"{KEY}2" in (world.folder / "sessions.json.rejected.1").read_text()
    assert "is well" in (world.state / "turnkeeper/gateway.log").read_text()


@pytest.mark.files
async def test_free_pages_are_cleared_where_sqlite_does_not_do_it_itself(world):
    async with world.open() as runtime:
        await runtime.storage.journal.execute(
            lambda sql: sql.execute("PRAGMA secure_delete=0").close()
        )
        await (await plant(world, runtime)).erase()
        assert holding(world.state, SECRET) == []


@pytest.mark.files
async def test_a_session_that_was_deleted_can_be_erased(world):
    async with world.open() as runtime:
        await (await plant(world, runtime)).delete()
    async with world.open() as runtime:
        assert not (await runtime.session(KEY).erase()).had_row
        assert holding(world.state, SECRET) == []


async def test_running_and_queued_messages_end_and_do_not_come_back(world):
    world.model.otherwise = hang
    async with world.open() as runtime:
        runs = [await runtime.session().send(f"{SECRET} {number}") for number in range(3)]
        await until(lambda: world.model.requests)
        await runtime.session().erase()
        assert [(await run.outcome()).status for run in runs] == ["aborted"] * 3
        await trio.sleep(60)
    assert (holding(world.state, SECRET), len(world.model.requests)) == ([], 1)


async def test_forks_are_named_and_kept(world):
    async with world.open() as runtime:
        parent, child, grandchild = map(runtime.session, ("parent", "child", "grandchild"))
        await say(parent, SECRET)
        await child.create(parent=parent, fork=True)
        await grandchild.create(parent=child, fork=True)
        await child.delete()
        assert (await parent.erase()).forks == (child.key, grandchild.key)
        assert SECRET in await texts(grandchild)


class FailingDisk(InlineDisk):
    steps_left = float("inf")

    def _step(self):
        self.steps_left -= 1
        if self.steps_left < 0:
            raise OSError(5, "Input/output error")

    def remove(self, path):
        self._step()
        super().remove(path)

    def rename(self, path, new_path):
        self._step()
        super().rename(path, new_path)


@pytest.mark.files
async def test_an_erasure_that_is_cut_short_at_any_step_is_finished_by_another(world):
    for steps in range(100):
        shutil.rmtree(world.state, ignore_errors=True)
        # OpenClaw's files do not name their session, so only the row leads to them.
        write_file(world.folder, archived("first.jsonl", "reset", 1), text=SECRET)
        write_file(world.folder, "second.jsonl", text=SECRET)
        add_row(
            world.folder,
            KEY,
            "third",
            text=SECRET,
            parent="second.jsonl",
            label=SECRET,
            usageFamilySessionIds=["first"],
        )
        disk, erased = FailingDisk(), None
        async with world.open_and_kill(disk=disk) as runtime:
            disk.steps_left = steps
            with suppress(StorageError):
                erased = await runtime.session(KEY).erase()
            disk.steps_left = float("inf")
        async with world.open() as runtime:
            await runtime.session(KEY).erase()
            assert holding(world.state, SECRET) == []
        if erased:
            break
    assert 5 < steps < 99


@pytest.mark.parametrize(
    ("name", "gone"),
    [
        ("manual", {"5579254a", "e1acfa49", "1a1b5260"}),
        ("dupes", {"a482f19f", "d47baccc"}),
        ("fork", {"cd9353e0"}),
        ("dashboard:3d57acd1-495d-4be9-90e5-fb26a7a66261", {"08180ddd"}),
    ],
)
async def test_of_openclaws_files_only_the_sessions_own_go(world, shared, name, gone):
    before = snapshot(shared / "openclaw/fixtures/rotate/agents/main/sessions")
    world.folder.mkdir(parents=True)
    for file, data in before.items():
        (world.folder / file).write_bytes(data)
    async with world.open() as runtime:
        erased = await runtime.session(name).erase()
    expected = {file for file in before if any(part in file for part in gone)}
    assert before.keys() - snapshot(world.folder).keys() == expected
    assert len(erased.forks) == (2 if name == "manual" else 0)


async def test_archives_of_unknown_owner_are_named(world):
    write_file(world.folder, name := archived("whose.jsonl", "deleted", 1))
    async with world.open() as runtime:
        assert (await runtime.session(KEY).erase()).unattributed == (name,)
    assert (world.folder / name).exists()


async def test_an_archive_that_names_its_session_in_its_last_line_is_erased(world):
    path = write_file(world.folder, archived("theirs.jsonl", "deleted", 1), text=SECRET * 3000)
    owner = {"type": "custom", "customType": "turnkeeper:session", "data": {"sessionKey": KEY}}
    path.write_text(f"{path.read_text()}{json.dumps(owner)}\n")
    async with world.open() as runtime:
        await runtime.session(KEY).erase()
    assert holding(world.state, SECRET) == []


@pytest.mark.files
async def test_an_erasure_takes_no_lock_of_an_earlier_transcript_from_its_holder(world):
    async with world.open() as runtime:
        await say(session := runtime.session(KEY), SECRET)
        earlier = await path_of(session)
        await session.delete(keep_transcript=True)
        claim = {"pid": os.getppid(), "createdAt": iso_time(world.clock.now_ms())}
        (lock := earlier.with_suffix(".jsonl.lock")).write_text(json.dumps(claim))
        with pytest.raises(turnkeeper.SessionBusyError):
            await session.erase()
        lock.unlink()
        await session.erase()
    assert holding(world.state, SECRET) == []
