"""The checker notices a runtime that breaks its promise about waits."""

import pytest
from msgspec.structs import replace

from tests.testing.test_chaos import CI_SEEDS
from turnkeeper.runs.waits import opened
from turnkeeper.storage.sql.waits import WaitTable
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.seeds import run_seed, settings_of
from turnkeeper.testing.chaos.steps import cases_of, run_case

START = WaitTable.start


async def nothing(*arguments, **options):
    return None


async def done(*arguments, **options):
    return True


async def always_the_first(*arguments, **options):
    await START(*arguments, **options)
    return True


def with_other_arguments(*arguments):
    wait = opened(*arguments)
    return replace(wait, arguments={"item": wait.arguments["item"].strip("[]")})


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("turn.calls.approver_of", nothing),
        ("runs.waits.opened", with_other_arguments),
        ("runtime.actor.decisions.check_repeat", lambda *_: None),
        ("runtime.actor.waits.cancel_all", nothing),
        ("runs.waits.is_withdrawn", lambda *_: False),
        ("runs.waits.is_withdrawn", lambda *_: True),
        ("compaction.carry.summary_note", lambda *_: ""),
        ("runtime.actor.decisions.store_untold", done),
        ("runtime.actor.decisions.follow_up_expired", nothing),
    ],
)
def test_broken_waits_fail_a_seed_that_whole_ones_pass(monkeypatch, name, broken):
    def fails(seed):
        return any(violation.promise == Promise.WAITS for violation in run_seed(seed).violations)

    with monkeypatch.context() as patches:
        patches.setattr(f"turnkeeper.{name}", broken)
        seed = next((s for s in CI_SEEDS if settings_of(s).wait_seconds and fails(s)), None)
    assert seed is not None
    assert not fails(seed)


@pytest.mark.chaos
def test_an_approved_call_that_runs_again_after_a_kill_is_noticed(monkeypatch):
    kills = [case for case in cases_of("approval") if case.fault == "kill"]
    monkeypatch.setattr(WaitTable, "start", always_the_first)
    violations = (each for case in kills for each in run_case(case).violations)
    assert any("ran 2 times" in str(each) for each in violations)
