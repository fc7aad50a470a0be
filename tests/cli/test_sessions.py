import json
import time

import pytest

from tests.cli.shell import MAIN


def ago(minutes):
    return {"updatedAt": int(time.time() * 1000) - minutes * 60_000}


@pytest.fixture
def stocked(shell):
    shell.write_rows(
        {
            "agent:main:old": ago(600) | {"pinnedAt": 1},
            "agent:main:new": ago(1) | {"totalTokens": 500, "contextTokens": 2000},
            "agent:main:slack:channel:c": ago(30) | {"archivedAt": 1},
        }
    )
    shell.write_rows({"agent:ops:main": ago(10)}, "ops")
    return shell


def test_the_default_agents_rows_come_newest_first_and_nothing_is_written(stocked):
    before = stocked.files()
    listed = stocked.json("sessions", "--limit", 2)
    assert [(row["key"], row["kind"], row["model"]) for row in listed.pop("sessions")] == [
        ("agent:main:new", "direct", "mock"),
        ("agent:main:slack:channel:c", "group", "mock"),
    ]
    assert listed == {
        "path": str(stocked.store),
        "count": 2,
        "totalCount": 3,
        "limitApplied": 2,
        "hasMore": True,
        "activeMinutes": None,
    }
    assert stocked.files() == before


def test_flags_choose_the_stores_and_the_rows(stocked):
    assert stocked.keys("--agent", "OPS") == ["agent:ops:main"]
    assert stocked.keys("--all-agents", "--active", 20) == ["agent:main:new", "agent:ops:main"]
    assert len(stocked.keys("--all-agents", "--limit", "all")) == 4


def test_a_store_anywhere_can_be_listed(shell, tmp_path):
    (store := tmp_path / "copy.json").write_bytes(b'\xef\xbb\xbf{"legacy": {"sessionId": "s"}}')
    assert shell.keys("--store", store) == ["legacy"]
    store.write_text('{"legacy": ')
    assert "does not parse" in shell("sessions", "--store", store, code=74).stderr


@pytest.mark.parametrize(
    "words",
    [
        ["--limit", "0"],
        ["--limit", "some"],
        ["--active", "-1"],
        ["--agent", "nobody"],
        ["--agent", "ops", "--all-agents"],
        ["--store", "/no/such/sessions.json"],
        ["--store", "sessions.json", "erase", "main", "--force"],
        ["show", "nothing"],
    ],
)
def test_what_makes_no_sense_is_refused(shell, words):
    assert "Error: " in shell("sessions", *words, code=2).stderr


def test_a_table_has_one_line_a_row_and_takes_text_as_text(stocked):
    assert "500/2,000 (25%)" in stocked("sessions").stdout
    stocked.write_rows({"agent:main:日本": {"label": "[red]a\nb\x1b[2J"}, "agent:main:abcd": {}})
    _, first, second = stocked("sessions").stdout.splitlines()
    assert second.endswith(r'"[red]a b\x1b[2J"')
    assert first.index("mock") == second.index("mock") + 2


def test_a_live_gateways_newest_changes_are_listed(shell):
    with shell.gateway():
        shell("chat", "-m", "hi")
        assert shell.keys() == shell.keys("--store", shell.store) == [MAIN]


def test_show_has_the_facts_and_the_last_messages(shell):
    shell("chat", "--agent", "ops", "-m", "one", "-m", "two\nassistant \x1b[2J")
    shown = shell("sessions", "--agent", "ops", "show", "main", "--limit", 2).stdout
    assert "mock/mock" in shown
    assert "\n  two\n  assistant \\x1b[2J\n" in shown
    assert "re: one" not in shown
    entries = shell.json("sessions", "show", "agent:ops:main")["entries"]
    assert [entry["message"]["role"] for entry in entries] == ["user", "assistant"] * 2


def test_compact_reports_the_tokens_and_fails_with_nothing_to_do(either):
    either("chat", "-m", "word " * 3000)
    either.provider.respond = lambda body: "They repeated one word."
    assert f"Compacted {MAIN} from " in either("sessions", "compact", "main").stdout
    assert either.json("sessions", "compact", "main", code=1)["ok"] is False
    assert "no such session" in either("sessions", "compact", "typo", code=1).stderr


def test_compact_can_keep_the_last_lines(either):
    either("chat", "-m", "one", "-m", "two")
    assert "with its last" in either("sessions", "compact", "main", "--max-lines", 2).stdout
    shown = either("sessions", "show", "main").stdout
    assert "re: two" in shown
    assert "re: one" not in shown


def test_search_finds_what_was_said_before_a_reset(either):
    either("chat", "-m", "The locker code is 4711.", "-m", "/new")
    assert "The locker code is 4711." in either("sessions", "search", "main", "locker").stdout
    assert either.json("sessions", "search", "main", "zebra", code=1)["results"] == []


def test_search_with_no_key_covers_every_session(either):
    either("chat", "-m", "The locker is red.")
    either("chat", "--session", "trip", "-m", "A red locker on Main Street.")

    def keys(*words):
        return [hit["sessionKey"] for hit in either.json("sessions", "search", *words)["results"]]

    assert keys("red", "lockers") == ["agent:main:trip", "agent:main:main"]
    assert keys("--all", "main", "street") == ["agent:main:trip"]
    assert "agent:main:trip" in either("sessions", "search", "street").stdout


def test_erase_needs_consent_and_then_leaves_no_trace(either):
    either("chat", "--session", "gone", "-m", "planted-string")
    assert "--force" in either("sessions", "erase", "gone", code=2).stderr
    assert either.keys() == ["agent:main:gone"]
    assert "Erased agent:main:gone" in either("sessions", "erase", "gone", "--force").stdout
    assert [path for path, data in either.files().items() if b"planted-string" in data] == []
    assert "no trace" in either("sessions", "erase", "gone", "--force", code=2).stderr


def test_export_and_erase_take_a_pattern(either):
    for key, text in (("web:u17:a", "planted-string"), ("web:u170:a", "someone else")):
        either("chat", "--session", key, "-m", text)
    (session,) = json.loads(either("export", "web:u17:*").stdout)["sessions"]
    assert "planted-string" in json.dumps(session["transcripts"])
    assert "    planted-string" in either("export", "web:u17:*", "--format", "markdown").stdout
    assert "--force" in either("erase", "web:u17:*", code=2).stderr
    assert "Erased 1 session," in either("erase", "web:u17:*", "--force").stdout
    assert either.keys() == ["agent:main:web:u170:a"]
    assert [path for path, data in either.files().items() if b"planted-string" in data] == []
    assert "no trace" in either("export", "web:u17:*", code=2).stderr


def test_deleting_an_agent_needs_consent_and_spares_main(either):
    either("chat", "--agent", "ops", "-m", "hi")
    either("agents", "delete", "ops", code=2)
    assert "cannot be deleted" in either("agents", "delete", "main", "--force", code=2).stderr
    assert "agent ops and 1 session." in either("agents", "delete", "ops", "--force").stdout
    config = json.loads((either.state / "openclaw.json").read_text())
    assert [agent["id"] for agent in config["agents"]["list"]] == ["main"]
