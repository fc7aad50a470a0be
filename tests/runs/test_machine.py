"""The run machine's whole table, written out a second time, and the rule that it has one caller."""

import ast
import re
from itertools import product
from pathlib import Path
from typing import get_args

import pytest

import turnkeeper
from turnkeeper.runs import machine
from turnkeeper.runs.machine import Effect, MessageEvent, Placement, RunState
from turnkeeper.runs.record import Outcome

SOURCE = Path(turnkeeper.__file__).parent

REPLY, EARLIER_ABORT = Outcome("reply", "Held."), Outcome("aborted", "Held.")
FINISH, ABORT, THEIRS = Outcome("error", "New."), Outcome("aborted", "New."), Outcome("silence")
PHASES = {
    "queued": machine.Queued(),
    "running": machine.Running(),
    "joined": machine.Joined("leader"),
    "parked": machine.Parked("overloaded", "Busy.", 1000),
    "ending": machine.Ending(REPLY),
    "aborting": machine.Ending(EARLIER_ABORT),
    "ended": machine.Ended(REPLY),
}
RESULTS = PHASES | {
    "finish": machine.Ending(FINISH),
    "abort": machine.Ending(ABORT),
    "aborted": machine.Ended(EARLIER_ABORT),
    "theirs": machine.Ended(THEIRS),
}
EVENTS = {
    "Start": machine.Start(),
    "Join": machine.Join("leader"),
    "Park": machine.Park(PHASES["parked"]),
    "Resume": machine.Resume(),
    "Finish": machine.Finish(FINISH),
    "Abort": machine.Abort(ABORT),
    "Commit": machine.Commit(),
    "Interrupt": machine.Interrupt(),
    "Elsewhere": machine.EndElsewhere(THEIRS),
}
EFFECTS = {
    "S": Effect.STOP_TURN,
    "P": Effect.TELL_PARKED,
    "R": Effect.TELL_RESUMED,
    "E": Effect.TELL_ENDED,
    "O": Effect.REPEAT_ENDED,
}

# A cell is the next phase, and after a slash its effects. A dot is a refusal.
PHASE_TABLE = """
          Start    Join    Park      Resume     Finish    Abort     Commit     Interrupt  Elsewhere
queued    running  joined  .         .          finish/S  abort/S   .          queued/S   theirs/SO
running   .        .       parked/P  .          finish/S  abort/S   .          queued/S   theirs/SO
joined    .        .       .         .          finish/S  abort/S   .          queued/S   theirs/SO
parked    .        .       .         running/R  finish/S  abort/S   .          queued/S   theirs/SO
ending    .        .       .         .          .         abort/S   ended/E    queued/S   theirs/SO
aborting  .        .       .         .          .         aborting  aborted/E  queued/S   theirs/SO
ended     .        .       .         .          .         .         .          ended      ended
"""
PLACEMENT_TABLE = """
         WRITE    SYNC    DOUBT    FIND     MISS     DISCARD
PENDING  WRITTEN  .       UNKNOWN  .        .        NONE
UNKNOWN  .        .       UNKNOWN  WRITTEN  PENDING  NONE
WRITTEN  .        STORED  UNKNOWN  .        .        NONE
STORED   .        .       UNKNOWN  .        .        NONE
NONE     .        .       NONE     .        .        NONE
"""


def cells(table):
    columns, *rows = map(str.split, table.strip().splitlines())
    return {(row[0], name): it for row in rows for name, it in zip(columns, row[1:], strict=True)}


def expected(phase, placement, event):
    if isinstance(event, MessageEvent):
        cell = cells(PLACEMENT_TABLE)[placement.name, event.name]
        return None if cell == "." else (RunState(PHASES[phase], Placement[cell]), ())
    if (cell := cells(PHASE_TABLE)[phase, event]) == ".":
        return None
    if event == "Interrupt" and placement is not Placement.NONE:
        placement = Placement.UNKNOWN
    following, _, effects = cell.partition("/")
    return RunState(RESULTS[following], placement), tuple(EFFECTS[each] for each in effects)


def test_every_state_meets_every_event_as_the_tables_say():
    assert set(map(type, PHASES.values())) == set(get_args(machine.Phase))
    assert {*map(type, EVENTS.values()), MessageEvent} == set(get_args(machine.Event))
    for phase, placement, event in product(PHASES, Placement, [*EVENTS, *MessageEvent]):
        try:
            found = machine.step(RunState(PHASES[phase], placement), EVENTS.get(event, event))
        except machine.ImpossibleEventError:
            found = None
        assert found == expected(phase, placement, event), (phase, placement, event)


def writes_of_runs(source):
    """What in this code changes a run, in memory or in storage."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr="run_state" | "record", ctx=ast.Store() | ast.Del()):
                yield f"sets {node.attr}"
            case ast.Call(ast.Name("setattr"), [_, ast.Constant("run_state" | "record"), _]):
                yield "calls setattr"
            case ast.Attribute(ast.Name("machine"), "step"):
                yield "steps the machine"
            case ast.ImportFrom("turnkeeper.runs.machine") if "step" in ast.unparse(node).split():
                yield "steps the machine"
            case ast.Attribute(attr="_runs" | "_apply") if "queue" in ast.unparse(node.value):
                yield "reaches into the queue"
            case ast.Call(ast.Attribute(owner, method)) if ast.unparse(owner).endswith("storage"):
                names_runs = any(keyword.arg in ("runs", None) for keyword in node.keywords)
                if method == "accept" or names_runs or (method == "commit" and node.args[1:]):
                    yield f"saves runs by {method}"


def test_no_module_but_the_run_queue_changes_a_run():
    found = {
        path.relative_to(SOURCE).as_posix(): writes
        for path in SOURCE.rglob("*.py")
        if path.relative_to(SOURCE).parts[0] not in ("storage", "testing")
        and re.search("run_state|record|machine|queue|storage", source := path.read_text())
        and (writes := set(writes_of_runs(source)))
    }
    assert found.pop("runtime/actor/run_queue.py")
    assert found == {
        "runtime/actor/live_run.py": {"sets record", "sets run_state"},  # Its constructor.
        # It commits a move with the records that `RunQueue.commit_move` gives it.
        "runtime/actor/transcripts.py": {"saves runs by move"},
    }


@pytest.mark.parametrize(
    "line",
    [
        "run.run_state = state",
        "first, run.record = pair",
        "setattr(run, 'record', record)",
        "machine.step(state, event)",
        "from turnkeeper.runs.machine import Ended, step",
        "state.queue._runs.clear()",
        "self._storage.accept(record)",
        "state.storage.commit(key, [record])",
        "storage.commit(key, runs=records)",
    ],
)
def test_that_check_notices_each_way_of_doing_so(line):
    assert list(writes_of_runs(line))
