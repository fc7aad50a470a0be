import json

import pytest

from turnkeeper.cli import logs


def line(event, **more):
    record = {"event": event, "level": "info", "logger": "l", "timestamp": "2027-01-02T03:04:05Z"}
    return json.dumps(record | more) + "\n"


@pytest.fixture
def log(shell):
    (shell.state / "turnkeeper").mkdir()
    return shell.state / "turnkeeper/gateway.log"


def test_the_last_lines_are_printed_as_text_even_if_the_config_is_broken(shell, log):
    (shell.state / "openclaw.json").write_text("{")
    log.write_text(line("one") + line("two\n\x1b[2J", run="r") + "not json\x07\n" + "unfinis")
    assert shell("logs", "--limit", 2, "--utc", "--plain").stdout == (
        "2027-01-02 03:04:05 info    two\n    \\x1b[2J run=r\nnot json\\x07\n"
    )


def test_json_has_one_record_a_line_and_no_part_of_one(shell, log):
    log.write_text(line("one") + line("two") + "[1]\n")
    printed = shell("logs", "--json", "--max-bytes", len(line("two")) + 10).stdout
    first, second = map(json.loads, printed.splitlines())
    assert (first["type"], first["message"], first["subsystem"]) == ("log", "two", "l")
    assert second == {"type": "raw", "raw": "[1]"}


def test_no_log_is_not_an_error(shell):
    assert "yet" in shell("logs").stderr


def test_following_misses_no_line_across_a_rotation_or_a_truncation(log, monkeypatch):
    def append(data):
        with log.open("ab") as file:
            file.write(data)

    def rotate():
        append(b"o\nthree\n")
        log.rename(log.with_suffix(".1"))

    steps = [
        lambda: append(b"one\ntw"),
        rotate,
        lambda: append(b"a long fourth\n"),
        lambda: log.write_bytes(b"five\n"),
    ]
    monkeypatch.setattr(logs.time, "sleep", lambda seconds: steps.pop(0)())
    lines = logs.read_lines(log, 0, 1000, 1)
    assert [next(lines) for _ in range(5)] == [b"one", b"two", b"three", b"a long fourth", b"five"]
    lines.close()
