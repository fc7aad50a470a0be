"""One short trial of real processes; and that its audit notices each kind of fault."""

import copy
import gc

import pytest
import trio

from tests.cluster import audit
from tests.cluster.trial import run_trial
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict

pytestmark = pytest.mark.postgres


@pytest.fixture(scope="module")
def trial():
    finished = trio.run(run_trial)
    gc.collect()  # So a socket that the trial left open fails these tests, and no others.
    return finished


def test_no_promise_is_broken_by_any_fault(trial):
    assert list(map(str, trial.verdict.violations)) == []
    assert len(trial.clients.sent) > 100
    assert trial.clients.counts["deltas that crossed nodes"] > 100
    assert trial.clients.counts["sessions taken over"] >= 3


def with_lines(change, key=b"agent:main:s0"):
    def spoil(tables):
        found = tables["transcripts"]
        at = next(n for n, each in enumerate(found) if key in each[2] and b"answers" in each[2])
        found[at] = (*found[at][:2], b"\n".join(change(found[at][2].splitlines())))

    return spoil


def write_as_another(tables):
    tables["audit"].append(("append", tables["transcripts"][0][0], "a superseded node"))


def forget_patches(tables):
    tables["rows"] = [(key, b"{}") for key, _ in tables["rows"]]


@pytest.mark.parametrize(
    ("spoil", "promise"),
    [
        (with_lines(lambda lines: lines[:-1]), Promise.DURABLE),
        (with_lines(lambda lines: [*lines, *lines[-2:]]), Promise.ONCE_IN_ORDER),
        (
            with_lines(lambda each: each[:2] + each[4:6] + each[2:4] + each[6:]),
            Promise.ONCE_IN_ORDER,
        ),
        (with_lines(lambda lines: lines[:2], key=b":cron:"), Promise.ONCE_IN_ORDER),
        (write_as_another, Promise.ONE_WRITER),
        (forget_patches, Promise.DURABLE),
    ],
)
def test_the_audit_notices(trial, spoil, promise):
    spoil(tables := copy.deepcopy(trial.tables))
    audit.check(tables, trial.clients, verdict := Verdict())
    assert promise in [violation.promise for violation in verdict.violations]
