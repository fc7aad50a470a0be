import json

from click.testing import CliRunner

from tests.stores import add_row, put_rows
from turnkeeper.cli import main


def run(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


def test_it_fails_until_the_directory_is_repaired(tmp_path):
    add_row(folder := tmp_path / "agents/main/sessions", "irc:group:1", "one")
    (folder / "one.jsonl.lock").touch()
    checked = run("doctor", "--state-dir", tmp_path)
    assert (checked.exit_code, "doctor --fix" in checked.output) == (1, True)
    fixed = run("--state-dir", tmp_path, "doctor", "--fix", "--json")
    [finding] = json.loads(fixed.stdout)["findings"]
    assert (fixed.exit_code, finding["kind"], finding["status"]) == (0, "stale-lock", "fixed")
    assert run("doctor", "--state-dir", tmp_path).output == "All is well.\n"


def test_a_key_cannot_drive_the_terminal(tmp_path):
    put_rows(
        tmp_path / "agents/main/sessions",
        {"agent:main:\x1b[2J": {"sessionId": "a", "updatedAt": 1}},
    )
    output = run("doctor", "--state-dir", tmp_path).output
    assert "agent:main:\\x1b[2J: too old" in output
