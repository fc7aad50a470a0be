import json
import os
import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest
import trio

from turnkeeper.sessions.rows import Row
from turnkeeper.storage.files.recall import RecallIndex
from turnkeeper.storage.format.layout import Layout
from turnkeeper.testing import InlineDisk

RESET = ".reset.2027-01-01T23-07-32.009Z"


class Past(InlineDisk):
    """Transcripts written by hand, and an index on them."""

    bytes_read = 0

    def __init__(self, state):
        super().__init__()
        self.folder = state / "agents/main/sessions"
        self.folder.mkdir(parents=True)
        self.own = state / "turnkeeper"
        self.index = RecallIndex(Layout(state), self)
        self.count = 0

    def read_at(self, fd, offset, count):
        self.bytes_read += len(data := super().read_at(fd, offset, count))
        return data

    def write_lines(self, *texts, name="a"):
        with (self.folder / f"{name}.jsonl").open("a") as file:
            for text in texts:
                self.count += 1
                message = {"role": "user", "content": text, "timestamp": 1_800_000_000_000}
                entry = {"type": "message", "id": f"m{self.count}", "message": message}
                file.write(json.dumps(entry) + "\n")

    async def find(self, query, *ids, key="agent:main:a", around=None):
        row = Row(ids[-1], usage_family_session_ids=ids) if ids else Row("a")
        return [hit.text for hit in await self.index.search(key, row, query, around)]

    def indexed(self):
        return b"".join(path.read_bytes() for path in self.own.rglob("*") if path.is_file())


@pytest.fixture
def past(tmp_path):
    return Past(tmp_path)


def chatter(count):
    return [f"Some talk about the weather, number {number}." for number in range(count)]


async def test_a_hit_names_its_message_and_words_match_in_any_form(past):
    past.write_lines(*chatter(20), "She was PAINTING the café.", *chatter(20))
    hit, *_ = await past.index.search("agent:main:a", Row("a"), "Who painted a cafe?")
    assert (hit.message_id, hit.role, hit.timestamp) == ("m21", "user", 1_800_000_000_000)
    assert await past.find("zebra") == []


@pytest.mark.parametrize(
    ("planted", "near_miss"),
    [
        ("ZX-4471-Q", "ZX-4471-QB zx 4471 q"),
        ("https://example.com/a?b=1&c=2", "https://example.com/a?b=1&c=22"),
        ("/srv/app/main.py", "srv app main py"),
        ("ops@example.com", "ops example.com"),
    ],
)
@pytest.mark.parametrize("query", ["{}", "What did I say about the weather and {}?"])
async def test_an_identifier_is_the_first_hit_even_inside_a_long_message(
    past, planted, near_miss, query
):
    long = " ".join([*chatter(300), f"({planted}).", *chatter(300)])
    past.write_lines(*chatter(20), long, *[f"weather {near_miss}"] * 30)
    assert f"({planted})." in (await past.find(query.format(planted)))[0]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("我的護照放在書房的抽屜裡", "護照在哪裡？"),
        ("来週は京都へ出張します", "京都の予定"),
        ("うちの猫はタマです", "猫"),
        ("訂單ZX-4471-Q已寄出", "ｚｘ-4471-q"),
        ("Паспорт лежит в столе", "где паспорта"),
        ("여권은 서랍에 있어요", "여권"),
        ("मेरी किताब मेज़ पर है", "किताब"),
    ],
)
async def test_any_script_is_searchable(past, text, query):
    past.write_lines("今天天氣很好", "東京の天気は晴れ", text, "我在家裡", *chatter(10))
    assert (await past.find(query))[0] == text


@pytest.mark.parametrize(
    "query",
    ['"kiwi', "kiwi NOT kiwi", "NEAR(kiwi", "text:* kiwi ^", "\0kiwi\ud800", "kiwi " * 9999],
)
async def test_a_query_is_text(past, query):
    past.write_lines("kiwi")
    assert await past.find(query) == ["kiwi"]
    assert await past.find('"*') == await past.find("") == []


async def test_the_reply_to_a_matching_question_is_found_with_it(past):
    past.write_lines(*chatter(50), "What is your dog called?", "Biscuit.", *chatter(50))
    assert (await past.find("dog"))[:2] == ["What is your dog called?", "Biscuit."]


async def test_reading_on_gives_what_was_said_around_a_hit_in_order(past):
    past.write_lines(*(texts := chatter(600)))
    stretch = await past.find("", around="#300")
    start = texts.index(stretch[0])
    assert stretch == texts[start : start + len(stretch)]
    assert start + 20 < 300 < start + len(stretch) - 20
    assert await past.find("", around="m300") == stretch
    assert await past.find("", around="#9999") == await past.find("", around="what") == []


