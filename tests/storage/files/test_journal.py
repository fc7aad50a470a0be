"""A journal that is removed under its runtime, or damaged while it is closed."""

import os
import random
import shutil
import sqlite3
from contextlib import closing

import pytest
import trio

from tests.stores import holding, snapshot
from tests.world import say, texts
from turnkeeper import Inbound, Sender, StorageError
from turnkeeper.admin.doctor import examine
from turnkeeper.storage.sql.tokens import Token
from turnkeeper.testing import InlineDisk

PAGE = 4096


def journal_of(world):
    return world.state / "turnkeeper/journal.sqlite"


def replace_with_a_copy(path):
    os.replace(shutil.copy(path, f"{path}.copy"), path)


@pytest.mark.parametrize(
    ("name", "remove"),
    [
        ("turnkeeper/journal.sqlite", os.remove),
        ("turnkeeper/journal.sqlite", replace_with_a_copy),
        ("turnkeeper/journal.sqlite-wal", os.remove),
        ("turnkeeper/runtime.lock", os.remove),
        ("turnkeeper", shutil.rmtree),
        ("", shutil.rmtree),
    ],
)
async def test_nothing_is_acknowledged_once_the_journal_is_gone(world, name, remove):
    refusals = []

    async def live():
        async with world.open() as runtime:
            await say(runtime.session("ada"), "hello")
            remove(world.state / name)
            with pytest.raises(StorageError, match="removed or replaced") as refusal:
                await runtime.session("bob").send("hello")
            refusals.append(refusal)
            await trio.sleep(10)
            pytest.fail("The runtime did not stop.")

    with pytest.raises(StorageError, match="removed or replaced"):
        await live()
    assert refusals
    assert [*world.rows()] == ["agent:main:ada"]


async def fill(world):
    """Returns the secret of a token that is valid, and of one that was revoked."""
    async with world.open() as runtime:
        tokens = runtime.storage.tokens
        secrets = [await tokens.add(Token(name, "*", Sender(name), 0, None)) for name in "ab"]
        await tokens.revoke("b")
        await say(runtime.route(Inbound("sms", "1")), "undelivered")
        for number in range(30):
            world.model.script.append(f"reply {number} " * 100)
            await say(runtime.session("ada"), "hello", idempotency_key=f"key-{number}")
    return secrets


async def doctor(world, *, fix=False):
    findings = await examine(world.state, fix=fix, clock=world.clock, disk=InlineDisk())
    return next((finding for finding in findings if finding.kind == "damaged-journal"), None)


def without_a_page_of_runs(data):
    start = data.rindex(b"reply 15 ") // PAGE * PAGE
    return data[:start] + bytes(PAGE) + data[start + PAGE :]


@pytest.mark.parametrize(
    ("damage", "keys_lost"),
    [
        (lambda data: data[: -PAGE - 100], range(1, 8)),
        (without_a_page_of_runs, range(1, 5)),
        (lambda data: b"x" * 100 + data[100:], [0]),
        (lambda data: data.replace(b'"run_id":"key-15"', b'"run_id":"key-15\0'), [1]),
    ],
    ids=["cut short", "a page zeroed", "no header", "a record garbled"],
)
async def test_the_doctor_names_damage_and_keeps_all_that_is_undamaged(world, damage, keys_lost):
    valid, revoked = await fill(world)
    assert await doctor(world) is None
    journal_of(world).write_bytes(damaged := damage(journal_of(world).read_bytes()))
    before = snapshot(world.state)
    assert str(journal_of(world)) in (await doctor(world)).message
    assert snapshot(world.state) == before

    finding = await doctor(world, fix=True)
    assert snapshot(world.state)[finding.backup.removeprefix(f"{world.state}/")] == damaged
    assert await doctor(world) is None
    async with world.open() as runtime:
        found = [await runtime.find_run(f"key-{number}") for number in range(30)]
        assert found.count(None) in keys_lost
        assert any("may be lost" in line for line in finding.details) == (None in found)
        assert await runtime.storage.tokens.find(valid)
        assert not await runtime.storage.tokens.find(revoked)
        assert (await anext(runtime.deliveries())).text == "re: undelivered"
        await say(runtime.session("ada"), "still there?")
        assert len(await texts(runtime.session("ada"))) == 62
        await runtime.session("ada").erase()
    assert holding(world.state, "reply 3") == []


async def test_a_start_on_a_damaged_journal_names_it_and_the_remedy(world):
    await fill(world)
    os.truncate(journal_of(world), 30_000)
    with pytest.raises(StorageError, match=r"journal\.sqlite is damaged.*doctor --fix"):
        async with world.open():
            pass


@pytest.mark.chaos
async def test_after_any_damage_the_doctor_leaves_a_journal_that_opens(world):
    await fill(world)
    whole, chance = journal_of(world).read_bytes(), random.Random(1)
    for _ in range(int(os.environ.get("TURNKEEPER_TEST_DAMAGES", "10"))):
        start, size = chance.randrange(len(whole)), chance.choice([1, 50, 5000, 50_000])
        start = chance.choice([start, start // PAGE * PAGE, start % PAGE])
        journal_of(world).write_bytes(
            whole[:start] + chance.randbytes(size) + whole[start + size :]
        )
        await doctor(world, fix=True)
        assert await doctor(world) is None
        with closing(sqlite3.connect(journal_of(world))) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        async with world.open() as runtime:
            assert await say(runtime.session("bob"), "hello") == "re: hello"
