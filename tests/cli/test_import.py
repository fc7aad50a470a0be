import json

from click.testing import CliRunner

from tests.stores import add_row
from turnkeeper.cli import main


def test_it_says_what_came_and_what_will_not_run(tmp_path):
    add_row(tmp_path / "theirs/agents/main/sessions", "main", "one")
    (tmp_path / "theirs/openclaw.json").write_text("{channels: {telegram: {}}}")
    result = CliRunner().invoke(main, ["import", str(tmp_path / "theirs")])
    assert result.exit_code == 0
    for part in ("Copied 1 session(s)", "channels: telegram", "dmScope", "Heartbeats are off"):
        assert part in result.output


def test_a_long_import_shows_its_progress_apart_from_its_result(tmp_path, monkeypatch):
    monkeypatch.setattr("turnkeeper.cli.import_._QUIET_BELOW", 2)
    add_row(tmp_path / "theirs/agents/main/sessions", "main", "one")
    result = CliRunner().invoke(main, ["import", str(tmp_path / "theirs"), "--json"])
    assert json.loads(result.stdout)["sessions"] == 1
    assert result.stderr == "2 of 2 files of agent main\n"
