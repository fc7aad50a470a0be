import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import trio

import turnkeeper
from tests.stores import add_row, archived, holding, limits, write_file
from tests.world import say
from turnkeeper.errors import InvalidRequestError
from turnkeeper.runtime.background import search
from turnkeeper.storage import passages
from turnkeeper.storage import search as index


async def found(runtime, query, **options):
    hits = await runtime.search(query, **options)
    return [hit.session_key.removeprefix("agent:main:") for hit in hits]


async def tell(runtime, key, *texts):
    for text in texts:
        await (await runtime.session(key).send(text, respond=False)).outcome()
        await trio.sleep(1)


async def first_id(session):
    return (await session.history()).entries[0].id


def index_file(world):
    return world.state / "turnkeeper/recall/all.sqlite"


def holders(world, text):
    """The tables of the index that have `text`, or in files its name if any byte of it has."""
    if hasattr(world, "url"):
        from tests.storage.postgres.databases import tables_holding

        return [table for table in tables_holding(world.url, text) if "search" in table]
    return [name for name in holding(world.state, text) if "all.sqlite" in name]


def has_text(world, text):
    """Whether a passage of the index has `text`, without searching and so catching up."""
    if hasattr(world, "url"):
        return "search_passages" in holders(world, text)
    with closing(sqlite3.connect(index_file(world))) as database:
        return text in repr(database.execute("SELECT * FROM search_passages").fetchall())


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(search, "SLICE_SESSIONS", 4)
    monkeypatch.setattr(search, "SMALL_CHANGE_SESSIONS", 5)
    monkeypatch.setattr(search, "RECENT_SESSIONS", 2)


async def test_a_session_needs_all_the_words_in_any_order_and_together_is_best(world):
    async with world.open() as runtime:
        await tell(runtime, "together", "Hello", "The RED bicycles were stolen at the Café")
        await tell(runtime, "apart", "I own a bicycle", "It is red")
        await tell(runtime, "half", "A red herring")
        assert await found(runtime, "bicycle red") == ["together", "apart"]
        assert await found(runtime, "red") == ["half", "apart", "together"]
        assert await found(runtime, "red", limit=1) == ["half"]
        (hit,) = await runtime.search("cafe stolen")
        entry = await runtime.session(hit.session_key).entry(hit.message_id)
        assert (hit.role, hit.text) == ("user", entry.message.text)
        assert await found(runtime, "red unicycle") == await found(runtime, "January") == []


@pytest.mark.parametrize(
    ("text", "other", "query"),
    [
        ("see ORD-1042-B.", "ord 7 costs 1042 b", "ord-1042-b"),
        ("ping 10.0.0.1", "ping 10.1.0.0", "10.0.0.1"),
        ("我想去東京旅行", "京都の東", "東京"),
        ("Alice called", "Bob's call", "alice's"),
        ("to be or not to be", "to go", "not to be"),
        ("a NEAR b", "a b", 'NEAR("a" * \0 \ud800 %'),
        ("x" * 900, "x", "x" * 900),
    ],
    ids=range(7),
)
async def test_a_query_is_words_and_never_syntax(world, text, other, query):
    async with world.open() as runtime:
        await tell(runtime, "right", text)
        await tell(runtime, "wrong", other)
        assert await found(runtime, query) == ["right"]
        assert await found(runtime, query, sessions="agent:main:*") == ["right"]
        assert await found(runtime, "%_ ()") == []


async def test_bad_arguments_are_refused(world):
    async with world.open() as runtime:
        for query, limit in [(None, 1), ("a", 0), ("a", 101)]:
            with pytest.raises(InvalidRequestError):
                await runtime.search(query, limit=limit)


async def test_a_scope_keeps_out_other_sessions_agents_and_notes(world):
    async with world.open({"agents": {"list": [{"id": "main"}, {"id": "ops"}]}}) as runtime:
        for key in ("web:ann:1", "web:bob:1", "agent:ops:main"):
            await tell(runtime, key, "my parcel")
        await runtime.session("web:ann:1").inject("suspected fraud")
        ann = {"sessions": "web:ann:*"}
        assert await found(runtime, "parcel", **ann) == ["web:ann:1"]
        assert await found(runtime, "parcel", agent_id="OPS") == ["agent:ops:main"]
        assert await found(runtime, "parcel", **ann) == ["web:ann:1"]
        assert await found(runtime, "parcel", sessions="") == []
        for query in ("fraud", "parcel fraud"):
            assert await found(runtime, query, **ann) == ["web:ann:1"]
            assert await found(runtime, query, **ann, notes=False) == []


