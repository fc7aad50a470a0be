"""What the runtime may expect of any `Storage`."""

import json
from contextlib import asynccontextmanager

import pytest
import trio
from msgspec.structs import replace

from tests.world import MAIN, exchange, say
from turnkeeper import Entry, Inbound, InvalidRequestError, Outcome, Query, Request, Row
from turnkeeper.runs.record import ReplyTo, RunRecord
from turnkeeper.runs.work import Compact
from turnkeeper.transcript.messages import UserMessage

pytestmark = pytest.mark.parametrize(
    "world", ["files", pytest.param("postgres", marks=pytest.mark.postgres)], indirect=True
)

OTHER = "agent:main:other"
ROW = Row("first", updated_at=1)
AWKWARD = "nul \0, quote ', mark ?, %s, {}, \\, \u2028, 字, 🙂"


@asynccontextmanager
async def owning(world, *keys):
    async with world.open(resume=False) as runtime:
        for key in keys or [MAIN]:
            await runtime.storage.ownership.enter(key)
        yield runtime.storage


def run_of(world, run_id, key=MAIN, **fields):
    now, request = world.clock.now_ms(), Request(text=AWKWARD)
    run = RunRecord(
        session_key=key, run_id=run_id, fingerprint="f", entry_id=run_id, accepted_at=now
    )
    return replace(run, request=request, **fields)


def ended(world, run):
    return replace(run, request=None, outcome=Outcome("reply", "ok", ended_at=world.clock.now_ms()))


def said(*texts):
    return [Entry("message", f"id-{text[:20]}", message=UserMessage(text)) for text in texts]


async def write(storage, row, *texts):
    transcript = storage.transcript(MAIN, row)
    await transcript.append(said(*texts), release=True)
    return transcript


async def shown(storage, row, limit=100, offset=None):
    return [message.text for message in (await storage.history(MAIN, row, limit, offset)).messages]


async def names(storage):
    return {
        file.name: file for file in await storage.survey("main").files() if file.kind != "other"
    }


async def test_what_was_accepted_survives_a_kill_in_order_with_its_row(world):
    runs = [run_of(world, run_id) for run_id in "cab"]
    async with world.open_and_kill(resume=False) as runtime:
        for run in runs:
            assert await runtime.storage.accept(run, ROW) is None
    async with owning(world) as storage:
        assert await storage.unfinished_runs() == runs
        assert storage.row(MAIN) == storage.located(MAIN, ROW)


async def test_a_known_id_changes_nothing_until_a_day_after_its_run(world):
    async with owning(world) as storage:
        await storage.accept(first := run_of(world, "k"), ROW)
        assert await storage.accept(run_of(world, "k", work=Compact()), Row("second")) == first
        assert await storage.accept(run_of(world, "k", OTHER)) is None
        await storage.commit(MAIN, [done := ended(world, first)])
        assert ((await storage.read_row(MAIN)).session_id, await storage.find_run(MAIN, "k")) == (
            "first",
            done,
        )
        assert (await storage.find_run(None, "k")).session_key == OTHER
        world.clock.jump(24 * 3600 + 1)
        assert await storage.find_run(MAIN, "k") is await storage.find_run(MAIN, "\0") is None
        assert await storage.accept(run_of(world, "k")) is None


async def test_many_sessions_commit_at_once(world):
    keys = [f"agent:main:s{number}" for number in range(300)]
    async with owning(world) as storage:
        async with trio.open_nursery() as nursery:
            for key in keys:
                nursery.start_soon(storage.accept, run_of(world, "k", key), Row(key[11:]))
        assert sorted(run.session_key for run in await storage.unfinished_runs()) == sorted(keys)
        assert await storage.keys_matching("main", "*") == sorted(keys)


async def test_an_outcome_and_its_delivery_are_one_commit(world):
    run = run_of(world, "k", reply_to=ReplyTo(Inbound("sms", "1")))
    async with owning(world) as storage:
        await storage.accept(run, ROW)
        await storage.commit(MAIN, [ended(world, run)])
        reader = storage.reader_of(storage.deliveries.unconfirmed("SMS", None))
        delivery, no_more = await reader.take(), await reader.take()
    assert (delivery.run_id, delivery.text, no_more) == ("k", "ok", None)


