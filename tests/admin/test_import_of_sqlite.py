"""Directories of OpenClaw 2026.9, written by hand. tests/openclaw/ has the real program's."""

import json
import sqlite3
from contextlib import closing

import pytest
import trio
from click.testing import CliRunner

from tests.admin.test_import_of_files import bring
from tests.stores import NOW, add_row, holding, snapshot
from tests.world import say, texts
from turnkeeper.admin.doctor import examine
from turnkeeper.admin.openclaw.database import zstd
from turnkeeper.admin.openclaw.importer import import_state
from turnkeeper.cli import main
from turnkeeper.config.load import load_config
from turnkeeper.errors import ConfigError
from turnkeeper.testing import InlineDisk
from turnkeeper.transcript.entries import iso_time

TABLES = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; PRAGMA user_version = 23;
CREATE TABLE session_nodes (session_key PRIMARY KEY, current_session_id, entry_json);
CREATE TABLE session_windows (session_id PRIMARY KEY, session_key, created_at);
CREATE TABLE transcript_events (
    session_id, seq, event_json, event_zstd, PRIMARY KEY (session_id, seq));
CREATE TABLE session_transcript_archives (
    session_id, session_key, reason, encoding, archive_blob, archive_name, created_at);
CREATE TABLE session_transcript_cold_archives (session_id, archive_name, archive_blob);
CREATE TABLE session_pending_inputs (session_key, state, consumed_event_id);
CREATE TABLE auth_profile_store (store_key, store_json);
"""
RESET = {"type": "reset", "reason": "new"}


def lines(session_id, *entries):
    """A text is a message, the user's and the model's in turn. Ids count from `0`."""
    written, said = [{"type": "session", "version": 4, "id": session_id}], 0
    for number, entry in enumerate(entries):
        if isinstance(entry, str):
            content, role = [{"type": "text", "text": entry}], ("user", "assistant")[said % 2]
            entry, said = (
                {"type": "message", "message": {"role": role, "content": content}},
                said + 1,
            )
        parent = str(number - 1) if number else None
        stamp = iso_time(NOW + len(session_id) * 100 + number)
        written.append({"id": str(number), "parentId": parent, "timestamp": stamp} | entry)
    return [json.dumps(each) for each in written]


class Theirs:
    """A state directory whose database is open, as under a running gateway."""

    def __init__(self, path):
        self.path, self.file = path, path / "agents/main/agent/openclaw-agent.sqlite"
        self.file.parent.mkdir(parents=True)
        self.database = sqlite3.connect(self.file, isolation_level=None)
        self.database.executescript(TABLES)

    def insert(self, table, *values):
        self.database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(values))})", values)

    def session(self, name, session_id, *entries, **fields):
        key, row = f"agent:main:{name}", {"sessionId": session_id, "updatedAt": NOW} | fields
        self.database.execute("DELETE FROM session_nodes WHERE session_key = ?", (key,))
        self.insert("session_nodes", key, session_id, json.dumps(row))
        self.insert("session_windows", session_id, key, NOW)
        for seq, line in enumerate(lines(session_id, *entries) if entries else ()):
            stored = (None, zstd.compress(line.encode())) if len(line) > 1024 else (line, None)
            self.insert("transcript_events", session_id, seq, *stored)

    def archive(self, name, session_id, reason, *entries):
        data = zstd.compress("\n".join(lines(session_id, *entries)).encode())
        file = f"{session_id}.jsonl.{reason}.2027-01-01T00-00-00.000Z.9460f3.zst"
        place = (session_id, f"agent:main:{name}", reason)
        self.insert("session_transcript_archives", *place, "zstd", data, file, NOW)
        (folder := self.path / "agents/main/sessions").mkdir(exist_ok=True)
        (folder / file).write_bytes(data)


@pytest.fixture
def theirs(tmp_path):
    with closing((made := Theirs(tmp_path / "theirs")).database):
        yield made


async def sent(world, runtime, key="main"):
    """What the model is sent before the session's next message."""
    await say(runtime.session(key), "next")
    return [message.text for message in world.model.requests[-1].messages[:-1]]


async def found(runtime, word, key="main"):
    return [hit.text for hit in await runtime.session(key).search(word) if word in hit.text]


@pytest.mark.parametrize("is_running", [True, False])
async def test_plain_and_compressed_entries_come_and_no_file_there_changes(
    world, theirs, is_running
):
    long = "word " * 500
    theirs.session("main", "one", long, "Noted.", label="Home", status="running")
    if not is_running:
        theirs.database.close()
    names = snapshot(theirs.path).keys()
    done = await bring(world, theirs.path)
    assert (done.sessions, done.lost, snapshot(theirs.path).keys()) == (1, [], names)
    row = world.rows()["agent:main:main"]
    assert (row["label"], "status" in row) == ("Home", False)
    async with world.open() as runtime:
        assert await sent(world, runtime) == [long, "Noted."]


