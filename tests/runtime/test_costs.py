"""What a session costs follows the work that it does."""

import base64
import json
import random

import pytest
import trio

import turnkeeper
import turnkeeper.disk
from tests.gateway.peers import serving
from tests.world import MAIN, defaults, row_of, say
from turnkeeper.runtime.actor import writer
from turnkeeper.storage.files import scrubber
from turnkeeper.storage.format import reader
from turnkeeper.storage.format.attachments import without_attachments
from turnkeeper.testing import ScriptedModel, simulate

PHOTO = turnkeeper.Image(base64.b64encode(b"\xff\xd8\xff\xe0" * 450_000).decode(), "image/jpeg")


def words(count):
    return " ".join(random.Random(count).choices(("we", "ship", "the", "order", "today"), k=count))


@pytest.fixture
def parsed(monkeypatch):
    """The size of each line that a reader has parsed."""
    sizes, real = [], reader.parse_entry
    for module in ("reader", "index"):
        name = f"turnkeeper.storage.format.{module}.parse_entry"
        monkeypatch.setattr(name, lambda line: sizes.append(len(line)) or real(line))
    return sizes


async def test_a_checkpoint_is_small_and_its_whole_summary_can_be_read(world):
    world.model = ScriptedModel("Fine.", otherwise=(summary := words(1200)))
    async with serving(world) as site:
        session, peer = site.runtime.session(), await site.connect()
        await say(session, words(9000))
        assert summary in (await session.compact()).text
        assert len(site.runtime.storage.row_json(MAIN)) < 2500
        (made,) = (await row_of(session)).compaction_checkpoints
        got = await peer.call("sessions.compaction.get", key=MAIN, checkpointId=made.checkpoint_id)
        assert summary in got["checkpoint"]["summary"]
        assert summary in (await session.token_history()).compactions[0].summary


async def test_a_summary_that_fails_partway_pays_for_no_chunk_twice(world):
    paid, allowed = [], 3

    def answer(request):
        if len(paid) >= allowed:
            return turnkeeper.ModelError("billing", "No credit.")
        paid.append(request.messages[-1].text)
        return f"Notes {len(paid)}."

    world.model = ScriptedModel(otherwise=answer, context_window=20_000)
    async with world.open(defaults(compaction={"memoryFlush": {"enabled": False}})) as runtime:
        session = runtime.session()
        await (await session.send(words(60_000), respond=False)).outcome()
        with pytest.raises(turnkeeper.CompactionError):
            await session.compact()
        await trio.sleep(3600)  # Its actor has gone.
        allowed = 100
        assert await session.compact()
    assert len(paid) == len(set(paid)) > 5
    assert all(f"Notes {number}." in paid[-1] for number in range(1, len(paid)))


async def test_an_idle_session_keeps_no_pictures_in_memory(world):
    async with world.open() as runtime:
        await say(runtime.session("photos"), "Look", images=[PHOTO])
        await say(runtime.session("words"), "Hello")
        await trio.sleep(2)
        assert runtime.activity().actors == 1
        await say(runtime.session("photos"), "And now?")
        assert "Look" in world.sent()[0]


async def test_a_picture_is_noticed_after_a_long_conversation_of_words(world, monkeypatch):
    monkeypatch.setattr(writer, "_SMALL_BYTES", 0)
    async with world.open() as runtime:
        await say(runtime.session(), "Hello")
        await trio.sleep(1.5)
        assert runtime.activity().actors == 1
        await say(runtime.session(), "Look", images=[PHOTO])
        await trio.sleep(1.5)
        assert runtime.activity().actors == 0