async def test_common_words_far_apart_and_a_talkative_session_hide_nobody(world, monkeypatch):
    monkeypatch.setattr(index, "_PAGE_PASSAGES", 3)
    async with world.open() as runtime:
        await tell(runtime, "quiet", "parcel", "walrus")
        await tell(runtime, "loud", *["parcel"] * 7)
        await tell(runtime, "other", "walrus")
        assert await found(runtime, "parcel") == ["loud", "quiet"]
        assert await found(runtime, "parcel walrus") == ["quiet"]


async def test_it_follows_resets_rotations_archiving_edits_and_deletes(world):
    async with world.open() as runtime:
        session = runtime.session("a")
        await say(session, "apple")
        assert await found(runtime, "apple") == ["a"]
        await session.reset()
        for text in ("banana", "cherry", "damson"):
            await say(session, text)
        banana = await first_id(session)
        assert await session.trim(4)
        for word in ("apple", "banana", "damson"):
            assert await found(runtime, word) == ["a"]
        await (await session.edit(banana, "elder")).reply()
        await session.patch(archived=True)
        for word, keys in [("apple elder", ["a"]), ("banana", []), ("damson", [])]:
            assert await found(runtime, word) == keys
        assert has_text(world, "elder")
        await session.delete()
        assert not has_text(world, "elder")
        await say(session, "fig")
        assert (await found(runtime, "apple"), await found(runtime, "fig")) == ([], ["a"])


async def test_an_edit_after_a_return_leaves_the_other_conversation_findable(world):
    async with world.open() as runtime:
        session = runtime.session("a")
        await say(session, "apple")
        await session.reset()
        await say(session, "banana")
        await session.restore_past((await session.pasts())[0].id)
        await (await session.edit(await first_id(session), "cherry")).reply()
        assert [await found(runtime, word) for word in ("apple", "banana")] == [[], ["a"]]
        assert [past.preview for past in await session.pasts()] == ["banana"]


async def test_many_sessions_are_indexed_in_the_background_with_progress(world, small_slices):
    for number in range(40):
        add_row(world.folder, f"s{number}", f"id{number}", text=f"parcel n{number}", days=1)
    async with world.open() as runtime:
        early = await runtime.search("parcel", limit=100, wait=False)
        assert early.indexing.done < early.indexing.total == 40
        await say(runtime.session("s39"), "meanwhile")
    async with world.open() as runtime:  # It goes on from where it was stopped.
        whole = await runtime.search("parcel", limit=100)
        assert (len(whole), whole.indexing) == (40, None)
        assert await found(runtime, "meanwhile n39") == ["s39"]


async def test_a_long_transcript_is_read_in_slices(world, monkeypatch):
    monkeypatch.setattr(passages, "SLICE_BYTES", 200)
    async with world.open() as runtime:
        await tell(runtime, "a", *(f"word{number}" for number in range(8)))
        assert await found(runtime, "word0 word4 word7") == ["a"]


async def test_a_crash_loses_nothing_and_a_session_erased_in_mid_build_stays_out(
    world, small_slices
):
    for number in range(30):
        add_row(world.folder, f"s{number}", f"id{number}", text=f"parcel zq{number}x", days=1)
    async with world.open_and_kill() as runtime:
        assert (await runtime.search("parcel", wait=False)).indexing
        await runtime.session("s29").erase()
    async with world.open() as runtime:
        assert len(await found(runtime, "parcel", limit=100)) == 29
        assert not holders(world, "zq29x")


@pytest.mark.parametrize("is_deleted_first", [False, True])
@pytest.mark.parametrize("step_bytes", [8192, 1 << 22])
async def test_an_erasure_leaves_no_byte(world, monkeypatch, is_deleted_first, step_bytes):
    monkeypatch.setattr("turnkeeper.storage.files.scrubber.STEP_BYTES", step_bytes)
    async with world.open() as runtime:
        for number in range(8):  # Each search adds a segment.
            await tell(runtime, "doomed", f"zebrafinch{number} " + "quokka " * 100)
            await tell(runtime, f"other{number}", f"parcel {number} " * 50)
            assert await found(runtime, "quokka") == ["doomed"]
        assert holders(world, "ebrafinch")
        if is_deleted_first:
            await runtime.session("doomed").delete()
    async with world.open() as runtime:  # This one has never searched.
        await runtime.session("doomed").erase()
        assert not any(holders(world, text) for text in ("ebrafinch", "uokka", "doomed"))
        assert len(await found(runtime, "parcel")) == 8


