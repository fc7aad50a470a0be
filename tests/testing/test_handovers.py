"""The trial of sub-agents and take-overs passes, and notices a runtime that is broken."""

import uuid
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
from msgspec.structs import replace

from tests.testing.test_chaos import chaos, failures
from turnkeeper.runs import subagents
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.handovers import run_handover_seed
from turnkeeper.testing.chaos.pool import run_all

child_of, child_request = subagents.child_of, subagents.child_request


def test_the_command_runs_a_seed():
    result = chaos("handovers", "--seed", "1")
    assert result.exit_code == 0, result.output


@pytest.mark.chaos
@pytest.mark.parametrize(("nodes", "seeds"), [(1, 30), (2, 10)])
def test_sub_agents_and_take_overs_break_no_promise(nodes, seeds):
    reports = list(run_all(partial(run_handover_seed, nodes=nodes), range(seeds)))
    assert failures(reports) == {}
    faults = {"kill", "power cut", "clean stop", "outage"}
    assert set(sum((report.faults for report in reports), Counter())) == faults


def another_child_each_time(key, call_id, agent_id):
    return child_of(key, str(uuid.uuid4()), agent_id)


def a_child_with_the_chats_route(key, run_id, request, task):
    return replace(child_request(key, run_id, request, task), route=request.route)


async def no_children(*arguments):
    return []


def nothing(*arguments):
    return None


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("name", "broken", "promise"),
    [
        ("runs.subagents.child_of", another_child_each_time, Promise.ONCE_IN_ORDER),
        ("runs.subagents.child_request", a_child_with_the_chats_route, Promise.NO_LOSS_OR_LEAK),
        ("runtime.work.turn.while_parent_runs", lambda _, work: work(), Promise.ABORT_WINS),
        ("storage.sql.children.Children.of", no_children, Promise.NO_LOSS_OR_LEAK),
        ("turn.progress.Progress.count_result", nothing, Promise.ONCE_IN_ORDER),
        ("runtime.work.host.SessionTurnHost.unanswered_calls", nothing, Promise.DURABLE),
        ("runtime.work.subagents.time_stopped", nullcontext, Promise.OUTAGE),
        ("runtime.actor.state.SessionState.stop_models_if_paused", nothing, Promise.ABORT_WINS),
        ("runtime.actor.intake.unanswered", lambda record: record, Promise.ONCE_IN_ORDER),
        (
            "runtime.actor.run_queue.said_outcome",
            lambda record, text, ended: ended,
            Promise.DURABLE,
        ),
    ],
)
def test_the_trial_notices_a_broken_runtime(monkeypatch, name, broken, promise):
    monkeypatch.setattr(f"turnkeeper.{name}", broken)
    reports = map(run_handover_seed, range(60))
    assert any(each.promise == promise for report in reports for each in report.violations)