async def test_a_patch_keeps_unknown_fields_and_lists_follow_it(world):
    world.seed([], zebra={"b": 1.0, "a": [None]}, category="old")
    async with owning(world, MAIN, OTHER) as storage:
        await storage.commit(OTHER, row=Row("other", updated_at=world.clock.now_ms() + 1))
        assert [each.key for each in (await storage.select(Query())).sessions] == [OTHER, MAIN]
        row = replace(storage.own_row(MAIN), category=None, pinned_at=1, label=AWKWARD)
        await storage.commit(MAIN, row=row)
        assert [each.key for each in (await storage.select(Query())).sessions] == [MAIN, OTHER]
        assert [each.key for each in (await storage.select(Query(label=AWKWARD))).sessions] == [
            MAIN
        ]
    stored = world.rows()[MAIN]
    assert (json.dumps(stored["zebra"]), "category" in stored) == ('{"b": 1.0, "a": [null]}', False)


async def test_of_two_sessions_that_want_a_label_one_gets_it(world):
    refused = []

    async def take(session):
        try:
            await session.patch(label="desk")
        except InvalidRequestError:
            refused.append(session.key)

    async with world.open() as runtime, trio.open_nursery() as nursery:
        for key in (MAIN, OTHER):
            nursery.start_soon(take, runtime.session(key))
    assert len(refused) == 1


async def test_entries_are_chained_and_read_back_as_written_at_any_size(world):
    texts = [AWKWARD, "x" * 700_000, *map(str, range(50))]
    async with owning(world) as storage:
        await write(storage, ROW, *texts[:2])
        for text in texts[2:]:
            transcript = await write(storage, ROW, text)
        assert [message.text for message in transcript.context.messages] == texts
        assert await shown(storage, ROW) == texts
        assert await shown(storage, ROW, 2, offset=50) == texts[:2]
        assert (await storage.header(MAIN, ROW)).id == "first"
        branch = await storage.tail(MAIN, ROW, bool, "id-3")
        assert [entry.id for entry in branch.entries[-2:]] == ["id-2", "id-3"]
    assert transcript.size_bytes == (world.folder / "first.jsonl").stat().st_size


async def test_a_transcript_that_is_not_there_reads_as_empty_and_is_not_made(world):
    async with owning(world) as storage:
        assert (await shown(storage, ROW), await shown(storage, ROW, offset=0)) == ([], [])
        assert (await storage.header(MAIN, ROW), await names(storage)) == (None, {})


@pytest.mark.parametrize("ending", [b'{"type":"message","id":"torn', b"\0\0\0"])
async def test_an_append_after_damage_starts_a_line_and_keeps_every_byte(world, ending):
    before = (path := world.seed([*exchange(2), ending])).read_bytes()
    async with owning(world) as storage:
        await write(storage, row := storage.row(MAIN), "next")
        assert await shown(storage, row) == ["m0", "m1", "next"]
    assert path.read_bytes().startswith(before + b"\n{")


async def test_an_empty_transcript_gets_its_header(world):
    world.seed([]).write_bytes(b"")
    async with owning(world) as storage:
        await write(storage, row := storage.row(MAIN), "hi")
        assert ((await storage.header(MAIN, row)).id, await shown(storage, row)) == (
            "seeded",
            ["hi"],
        )


@pytest.mark.parametrize(
    ("retirement", "kind"), [("reset", "reset"), ("deleted", "deleted"), ("rotated", "transcript")]
)
async def test_a_move_starts_a_transcript_and_retires_the_old_one(world, retirement, kind):
    async with owning(world) as storage:
        await storage.commit(MAIN, row=ROW)
        old = await write(storage, ROW, "old")
        await old.lock()
        await storage.move(MAIN, Row("second"), said("kept"), old=old, retirement=retirement)
        assert await shown(storage, await storage.read_row(MAIN)) == ["kept"]
        found = {
            file.transcript: (file.kind, file.owner) for file in (await names(storage)).values()
        }
    assert found == {"first.jsonl": (kind, MAIN), "second.jsonl": ("transcript", MAIN)}


