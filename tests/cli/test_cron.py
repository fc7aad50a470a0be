import time
from datetime import datetime

import pytest

from tests.mock_provider import Fail

HOURLY = ("cron", "add", "--name", "n", "--every", "1h30m", "--message", "Report.")


def test_a_job_is_added_changed_and_removed(either):
    job_id = either.json(*HOURLY, "--model", "mock/mock")["id"]
    assert "every 1h30m" in either("cron", "list").stdout
    edited = either.json("cron", "edit", job_id, "--cron", "0 7 * * *", "--clear-model")
    assert edited["payload"] == {"kind": "agentTurn", "message": "Report."}
    either("cron", "edit", job_id, "--tz", "Asia/Tokyo")
    assert "0 7 * * * Asia/Tokyo" in either("cron", "show", job_id).stdout
    either("cron", "disable", job_id)
    assert either.json("cron", "list")["jobs"] == []
    assert either.json("cron", "list", "--all")["jobs"][0]["status"] == "disabled"
    assert either.json("cron", "enable", job_id)["status"] == "idle"
    assert either.json("cron", "status")["jobs"] == 1
    either("cron", "remove", job_id)
    assert "not found" in either("cron", "get", job_id, code=2).stderr


@pytest.mark.parametrize(
    ("words", "schedule"),
    [
        (["0 7 * * *", "Hi", "--stagger", "5m"], {"expr": "0 7 * * *", "staggerMs": 300_000}),
        (["every 10m", "Hi"], {"everyMs": 600_000}),
        (["2099-07-01T09:00", "Hi", "--tz", "Europe/Paris"], {"at": "2099-07-01T09:00:00+02:00"}),
        (["--at", "2099-07-01T09:00", "--system-event", "Hi"], {"at": "2099-07-01T09:00:00+00:00"}),
    ],
)
def test_schedules_are_written_as_openclaw_takes_them(shell, words, schedule):
    assert shell.json("cron", "add", "--name", "n", *words)["schedule"].items() >= schedule.items()


def test_at_takes_a_duration_from_now(shell):
    before = time.time()
    job = shell.json("cron", "add", "n", "--at", "+20m", "--message", "Hi")
    due = datetime.fromisoformat(job["schedule"]["at"]).timestamp()
    assert before - 1 <= due - 1200 <= time.time()


@pytest.mark.parametrize(
    ("words", "why"),
    [
        (["--every", "1h"], "--message"),
        (["--message", "m"], "--every"),
        (["--message", "m", "--every", "soon"], "duration"),
        (["every now", "m"], "duration"),
        (["--message", "m", "--at", "tomorrow"], "a time like"),
        (["--message", "m", "--at", "2099-01-01", "--tz", "Mars"], "zone"),
        (["--message", "m", "--every", "1h", "--at", "1h"], "only one"),
        (["--message", "m", "--every", "1h", "--tz", "UTC"], "--tz"),
        (["--message", "m", "--every", "1h", "--system-event", "e"], "does not go with"),
        (["--message", "m", "--cron", "61 * * * *"], "cron expression"),
    ],
)
def test_a_job_that_makes_no_sense_is_refused(shell, words, why):
    assert why in shell("cron", "add", "--name", "n", *words, code=2).stderr


def test_a_run_can_be_waited_for_and_is_logged(shell):
    job_id = shell.json(*HOURLY)["id"]
    assert "No gateway" in shell("cron", "run", job_id, code=75).stderr
    shell.provider.script("All quiet.", Fail(401, "Bad key."))
    wait = ("cron", "run", job_id, "--wait", "--poll-interval", "10ms")
    with shell.gateway():
        assert "All quiet." in shell(*wait).stdout
        assert shell.json(*wait, code=1)["status"] == "error"
        assert "not-due" in shell("cron", "run", job_id, "--due").stdout
    runs = shell.json("cron", "runs", "--id", job_id)["entries"]
    assert [run["status"] for run in runs] == ["error", "ok"]
