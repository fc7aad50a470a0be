import json
import sqlite3
from contextlib import closing

import pytest

from tests.stores import add_row, holding, snapshot
from tests.world import say, texts
from turnkeeper.admin.openclaw.importer import import_state
from turnkeeper.config.load import load_config
from turnkeeper.errors import InvalidRequestError, StateDirInUseError
from turnkeeper.runtime.background.cron.ledger import Ledger
from turnkeeper.testing import InlineDisk


@pytest.fixture
def source(tmp_path):
    add_row(tmp_path / "theirs/agents/main/sessions", "main", "one", text="from before")
    return tmp_path / "theirs"


def lasting_files(folder):
    """Even a reader of SQLite writes to its shared-memory file."""
    return {name: data for name, data in snapshot(folder).items() if not name.endswith("-shm")}


async def bring(world, source, config=None):
    if config is not None:
        text = config if isinstance(config, str) else json.dumps(config)
        (source / "openclaw.json").write_text(text)
    before = lasting_files(source)
    done = await import_state(source, world.state, clock=world.clock, disk=InlineDisk())
    assert lasting_files(source) == before
    return done


@pytest.mark.parametrize("name", ["basic", "compact", "rotate"])
async def test_openclaws_directories_come_whole_with_their_paths_repointed(world, shared, name):
    source = shared / "openclaw/fixtures" / name
    done = await bring(world, source)
    old = "/home/user/.openclaw/agents/main/sessions"
    theirs = (source / "agents/main/sessions/sessions.json").read_text()
    assert world.rows() == json.loads(theirs.replace(old, str(world.folder)))
    assert snapshot(world.state / "agents").keys() == snapshot(source / "agents").keys()
    assert all(name.endswith(".trajectory.jsonl") for name in holding(world.folder, old))
    assert snapshot(world.state / "workspace") == snapshot(source / "workspace")
    assert load_config(world.state).agents["main"].workspace == world.state / "workspace"
    assert done.problems == []


async def test_importing_again_overwrites_and_revives_nothing(world, source):
    add_row(source / "agents/main/sessions", "dm", "two")
    await bring(world, source, {})
    async with world.open() as runtime:
        await say(runtime.session(), "since")
        await runtime.session("dm").delete()
    before = snapshot(world.folder)
    done = await bring(world, source)
    assert (done.sessions, done.already_here, snapshot(world.folder)) == (0, 2, before)


async def test_our_own_conversation_and_config_are_kept_beside_theirs(world, source):
    async with world.open() as runtime:
        await say(runtime.session(), "ours")
    (world.state / "openclaw.json").write_text("{} // Mine.")
    done = await bring(world, source, {"gateway": {"port": 1}})
    assert (world.state / "openclaw.json").read_text() == "{} // Mine."
    assert "a config of its own" in " ".join(done.notes)
    async with world.open() as runtime:
        assert await texts(runtime.session()) == ["ours", "re: ours"]
        assert await texts(runtime.session("imported:main")) == ["from before"]


async def test_the_config_keeps_its_comments_and_no_path_leads_back(world, source, tmp_path):
    for folder in (source / "desk/skills/fish", tmp_path / "project/memory"):
        folder.mkdir(parents=True)
    (source / "desk/skills/fish/SKILL.md").write_text("x")
    (source / "desk/memory").symlink_to(tmp_path / "project/memory")
    (tmp_path / "project/memory/note.md").write_text("a note")
    (tmp_path / "project/large.bin").write_text("x")
    (source / ".env").write_text("TOKEN=from-dotenv")
    add_row(source / "custom/main", "agent:main:custom", "three")
    config = """{ // Mine.
      agents: {defaults: {workspace: "desk", heartbeat: {every: "30m"}}, list: [{id: "main"},
        {id: "Ops", workspace: "../project", heartbeat: {every: "5m"}}]},
      gateway: {auth: {token: "${TOKEN}"}}, session: {store: "custom/{agentId}/sessions.json"},
      channels: {telegram: {botToken: "hush"}}, auth: {profiles: {"openai:me": {}}}}"""
    done = await bring(world, source, config)
    loaded = load_config(world.state)
    assert "// Mine." in (world.state / "openclaw.json").read_text()
    assert [agent.heartbeat.every for agent in loaded.agents.values()] == [None, None]
    assert list(snapshot(loaded.agents["ops"].workspace)) == ["memory/note.md"]
    assert (world.state / "workspace/memory/note.md").exists()
    assert not [path for path in world.state.rglob("*") if path.is_symlink()]
    assert (loaded.gateway.auth.token, list(world.rows())) == ("from-dotenv", ["agent:main:custom"])
    absent = done.not_running
    assert [absent[kind] for kind in ("channels", "skills", "logins")] == [
        ["telegram"],
        ["fish"],
        ["openai:me"],
    ]
    assert "hush" not in repr(done)
    assert 'session.dmScope to "main"' in " ".join(done.notes)