async def test_a_name_can_be_used_again_once_its_transcript_is_archived(world):
    async with owning(world) as storage:
        await storage.commit(MAIN, row=ROW)
        await (old := await write(storage, ROW, "old")).lock()
        await storage.move(MAIN, None, old=old, retirement="deleted")
        assert await storage.read_row(MAIN) is None
        await write(storage, ROW, "new")
        assert (await shown(storage, ROW), len(await names(storage))) == (["new"], 2)


async def test_a_survey_measures_and_removes(world):
    async with world.open() as runtime:
        await say(runtime.session(), "x" * 20_000)
        await runtime.session().reset()
        await trio.sleep(2)
        survey, files = runtime.storage.survey("main"), await names(runtime.storage)
        archive, current = sorted(files.values(), key=lambda file: file.kind)
        assert (archive.blank, current.blank, current.previous) == (False, True, archive.transcript)
        assert await survey.oldest_archive() == archive.since
        used = await survey.used_bytes()
        assert used == sum(file.size for file in await survey.files()) > 20_000
        await survey.remove([archive], ())
        assert (await survey.used_bytes(), [*await names(runtime.storage)]) == (
            used - archive.size,
            [current.name],
        )


async def test_notes_are_appended_in_order_and_kept_apart(world):
    async with owning(world) as storage:
        private, shared = storage.notes(OTHER, None), storage.notes(MAIN, world.state / "workspace")
        for name, text in [("2027-01-02", "b"), ("2027-01-01", AWKWARD), ("2027-01-02", "c\n")]:
            await private.append(name, text)
        await shared.append("2027-01-02", "ours")
        with pytest.raises(InvalidRequestError):
            await private.append("../up", "no")
        expected = [("2027-01-01", f"{AWKWARD}\n"), ("2027-01-02", "b\nc\n")]
        assert list((await private.read()).items()) == expected
        assert await shared.read() == {"2027-01-02": "ours\n"}
        assert await storage.notes(MAIN, None).read() == {}


async def test_a_search_reaches_past_a_reset_and_no_other_session(world):
    async with world.open() as runtime:
        session, other = runtime.session("desk"), runtime.session(OTHER)
        await say(other, "my locker is 9999")
        await say(session, "my locker is 4711")
        assert (await session.search("lockers"))[0].text.endswith("4711")
        await session.reset()
        await say(session, "and my bike is red")
        hits = await session.search("locker bike")
        assert len(hits) == 4
        assert "9999" not in repr(hits)
        assert await session.search("", around=hits[0].message_id) == sorted(
            hits, key=lambda hit: hit.place
        )
        await session.delete()
        await say(session, "a fresh start")
        assert await session.search("locker") == []


async def test_an_erasure_takes_every_transcript_note_and_run_of_one_session(world):
    async with world.open({"agents": {"list": [{"id": "main"}]}}) as runtime:
        session, storage = runtime.session(OTHER), runtime.storage
        await say(runtime.session(), "stays", idempotency_key="k")
        await say(session, "goes", idempotency_key="k")
        await session.reset()
        await storage.notes(OTHER, None).append("2027-01-02", "goes")
        erased = await session.erase()
        assert (erased.had_row, erased.removed_files, len(await names(storage))) == (True, 3, 1)
        assert await storage.notes(OTHER, None).read() == {}
        assert (await storage.find_run(None, "k")).session_key == MAIN


async def test_an_address_has_answered_only_once_that_is_noted_and_then_for_good(world):
    address = "http://user:secret@127.0.0.1:9/v1"
    async with owning(world) as storage:
        assert not await storage.has_answered(address)
        await storage.note_answered(address)
        assert await storage.has_answered(address)
    async with owning(world) as storage:
        assert await storage.has_answered(address)
        assert not await storage.has_answered(AWKWARD)
        await storage.note_answered(address)
