import os
import re
import subprocess
import sys
from collections import Counter

import pytest
import trio
from click.testing import CliRunner

from turnkeeper.cli import main
from turnkeeper.testing import SimulatedDisk
from turnkeeper.testing.chaos.checker.ledger import OUT_OF_TOUCH
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.cluster import run_cluster_seed
from turnkeeper.testing.chaos.locks import Plan, contend_for_locks
from turnkeeper.testing.chaos.pool import run_all
from turnkeeper.testing.chaos.seeds import run_seed
from turnkeeper.testing.chaos.steps import SCENARIOS, cases_of, run_case, steps_of
from turnkeeper.testing.chaos.timers import run_timers_seed

CI_SEEDS, CLUSTER_SEEDS = range(200), range(60)
FAULTS = {
    *("outage", "poisoned message", "failing job"),
    *("kill", "power cut", "cancel", "clean stop", "disk full", "I/O error", "actor crash"),
    *("provider error", "429", "hung model", "overflow", "bad summary", "slow tool"),
    *("failing tool", "lock holder", "frozen runtime", "damaged line", "day", "month"),
    *("field added", "row deleted", "stale save", "broken save", "refused call"),
    *("markup", "unfinished message", "filter"),
}


def failures(reports):
    return {report.name: str(report.violations[0]) for report in reports if report.violations}


async def elsewhere(*arguments):
    return "agent:main:elsewhere"


def chaos(*arguments):
    return CliRunner().invoke(main, ["chaos", *arguments])


@pytest.mark.chaos
def test_seeds_with_every_kind_of_fault_break_no_promise():
    reports = list(run_all(run_seed, CI_SEEDS))
    assert failures(reports) == {}
    assert set(sum((report.faults for report in reports), Counter())) == FAULTS
    assert set(sum((report.checks for report in reports), Counter())) == set(Promise)


@pytest.mark.chaos
def test_reminders_arrive_once_through_crashes_and_outages():
    reports = list(run_all(run_timers_seed, range(40)))
    assert failures(reports) == {}
    faults = {"kill", "power cut", "outage", "unconfirmed"}
    assert set(sum((report.faults for report in reports), Counter())) == faults


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("runtime.background.cron.running.retry_at_ms", lambda *_: None),
        ("runtime.background.announcements.session_of", elsewhere),
        ("runtime.work.turn.was_sent", lambda *_: False),
        ("transcript.replay.is_quiet_heartbeat", lambda *_: False),
    ],
)
def test_the_trial_of_timers_notices_a_broken_runtime(monkeypatch, name, broken):
    monkeypatch.setattr(f"turnkeeper.{name}", broken)
    assert any(run_timers_seed(seed).violations for seed in range(20))


@pytest.mark.chaos
def test_two_nodes_with_every_kind_of_fault_break_no_promise():
    reports = list(run_all(run_cluster_seed, CLUSTER_SEEDS))
    assert failures(reports) == {}
    assert set(sum((report.faults for report in reports), Counter())) >= {"kill", *OUT_OF_TOUCH}


@pytest.mark.chaos
def test_a_fault_at_any_step_breaks_no_promise():
    cases = [case for scenario in SCENARIOS for case in cases_of(scenario)]
    reports = list(run_all(run_case, cases))
    assert failures(reports) == {}
    missed = [report.name for report in reports if _injected(report.faults) != 2]
    assert missed == []  # Each has its own fault, and the power cut that ends every trial.


def _injected(faults):
    return faults.total() - faults["month"] - faults["field added"]


@pytest.mark.parametrize(
    ("scenario", "action", "name"),
    [
        ("rotation", "create", ".jsonl"),
        ("rotation", "write", ".md"),
        ("compact", "write", ".jsonl"),
        ("reset", "rename", ".jsonl"),
        ("fork", "create", ".jsonl"),
        ("rewrite", "rename", ".tmp"),
        ("clean-up", "rename", ".jsonl"),
        ("clean-up", "remove", "Z"),
    ],
)
def test_a_scenario_does_what_its_name_says(scenario, action, name):
    assert any(step.action == action and step.path.endswith(name) for step in steps_of(scenario))


@pytest.mark.chaos
@pytest.mark.parametrize("run", [run_seed, run_cluster_seed])
def test_a_seed_gives_one_trace_in_any_process(run):
    script = f"from {run.__module__} import {run.__name__} as r\n"
    script += "print(*[r(seed).digest for seed in reversed(range(10))][::-1])"
    here = [run(seed).digest for seed in range(10)]
    assert len(set(here)) == 10
    for hash_seed in ("1", "2"):
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed, "TZ": f"Etc/GMT+{hash_seed}"}
        there = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert there.split() == here


@pytest.mark.chaos
def test_real_processes_that_are_killed_and_frozen_leave_one_branch():
    report = trio.run(contend_for_locks, Plan(3, 1, appends=100, kills=2, freezes=2))
    assert report.verdict.violations == []
    assert report.verdict.checks[Promise.DURABLE] > report.appends >= 100
    assert (len(report.dead_holder_waits), report.freezes) == (2, 2)
    assert report.turns


def test_the_command_counts_faults_and_checks():
    result = chaos("--seeds", "3", "--seed", "5")
    assert result.exit_code == 0, result.output
    assert all(promise.wording in result.output for promise in Promise)
    assert "power cut" in result.output
    assert "3 seeds" in result.output


def test_the_simulated_database_understands_the_backend():
    """If this fails for new SQL, add a rule to `testing/postgres/dialect.py`."""
    result = chaos("cluster", "--seeds", "3")
    assert result.exit_code == 0, result.output


def test_a_failure_prints_its_seed_and_how_to_replay_it(monkeypatch):
    monkeypatch.setattr(SimulatedDisk, "sync_folder", lambda disk, path: None)
    result = chaos("--seed", "12")
    assert result.exit_code == 1
    assert re.search(r"FAILED: seed 12\n  \d\. .* before it was durable", result.output)
    assert "turnkeeper chaos --seed 12 --trace" in result.output
    assert " sync journal.sqlite" in chaos("--seed", "12", "--trace").output


@pytest.mark.parametrize(
    "arguments",
    [
        ["--seeds", "0"],
        ["--trace"],
        ["--seeds", "5", "locks"],
        ["locks", "--transcripts", "3"],
        ["steps", "nothing"],
    ],
)
def test_options_that_make_no_sense_are_refused(arguments):
    assert chaos(*arguments).exit_code == 2