SUMMARY = {"type": "compaction", "summary": "In short.", "firstKeptEntryId": "2"}
HIDDEN = {
    "type": "message",
    "message": {"role": "user", "content": "x", "excludeFromContext": True},
}


@pytest.mark.parametrize(
    ("entries", "context"),
    [
        (["locker", "b", RESET], []),
        (["locker", "b", RESET, "c", "d", RESET, "e", "f"], ["e", "f"]),
        (["locker", "b", "c", "d", RESET | {"firstKeptEntryId": "2"}, "e", "f"], [*"cdef"]),
        (["locker", "b", "c", "d", SUMMARY, RESET, "e", "f"], ["e", "f"]),
        (["locker", "b", "c", "d", SUMMARY], ["In short.", "c", "d"]),
        (["locker", "b", HIDDEN, "c", "d"], ["locker", *"bcd"]),
        (
            ["locker", "b", RESET, {"type": "leaf", "targetId": "1"}, "c", "d"],
            ["locker", *"bcd"],
        ),
    ],
    ids=["reset", "two", "kept-tail", "after-summary", "summary", "excluded", "reset-undone"],
)
async def test_the_context_is_openclaws_and_search_reaches_past_it(world, theirs, entries, context):
    theirs.session("main", "one", *entries)
    await bring(world, theirs.path)
    async with world.open() as runtime:
        messages = await sent(world, runtime)
        assert [text.split("<summary>\n")[-1].split("\n")[0] for text in messages] == context
        assert await found(runtime, "locker") == ["locker"]


async def test_earlier_transcripts_are_searched_and_deleted_ones_only_kept(world, theirs):
    theirs.archive("main", "zero", "reset", "anchor")
    theirs.session("main", "first", "barrel")
    theirs.session("main", "second", "cabin", "ok", RESET, "deck", "ok")
    theirs.archive("again", "old", "deleted", "galley")
    theirs.session("again", "fresh", "hello")
    theirs.session("gone", "kept", "hammock")
    theirs.database.execute("UPDATE session_nodes SET entry_json = '{}' WHERE rowid = 3")
    await bring(world, theirs.path)
    assert sorted(world.rows()) == ["agent:main:again", "agent:main:main"]
    for word in ("galley", "hammock"):
        assert [".deleted." in name for name in holding(world.folder, word)] == [True]
    async with world.open() as runtime:
        for word in ("anchor", "barrel", "cabin", "deck"):
            assert await found(runtime, word) == [word]
        assert await found(runtime, "galley", "again") == []
        await runtime.session().erase()
    assert not [word for word in ("anchor", "barrel", "cabin") if holding(world.folder, word)]


async def test_cold_transcripts_come_and_a_missing_one_comes_once_it_is_back(world, theirs):
    def cold(session_id):
        events = lines(session_id, f"cold {session_id}")
        records = [{"kind": "event", "row": {"event_json": line}} for line in events]
        records = [{"kind": "header"}, *records, {"kind": "fts", "row": {"text": "x"}}]
        return zstd.compress("".join(json.dumps(each) + "\n" for each in records).encode())

    for name, data in (("inside", cold("inside")), ("outside", None)):
        theirs.session(name, name)
        theirs.insert("session_transcript_cold_archives", name, f"{name}.jsonl.zst", data)
    done = await bring(world, theirs.path)
    assert (done.sessions, ["agent:main:outside" in each for each in done.lost]) == (1, [True])
    (folder := theirs.path / "agents/main/sessions/cold").mkdir(parents=True)
    (folder / "outside.jsonl.zst").write_bytes(cold("outside"))
    done = await bring(world, theirs.path)
    assert (done.sessions, done.already_here, done.lost) == (1, 1, [])
    async with world.open() as runtime:
        for name in ("inside", "outside"):
            assert await texts(runtime.session(name)) == [f"cold {name}"]


async def test_sqlite_wins_over_the_files_it_replaced_and_a_repeat_changes_nothing(world, theirs):
    add_row(theirs.path / "agents/main/sessions", "main", "one", text="stale")
    theirs.session("main", "one", "current", "ok")
    theirs.session("dm", "two", "hello", "ok", RESET)
    assert (await bring(world, theirs.path)).sessions == 2
    async with world.open() as runtime:
        assert await sent(world, runtime) == ["current", "ok"]
        await runtime.session("dm").delete()
    before = snapshot(world.folder)
    done = await bring(world, theirs.path)
    assert (done.sessions, done.already_here, snapshot(world.folder)) == (0, 2, before)


async def test_what_the_gateway_writes_during_an_import_is_wholly_left_out(world, theirs):
    for number in range(120):
        theirs.session(f"s{number:03}", f"id{number}", "hello")
    counts = []

    def write_meanwhile(progress):
        counts.append((progress.done, progress.total))
        theirs.database.execute("DELETE FROM transcript_events")

    options = {"on_progress": write_meanwhile, "disk": InlineDisk()}
    await import_state(theirs.path, world.state, **options)
    assert (counts, len(holding(world.folder, "hello"))) == ([(100, 120), (120, 120)], 120)


