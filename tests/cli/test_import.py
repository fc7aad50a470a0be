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
