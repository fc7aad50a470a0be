import json
import logging

from turnkeeper.cli.terminal import plain
from turnkeeper.server import logs

logger = logging.getLogger("turnkeeper.test")


def test_the_file_is_rotated_bounded_and_private(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "turnkeeper")  # So that the level is put back afterwards.
    monkeypatch.setattr(logs, "MAX_FILE_BYTES", 500)
    monkeypatch.setattr(logs, "_FLUSH_SECONDS", 60)
    with logs.open_log(plain) as log:
        log.start(tmp_path / "gateway.log")
        for number in range(50):
            logger.info("Line %d", number, extra={"run_id": "r"})
    files = [file.stat() for file in tmp_path.iterdir()]
    assert [(file.st_mode & 0o777, file.st_size <= 500) for file in files] == [(0o600, True)] * 4
    last = json.loads((tmp_path / "gateway.log").read_text().splitlines()[-1])
    assert (last["event"], last["run_id"]) == ("Line 49", "r")


def test_a_start_that_fails_still_prints_its_lines_as_text(monkeypatch, capsys, caplog):
    caplog.set_level(logging.INFO, "turnkeeper")
    monkeypatch.setattr(logs, "_FLUSH_SECONDS", 60)
    with logs.open_log(plain):
        logger.warning("A key: %s", "\x1b[2J\nforged", extra={"run_id": "r session_key=other"})
    line = "A key: \\x1b[2J\n    forged [turnkeeper.test] run_id='r session_key=other'"
    assert line in capsys.readouterr().err