async def test_a_route_and_waiting_messages_are_not_passed_over(world, theirs):
    context = {"channel": "telegram", "to": "telegram:7", "accountId": "bot"}
    theirs.session("main", "one", "hi", delivery={"kind": "external", "context": context})
    theirs.insert("session_pending_inputs", "agent:main:main", "queued", None)
    done = await bring(world, theirs.path)
    row = world.rows()["agent:main:main"]
    assert [row[f"last{name}"] for name in ("Channel", "To", "AccountId")] == [*context.values()]
    assert ["has 1 message(s)" in each for each in done.problems] == [True]


async def test_its_config_keys_checklist_and_jobs_come(world, theirs):
    def profiles(**keys):
        made = {
            f"{name[:-1]}:{name[-1]}": {"type": "api_key", "provider": name[:-1], **key}
            for name, key in keys.items()
        }
        return json.dumps({"profiles": made | {"codex:me": {"type": "oauth", "access": "hush"}}})

    own = profiles(mock1={"key": "hush-1"}, mock2={"key": "hush-2"})
    theirs.insert("auth_profile_store", "primary", own)
    shared = profiles(groq1={"keyRef": {"source": "store", "id": "G"}})
    every = {"name": "Tea", "schedule": {"kind": "every", "everyMs": 60_000}}
    job = every | {"payload": {"kind": "agentTurn", "message": "Tea?", "toolsAllow": ["*"]}}
    beat = every | {"declarationKey": "heartbeat:main", "payload": {"kind": "heartbeat"}}
    (theirs.path / "state").mkdir()
    with closing(sqlite3.connect(theirs.path / "state/openclaw.sqlite")) as state:
        state.executescript(f"""
            CREATE TABLE config_machine_state AS
                SELECT 'authProfiles.store' state_key, '{shared}' value_json;
            CREATE TABLE secret_store_entries AS
                SELECT 'team' scope_kind, 'G' name, 'hush-3' value, NULL deleted_at_ms;
            CREATE TABLE cron_jobs AS SELECT 'tea' job_id, '{json.dumps(job)}' job_json
                UNION SELECT 'beat', '{json.dumps(beat)}';
            CREATE TABLE cron_job_scratch AS SELECT 'beat' job_id, '- The boiler' content;
        """)
    config = {
        "agents": {"entries": {"main": {"workspace": "desk", "heartbeat": {"every": "5m"}}}},
        "models": {"providers": {"mock": {"baseUrl": "http://127.0.0.1:9", "apiKey": "mock:2"}}},
        "session": {"maintenance": {"pruneAfter": "30d"}},
    }
    done = await bring(world, theirs.path, config)
    ours = load_config(world.state)
    assert [ours.environ[f"{name}_API_KEY"] for name in ("MOCK", "GROQ")] == ["hush-2", "hush-3"]
    assert (ours.models.providers["mock"].api_key, "hush" in repr(done)) == (None, False)
    assert sorted(done.not_running["logins"]) == ["codex:me", "mock:1"]
    assert (world.state / "workspace/HEARTBEAT.md").read_text() == "- The boiler"
    assert (ours.agents["main"].heartbeat.every, ours.session.maintenance.mode) == (None, "warn")
    assert (done.cron_jobs, done.problems) == (1, [])
    assert (world.state / ".env").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE transcript_events SET event_json = NULL, event_zstd = x'28b52ffd'",
        "ALTER TABLE session_nodes RENAME TO sessions",
        "ALTER TABLE transcript_events RENAME COLUMN seq TO place",
        None,
    ],
)
def test_a_conversation_that_cannot_be_read_is_named_and_fails_the_command(theirs, damage):
    theirs.session("main", "one", "hello")
    theirs.database.executescript(damage or "")
    theirs.database.close()
    if not damage:
        theirs.file.write_bytes(b"not a database" * 100)
    result = CliRunner().invoke(main, ["import", str(theirs.path)])
    assert result.exit_code == 1
    named = result.output.partition("could NOT be copied")[2]
    assert "agent:main:main" in named or str(theirs.file) in named


async def test_a_start_there_is_refused_and_the_doctor_says_why(world, theirs):
    theirs.database.close()
    await trio.Path(theirs.path).rename(world.state)
    before = snapshot(world.state)
    with pytest.raises(ConfigError, match="turnkeeper import"):
        async with world.open():
            pass
    [finding] = await examine(world.state, fix=True, disk=InlineDisk())
    assert (finding.status, "turnkeeper import" in finding.message) == ("problem", True)
    assert snapshot(world.state) == before


async def test_an_agent_of_its_config_can_be_deleted_afterwards(world, theirs):
    await bring(world, theirs.path, {"agents": {"entries": {"main": {}, "ops": {"name": "Ops"}}}})
    async with world.open() as runtime:
        await runtime.delete_agent("ops")
    assert list(load_config(world.state).agents) == ["main"]
