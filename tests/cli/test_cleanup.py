import pytest

from tests.cli.shell import MAIN

ROWS = {"agent:main:hook:old": {"updatedAt": 1000}, MAIN: {"updatedAt": 1000}}


def test_a_dry_run_lists_what_would_go_and_a_real_one_removes_it(either):
    either.write_rows(ROWS)
    before = either.store.read_bytes()
    preview = either("sessions", "cleanup", "--dry-run").stdout
    assert "agent:main:hook:old  too old" in preview
    assert "would remove 1 of 2 sessions" in preview
    assert either.store.read_bytes() == before
    report = either.json("sessions", "cleanup")
    assert (report["pruned"], report["afterCount"], report["applied"]) == (1, 1, True)
    assert either.keys() == [MAIN]


def test_warn_mode_removes_nothing_until_it_is_enforced(shell):
    shell.configure(session={"maintenance": {"mode": "warn"}})
    shell.write_rows(ROWS)
    assert "--enforce" in shell("sessions", "cleanup").stdout
    assert len(shell.keys()) == 2
    shell("sessions", "cleanup", "--enforce")
    assert shell.keys() == [MAIN]


@pytest.mark.parametrize("words", [[], ["--dry-run"]])
def test_all_agents_gives_one_report_for_each_store(shell, words):
    report = shell.json("sessions", "--all-agents", "cleanup", *words)
    assert [store["agentId"] for store in report["stores"]] == ["main", "ops"]


def test_a_store_is_never_written_under_a_live_runtime(shell):
    shell.write_rows(ROWS)
    with shell.gateway():
        assert (
            "already using" in shell("sessions", "cleanup", "--store", shell.store, code=75).stderr
        )
        assert shell.json("sessions", "cleanup", "--store", shell.store, "--dry-run")["pruned"] == 1
        assert len(shell.keys()) == 2
    shell("sessions", "cleanup", "--store", shell.store)
    assert shell.keys() == [MAIN]