async def test_included_files_and_secret_files_still_resolve(world, source):
    (source.parent / "gateway.json").write_text('{auth: {token: {source: "file", id: "/t"}}}')
    (source / "keys.json").write_text('{"t": "from-file"}')
    secrets = {"providers": {"default": {"source": "file", "path": "keys.json"}}}
    await bring(world, source, {"gateway": {"$include": "../gateway.json"}, "secrets": secrets})
    assert load_config(world.state).gateway.auth.token == "from-file"


async def test_settings_that_are_refused_give_way_to_stricter_ones(world, source):
    config = {
        "gateway": {"bind": "lan", "tls": {"enabled": True}, "auth": {"mode": "trusted-proxy"}},
        "session": {"scope": "global", "maintenance": {"mode": "gentle", "pruneAfter": "1d"}},
        "tools": {"deny": ["group:plugins"]},
        "agents": {"list": [{"id": "main", "userTimezone": "Mars/Olympus"}]},
    }
    done = await bring(world, source, config)
    loaded = load_config(world.state)
    assert (loaded.gateway.bind, loaded.tools.deny) == ("loopback", ("*",))
    assert loaded.session.maintenance.prune_after is None
    assert (sum("For now" in note for note in done.notes), done.problems) == (6, [])


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        ("{oops", "not valid JSON5"),
        ("[]", "expected an object"),
        ({"session": 3}, "session"),
        ({"session": {"sendPolicy": {"default": "never"}}}, "sendPolicy"),
        ({"gateway": {"auth": {"token": "${ABSENT}"}}}, "ABSENT is not set"),
    ],
)
async def test_sessions_come_even_if_the_config_needs_a_person(world, source, config, problem):
    done = await bring(world, source, config)
    assert done.sessions == 1
    assert [problem in each for each in done.problems] == [True]


async def test_cron_jobs_come_disabled_from_a_database_that_is_open(world, source):
    every = {"name": "tea", "enabled": True, "schedule": {"kind": "every", "everyMs": 60_000}}
    jobs = {
        "plain": every | {"payload": {"kind": "systemEvent", "text": "hi"}},
        "extras": every | {"payload": {"kind": "agentTurn", "message": "hi", "toolsAllow": []}},
        "shell": every | {"payload": {"kind": "command", "argv": ["ls"]}},
    }
    (source / "state").mkdir()
    with closing(sqlite3.connect(source / "state/openclaw.sqlite")) as live:
        live.executescript("PRAGMA journal_mode=WAL; CREATE TABLE cron_jobs (job_id, job_json)")
        with live:
            live.executemany(
                "INSERT INTO cron_jobs VALUES (?, ?)", [(k, json.dumps(v)) for k, v in jobs.items()]
            )
        done = await bring(world, source)
        assert (await bring(world, source)).cron_jobs == 0
    assert ["payload.toolsAllow" in done.problems[0], "left out" in done.problems[1]] == [
        True,
        True,
    ]
    async with world.open() as runtime:
        stored = await Ledger(runtime.storage, 1, print).jobs()
    assert {job.id: job.enabled for job in stored} == {"plain": False, "extras": False}


async def test_the_whole_rows_of_a_damaged_store_come(world, source):
    store = source / "agents/main/sessions/sessions.json"
    store.write_bytes(store.read_bytes() + b"junk")
    done = await bring(world, source)
    assert (done.sessions, "does not parse" in done.lost[0]) == (1, True)


async def test_it_refuses_a_live_target_an_overlap_and_a_wrong_folder(world, source):
    async with world.open():
        with pytest.raises(StateDirInUseError):
            await bring(world, source, {})
    assert not (world.state / "openclaw.json").exists()
    for target in (source, source / "inside"):
        with pytest.raises(InvalidRequestError, match="overlaps"):
            await import_state(source, target, disk=InlineDisk())
    with pytest.raises(InvalidRequestError, match="no agents folder"):
        await bring(world, source / "agents")


@pytest.mark.parametrize("name", ["clawdbot.json", "moltbot.json"])
async def test_a_directory_from_before_the_name_openclaw_comes_whole(world, source, name):
    (source / name).write_text("{gateway: {port: 7}}")
    (source.parent / "clawd").mkdir()
    (source.parent / "clawd/SOUL.md").write_text("Be kind.")
    add_row(source / "sessions", "agent:main:oldest", "zero")
    done = await bring(world, source)
    assert (done.sessions, load_config(world.state).gateway.port) == (2, 7)
    assert (world.state / "workspace/SOUL.md").read_text() == "Be kind."
    assert "Scheduled resets are off" in " ".join(done.notes)


async def test_the_key_that_openclaw_would_try_first_joins_our_dotenv_once(world, source):
    profiles = {
        f"openrouter:{name}": {"type": "api_key", "provider": "openrouter", "key": f"sk-{name}"}
        for name in ("spare", "work")
    }
    (folder := source / "agents/main/agent").mkdir()
    (folder / "auth-profiles.json").write_text(json.dumps({"profiles": profiles}))
    (source / ".env").write_text("OTHER=1")
    for _ in range(2):
        done = await bring(world, source, {"auth": {"order": {"openrouter": ["openrouter:work"]}}})
        assert (world.state / ".env").read_text() == "OTHER=1\nOPENROUTER_API_KEY='sk-work'\n"
        assert (done.not_running["logins"], done.problems) == (["openrouter:spare"], [])
