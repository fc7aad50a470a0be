import errno
import hashlib
import json
import os
import tracemalloc

import pytest
import trio

from tests.world import MAIN, exchange, hang, row_of, say, texts
from turnkeeper import InvalidRequestError, Query, StorageError
from turnkeeper.storage.format.patches import read_row
from turnkeeper.testing import InlineDisk


def edit(world, change):
    rows = world.rows()
    change(rows)
    world.store.write_text(json.dumps(rows))


async def test_unknown_fields_and_rows_survive_as_they_were_written(world):
    world.seed(exchange(2), future={"big": 12345678901234567890123, "n": 1.50}, label=["odd"])
    edit(world, lambda rows: rows.update({"global": {"sessionId": "g"}, "junk": 7}))
    async with world.open() as runtime:
        await say(runtime.session(), "hi")
    rows = world.rows()
    assert rows[MAIN]["future"] == {"big": 12345678901234567890123, "n": 1.5}
    assert (rows[MAIN]["label"], rows["global"], rows["junk"]) == (["odd"], {"sessionId": "g"}, 7)


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"a": {"sessionId": "x"', b'{"a": {}}\njunk'])
async def test_a_store_that_does_not_parse_is_refused_untouched(world, damage):
    transcript = world.seed(exchange(2))
    world.store.write_bytes(damage)
    with pytest.raises(StorageError, match=r"sessions\.json does not parse.*doctor --fix"):
        async with world.open():
            pass
    assert world.store.read_bytes() == damage
    assert sorted(world.folder.iterdir()) == [transcript, world.store]


@pytest.mark.parametrize("step", ["write", "_sync", "rename"])
async def test_a_save_that_fails_leaves_the_old_file_and_is_reported(
    world, step, caplog, monkeypatch
):
    world.seed([], label="old")
    disk = InlineDisk()

    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with world.open_and_kill(disk=disk) as runtime:
        monkeypatch.setattr(disk, step, full)
        await runtime.session().patch(label="new")
        await trio.sleep(2)
        assert world.rows()[MAIN]["label"] == "old"
        assert "Could not save" in caplog.text
    async with world.open():
        await trio.sleep(1)
        assert world.rows()[MAIN]["label"] == "new"


async def test_many_patches_share_few_rewrites(world, monkeypatch):
    disk, renames = InlineDisk(), []
    monkeypatch.setattr(disk, "rename", lambda *paths: renames.append(os.replace(*paths)))
    async with world.open(disk=disk) as runtime:
        for number in range(200):
            await runtime.session(f"s{number % 7}").patch(category=str(number))
            await trio.sleep(0.01)
        await trio.sleep(1)
        assert world.rows()["agent:main:s3"]["category"] == "199"
    assert len(renames) <= 4


async def test_a_hand_edit_and_an_unwritten_patch_both_stand(world, caplog):
    world.seed([])
    async with world.open() as runtime:
        await runtime.session().patch(category="ours")
        edit(world, lambda rows: rows[MAIN].update(label="theirs"))
        await trio.sleep(1)
        assert (world.rows()[MAIN]["category"], world.rows()[MAIN]["label"]) == ("ours", "theirs")
    assert f"Changed: '{MAIN}'" in caplog.text
    assert len(list(world.folder.glob("sessions.json.*edited.*"))) == 2


async def test_an_editors_stale_copy_does_not_roll_a_row_back(world):
    world.seed(exchange(2))
    stale = world.store.read_bytes()
    async with world.open() as runtime:
        await trio.sleep(1)
        fresh = await runtime.session().reset()
        await trio.sleep(1)
        world.store.write_bytes(stale)
        assert (await row_of(runtime.session())).session_id == fresh.session_id
    assert world.rows()[MAIN]["sessionId"] == fresh.session_id


async def test_deleting_a_row_by_hand_ends_its_runs_and_keeps_its_transcript(world):
    path = world.seed(exchange(2))
    world.model.script.append(hang)
    async with world.open() as runtime:
        run = await runtime.session().send("hi")
        await trio.sleep(1)
        edit(world, dict.clear)
        assert await say(runtime.session(), "anew") == "re: anew"
        assert (await run.outcome()).status == "aborted"
        assert await texts(runtime.session()) == ["anew", "re: anew"]
    assert b"m1" in path.read_bytes()
    assert not world.locks()


@pytest.mark.parametrize(
    "spoil", [lambda path: path.write_text("{oops"), lambda path: path.unlink()]
)
async def test_a_bad_edit_while_running_is_set_aside(world, spoil):
    world.seed([], label="kept")
    async with world.open() as runtime:
        spoil(world.store)
        assert (await row_of(runtime.session())).label == "kept"
    assert world.rows()[MAIN]["label"] == "kept"
    assert len(list(world.folder.glob("sessions.json.rejected.*"))) == 1


async def test_rows_are_listed_pinned_first_then_newest_and_archived_apart(world):
    async def names(**query):
        return [info.key[11:] for info in (await runtime.sessions(Query(**query))).sessions]

    async with world.open() as runtime:
        for key in "abcd":
            await trio.sleep(1)
            await runtime.session(key).patch(pinned=key in "ad", label=f"Room {key}")
        await runtime.session("d").patch(archived=True)
        assert await names() == ["a", "c", "b"]
        assert await names(offset=1, limit=1) == ["c"]
        assert await names(archived=True) == ["d"]
        assert await names(search="room B") == ["b"]
        assert (await row_of(runtime.session("d"))).pinned_at is None


async def test_two_sessions_cannot_take_one_label_even_at_once(world):
    refused = []

    async def claim(key):
        try:
            await runtime.session(key).patch(label="one")
        except InvalidRequestError:
            refused.append(key)

    async with world.open() as runtime, trio.open_nursery() as nursery:
        nursery.start_soon(claim, "a")
        nursery.start_soon(claim, "b")
    assert len(refused) == 1


async def test_openclaws_live_gateway_keeps_us_out_and_stops_us(world, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    digest = hashlib.sha256(str(world.state / "openclaw.json").encode()).hexdigest()[:8]
    lock = tmp_path / f"openclaw-{os.getuid()}/gateway.{digest}.lock"
    lock.parent.mkdir()

    async def run():
        async with world.open():
            lock.write_text(json.dumps({"pid": os.getppid()}))
            await trio.sleep(10)

    for _ in ("appears later", "is there at the start"):
        with pytest.raises(StorageError, match=f"OpenClaw's gateway .process {os.getppid()}"):
            await run()


def test_replaced_versions_of_a_large_row_do_not_pile_up():
    tracemalloc.start()
    try:
        for version in range(500):
            read_row(json.dumps({"sessionId": str(version), "subject": "x" * 100_000}).encode())
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 10_000_000
