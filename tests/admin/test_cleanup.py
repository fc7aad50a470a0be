import json

import pytest

from tests.stores import add_row, limits, snapshot, write_file
from tests.world import hang, until
from turnkeeper.admin.cleanup import cleanup_store, preview_cleanup
from turnkeeper.config.load import load_config
from turnkeeper.errors import CorruptStoreError, InvalidRequestError, StateDirInUseError
from turnkeeper.storage.files.lifecycle import read_files
from turnkeeper.testing import InlineDisk


def offline(world, path, state=None, **options):
    config = load_config(state or world.state.with_name("unrelated"))
    return cleanup_store(path, config, clock=world.clock, disk=InlineDisk(), **options)


async def test_a_dry_run_beside_a_runtime_sees_its_patches_and_its_runs(world):
    for name in ("running", "pinned", "idle"):
        add_row(world.folder, f"hook:{name}", name)
    world.model.otherwise = hang
    config = load_config(world.state, limits(mode="warn", pruneAfter="1d"))
    async with world.open(config, drain_seconds=0) as runtime:
        await runtime.session("hook:running").send("hi")
        await until(lambda: world.model.requests)
        await runtime.session("hook:pinned").patch(pinned=True)
        world.clock.jump(2 * 86_400)
        before = snapshot(world.folder)
        async with read_files(config, world.clock, InlineDisk()) as storage:
            [report] = await preview_cleanup(storage)
        assert snapshot(world.folder) == before
    assert report.planned_rows == {"agent:main:hook:idle": "age"}


async def test_a_named_store_is_not_written_under_a_runtime(world):
    add_row(world.folder, "hook:old", "old", days=40)
    async with world.open():
        assert (await offline(world, world.store, dry_run=True)).pruned == 1
        with pytest.raises(StateDirInUseError):
            await offline(world, world.store)
    assert len(world.rows()) == 1


async def test_a_named_store_is_brought_up_to_date_before_it_is_cleaned(world):
    add_row(world.folder, "hook:old", "old", days=40)
    add_row(world.folder, "hook:pinned", "pinned", days=40)
    async with world.open_and_kill() as runtime:
        await runtime.session("hook:pinned").patch(pinned=True)
    assert (await offline(world, world.store, world.state)).pruned == 1
    assert list(world.rows()) == ["agent:main:hook:pinned"]


async def test_a_store_outside_any_state_directory_is_cleaned_in_place(world, tmp_path):
    folder = tmp_path / "loose"
    add_row(folder, "agent:ops:hook:old", "old", days=40)
    add_row(folder, "agent:ops:dm", "dm", days=40, extra={"kept": [1]})
    write_file(folder, "orphan.jsonl", days=40)
    await offline(world, folder / "sessions.json")
    assert [
        row["extra"] for row in json.loads((folder / "sessions.json").read_bytes()).values()
    ] == [{"kept": [1]}]
    assert sorted(name[:17] for name in snapshot(tmp_path)) == [
        "loose/dm.jsonl",
        "loose/old.jsonl.d",
        "loose/sessions.js",
    ]


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("sessions.json", CorruptStoreError),
        ("copy.json", InvalidRequestError),
        ("absent.json", InvalidRequestError),
    ],
)
async def test_no_transcript_is_an_orphan_of_a_store_that_is_not_its_own(world, name, error):
    transcript = write_file(world.folder, "old.jsonl", days=40)
    world.store.write_text("")
    (world.folder / "copy.json").write_text("{}")
    with pytest.raises(error):
        await offline(world, world.folder / name)
    assert transcript.exists()