async def test_clean_up_takes_what_it_removes_out_of_the_index(world, small_slices):
    add_row(world.folder, "a", "new", text="banana", days=2, usageFamilySessionIds=["old", "new"])
    write_file(world.folder, archived("old.jsonl", "reset", 90), days=90, text="apple")
    for number in range(3):
        add_row(world.folder, f"recent{number}", f"id{number}")
    config = limits(mode="warn", resetArchiveRetention="30d")
    async with world.open(config) as runtime:
        assert await found(runtime, "apple") == ["a"]
        await runtime.cleanup(enforce=True)
        assert not has_text(world, "apple")
        assert (await found(runtime, "banana"), await found(runtime, "apple")) == (["a"], [])


@pytest.mark.files
async def test_hand_edits_are_followed(world, small_slices):
    old = add_row(world.folder, "old", "old", text="apple " + "pad " * 2000, days=9)
    recent = [add_row(world.folder, f"r{n}", f"r{n}", text="cherry") for n in range(2)]

    def rewrite(path, before, after):
        path.write_text(path.read_text().replace(before, after))
        os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))

    async with world.open() as runtime:
        assert await found(runtime, "apple") == ["old"]
        rewrite(recent[0], "cherry", "damson")
        assert await found(runtime, "damson") == ["r0"]
        rewrite(old, "apple", "lemon")
        assert await found(runtime, "apple") == []
        rewrite(old, "lemon", "mango")
        await trio.sleep(search.AUDIT_SECONDS)
        await runtime.search("anything")
        await trio.sleep(1)
        assert await found(runtime, "mango") == ["old"]
        add_row(world.folder, "imported", "imported", text="olive", days=20)
        assert await found(runtime, "olive") == ["imported"]
        recent[1].unlink()
        recent[1].symlink_to(old)
        assert (await found(runtime, "cherry"), await found(runtime, "mango")) == ([], ["old"])


@pytest.mark.files
@pytest.mark.parametrize("harm", ["garbage", "cut", "removed", "version", "table", "source"])
async def test_a_damaged_index_is_built_again(world, small_slices, harm):
    for number in range(9):
        add_row(world.folder, f"s{number}", f"id{number}", text="parcel")
    statements = {
        "version": "PRAGMA user_version = 99",
        "table": "DROP TABLE search_passages",
        "source": "UPDATE search_sessions SET source = x'ff'",
    }
    async with world.open() as runtime:
        await runtime.search("parcel")
        path = index_file(world)
        if harm in statements:
            with closing(sqlite3.connect(path)) as database:
                database.executescript(statements[harm])
        elif harm == "removed":
            path.unlink()
        else:
            path.write_bytes(b"junk" * 999 if harm == "garbage" else path.read_bytes()[:9000])
        assert len(await found(runtime, "parcel")) == 9


def test_nothing_is_made_or_imported_before_the_first_search(tmp_path):
    program = """if True:
        import glob, sys, turnkeeper
        from turnkeeper.testing import ScriptedModel
        with turnkeeper.open_runtime(sys.argv[1], models=[ScriptedModel()]) as runtime:
            for key in "ab":
                runtime.session(key).send("parcel").reply()
            runtime.session("b").erase()
            assert not [name for name in sys.modules if name.endswith(".search")]
            assert not glob.glob(sys.argv[1] + "/**/all.sqlite*", recursive=True)
            hits = runtime.search("parcel")
            assert isinstance(hits, turnkeeper.SearchResults) and hits.indexing is None
            assert [hit.session_key for hit in hits] == ["agent:main:a"]
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=60)


async def test_a_model_still_searches_only_its_own_session(world):
    async with world.open() as runtime:
        await tell(runtime, "other", "zebrafinch")
        await tell(runtime, "own", "parcel")
        assert isinstance((await runtime.search("zebrafinch"))[0], turnkeeper.SessionHit)
        assert not await runtime.session("own").search("zebrafinch")


async def test_a_reset_in_the_middle_of_a_search_hides_nothing(world, monkeypatch):
    async with world.open() as runtime:
        await tell(runtime, "ann", "a teapot")
        update, resets = search.Searcher._update_slice, [runtime.session("ann").reset]

        async def after_a_reset(*arguments, **options):
            if resets:
                await resets.pop()()
            return await update(*arguments, **options)

        monkeypatch.setattr(search.Searcher, "_update_slice", after_a_reset)
        assert await found(runtime, "teapot") == ["ann"]


async def test_a_passing_error_of_the_disk_hides_nothing(world, monkeypatch):
    async with world.open() as runtime:
        await tell(runtime, "ann", "a teapot")
        assert await found(runtime, "teapot") == ["ann"]
        files, errors = index.SearchIndex._files, [OSError("Input/output error")]

        def failing_once(*arguments):
            if errors:
                raise errors.pop()
            return files(*arguments)

        monkeypatch.setattr(index.SearchIndex, "_files", failing_once)
        assert (await found(runtime, "teapot"), errors) == (["ann"], [])