async def test_reads_do_not_parse_the_pictures_that_they_leave_out(world, parsed):
    async with serving(world) as site:
        peer = await site.connect()
        for _ in range(3):
            await say(site.runtime.session(), "Look", images=[PHOTO])
        parsed.clear()
        for offset in ({}, {"offset": 1}):
            first = (await peer.call("chat.history", sessionKey=MAIN, **offset))["messages"][0]
            outline = {"type": "image", "mimeType": "image/jpeg", "omitted": True}
            assert first["content"][1] == outline | {"bytes": 1_800_000}
        await peer.call("sessions.list", includeDerivedTitles=True, includeLastMessage=True)
        await peer.call("sessions.messages.subscribe", key=MAIN, after="")
        assert max(parsed) < 2000
        got = await peer.call(
            "chat.message.get", sessionKey=MAIN, messageId=first["__openclaw"]["id"]
        )
        assert got["message"]["content"][1]["data"] == PHOTO.data
        assert sum(size > 2000 for size in parsed) <= 2  # Its own line, and perhaps its reply's.


def test_text_that_looks_like_a_picture_is_left_alone():
    picture = json.dumps({"type": "image", "data": "A" * 50_000})
    for line in (json.dumps({"text": picture}), picture[:-2], picture.replace('A"', 'A\\"B"')):
        assert without_attachments(line.encode()) == line.encode()


async def test_a_title_is_read_once_and_again_after_an_edit(world, parsed):
    async def title():
        return (await peer.call("sessions.list", includeDerivedTitles=True))["sessions"][0]

    async with serving(world) as site:
        session, peer = site.runtime.session(), await site.connect()
        await say(session, "Where is my order?")
        assert (await title())["derivedTitle"] == "Where is my order?"
        await say(session, "Hello?")
        parsed.clear()
        assert (await title())["derivedTitle"] == "Where is my order?"
        assert not parsed
        await trio.sleep(1)
        await (await session.edit((await session.history()).entries[0].id, "A refund")).reply()
        assert (await title())["derivedTitle"] == "A refund"


@pytest.mark.files
async def test_erasing_in_a_large_journal_leaves_no_byte_and_rewrites_nothing(world, monkeypatch):
    monkeypatch.setattr(scrubber, "STEP_BYTES", 64 * 1024)
    journal, dice, statements = world.state / "turnkeeper/journal.sqlite", random.Random(1), []

    def churn(sql):
        """Rows that grow and shrink, which makes SQLite move them between pages."""
        for number in range(3000):
            sql.execute("INSERT INTO patches VALUES (?, 'x', '')", (-number - 1,))
        for _ in range(20_000):
            number = dice.randrange(3000)
            text = ("PINEAPPLE " if number % 2 else "MANGO ") * dice.randrange(1, 150)
            sql.execute("UPDATE patches SET patch = ? WHERE number = ?", (text, -number - 1))
        sql.execute("DELETE FROM patches WHERE patch LIKE 'PINEAPPLE%'")

    def traced(sql):
        sql.set_trace_callback(statements.append)

    async with world.open() as runtime:
        execute = runtime.storage.journal.execute
        await say(runtime.session("ada"), "I live at PINEAPPLE Street")
        await execute(churn)
        await execute(traced)
        await runtime.session("ada").erase()
        assert "VACUUM" not in statements
        await execute(lambda sql: sql.execute("UPDATE patches SET agent_id = 'y' WHERE number < 0"))
        assert await execute(lambda sql: sql.execute("PRAGMA integrity_check").fetchall()) == [
            ("ok",)
        ]
    assert journal.read_bytes().count(b"PINEAPPLE") == 0
    assert b"MANGO" in journal.read_bytes()


def test_a_large_simulated_journal_can_be_erased_from_too(monkeypatch):
    monkeypatch.setattr(scrubber, "STEP_BYTES", 4096)
    monkeypatch.delattr(turnkeeper.disk.Disk, "write_at")  # It would reach a real descriptor.

    async def case(simulation):
        async with simulation.open_runtime(models=[ScriptedModel()]) as runtime:
            for number in range(40):
                await say(runtime.session(f"u{number}"), words(20 * number + 1))
            return await runtime.session("u7").erase()

    assert simulate(case).had_row