async def test_a_search_reads_only_what_was_added_even_after_a_reset(past):
    past.write_lines(*chatter(3000))
    await past.index.update("agent:main:a", Row("a"))
    past.write_lines("kiwi one")
    (past.folder / "a.jsonl").rename(past.folder / f"a.jsonl{RESET}")
    past.write_lines("kiwi two", name="b")
    past.bytes_read = 0
    assert sorted((await past.find("kiwi", "a", "b"))[:2]) == ["kiwi one", "kiwi two"]
    assert past.bytes_read < 40_000


async def test_a_line_that_was_half_written_is_found_once_it_is_whole(past):
    past.write_lines("first", "kiwi")
    whole = (path := past.folder / "a.jsonl").read_bytes()
    os.truncate(path, len(whole) - 20)
    assert await past.find("kiwi") == []
    with path.open("ab") as file:
        file.write(whole[-20:])
    assert await past.find("kiwi") == ["kiwi", "first"]


async def test_copied_entries_appear_once_and_a_removed_file_drops_out(past):
    past.write_lines("kiwi gone", "kiwi copied")
    copied = (past.folder / "a.jsonl").read_text().splitlines()[1]
    (past.folder / "b.jsonl").write_text(f"{copied}\n")
    assert sorted(await past.find("kiwi", "a", "b")) == ["kiwi copied", "kiwi gone"]
    (past.folder / "a.jsonl").unlink()
    assert await past.find("kiwi", "a", "b") == ["kiwi copied"]
    assert b"gone" not in past.indexed()


async def test_a_transcript_that_was_edited_by_hand_is_read_again(past):
    past.write_lines("the code is 1234")
    await past.find("code")
    path = past.folder / "a.jsonl"
    path.write_text(path.read_text().replace("1234", "[redacted]"))
    assert await past.find("code") == ["the code is [redacted]"]


async def test_no_session_finds_anothers_text_nor_that_of_its_deleted_namesake(past):
    past.write_lines("locker code 8841")
    past.write_lines("hello", name="b")
    assert await past.find("locker") == ["locker code 8841"]
    assert await past.find("locker", "b", key="agent:main:b") == []
    assert await past.find("", "b", key="agent:main:b", around="m1") == []
    assert await past.find("locker", "b") == []


async def test_forgetting_leaves_no_trace_and_stops_indexing_under_way(past, monkeypatch):
    monkeypatch.setattr("turnkeeper.storage.passages.SLICE_BYTES", 100)
    past.write_lines("zanzibar", *chatter(500))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(past.index.update, "agent:main:a", Row("a"))
        nursery.start_soon(past.index.update, "agent:main:a", Row("a"))
        while b"zanzibar" not in past.indexed():
            await trio.lowlevel.checkpoint()
        assert b"number 499" not in past.indexed()
        await past.index.forget("agent:main:a")
    assert past.indexed() == b""


async def test_a_late_update_does_not_index_a_deleted_sessions_older_files(past):
    past.write_lines("zanzibar")
    await past.index.update("agent:main:a", Row("b", usage_family_session_ids=("a", "b")))
    assert past.indexed() == b""


async def test_slices_add_up_to_the_whole(past, monkeypatch):
    monkeypatch.setattr("turnkeeper.storage.passages.SLICE_BYTES", 500)
    past.write_lines(*(texts := chatter(40)))
    assert await past.find("", around="#1") == texts


def run_sql(statement):
    def damage(path):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(statement)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b"not a database" * 100),
        lambda path: os.truncate(path, 5000),
        run_sql("DELETE FROM passages; PRAGMA user_version = 99"),
        run_sql("DROP TABLE words"),
        run_sql("UPDATE passages SET text = CAST(x'ff' AS TEXT)"),
    ],
)
async def test_an_index_that_is_damaged_or_of_another_version_is_rebuilt(past, damage):
    past.write_lines("kiwi")
    await past.find("kiwi")
    damage(*past.own.rglob("*.sqlite"))
    assert await past.find("kiwi") == ["kiwi"]


async def test_entries_with_no_ids_are_named_by_position(past):
    lines = [{"type": "session"}] + [
        {"type": "message", "message": {"role": "user", "content": text}} for text in ("a", "kiwi")
    ]
    (past.folder / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    hits = await past.index.search("agent:main:a", Row("a"), "kiwi")
    assert [hit.message_id for hit in hits] == ["00000002", "00000001"]


async def test_openclaws_rotated_files_are_searched(shared, tmp_path):
    state = shutil.copytree(shared / "openclaw/fixtures/rotate/agents", tmp_path / "agents").parent
    folder = state / "agents/main/sessions"
    rows = msgspec.json.decode((folder / "sessions.json").read_bytes(), type=dict[str, Row])
    index, key = RecallIndex(Layout(state), InlineDisk()), "agent:main:manual"
    first, *_ = await index.search(key, rows[key], "", around="#1")
    assert first.message_id not in (folder / os.path.basename(rows[key].session_file)).read_text()
    assert first in await index.search(key, rows[key], first.text)
