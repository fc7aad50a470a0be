"""The checker can fail: take a safeguard out of the runtime, and some seed of CI's says so."""

import ast
from pathlib import Path

import pytest
import trio
from msgspec.structs import replace

from tests.testing.test_chaos import CI_SEEDS
from turnkeeper.compaction import compact
from turnkeeper.disk import Disk
from turnkeeper.errors import ModelError
from turnkeeper.models.health import GuardedModel, ModelHealth
from turnkeeper.storage.files.lock import WriteLock
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.sql import inbox
from turnkeeper.storage.sql.usage import Ledger
from turnkeeper.testing.chaos import checker
from turnkeeper.testing.chaos.checker.ledger import Said
from turnkeeper.testing.chaos.checker.requests import flaw_of
from turnkeeper.testing.chaos.checker.transcripts import Transcript
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.seeds import run_seed
from turnkeeper.transcript import replay


def no_transcript_sync(patch):
    sync = Disk.sync
    patch(Disk, "sync", lambda disk, fd, path: path.endswith(".jsonl") or sync(disk, fd, path))


def no_directory_sync(patch):
    sync = Disk.sync_folder
    patch(Disk, "sync_folder", lambda disk, path: path.endswith("/sessions") or sync(disk, path))


def no_lock_check_before_a_write(patch):
    patch(WriteLock, "_is_mine", lambda lock: lock.held)


def no_idempotency_check(patch):
    add = inbox.add

    def replacing(sql, runs, now_ms):
        for run in runs:
            known = (run.run_id, run.session_key)
            sql.execute("DELETE FROM runs WHERE run_id = ? AND session_key = ?", known)
        return add(sql, runs, now_ms)

    patch(inbox, "add", replacing)


def no_reraise_of_an_abort(patch):
    complete = GuardedModel.complete

    async def swallowing(*arguments):
        try:
            return await complete(*arguments)
        except trio.Cancelled:
            raise ModelError("bad_request", "It was interrupted.") from None

    patch(GuardedModel, "complete", swallowing)
    patch(trio.lowlevel, "checkpoint_if_cancelled", trio.lowlevel.cancel_shielded_checkpoint)


def a_message_left_out_of_summaries(patch):
    passages_of = compact.passages_of
    patch(compact, "passages_of", lambda messages: list(passages_of(messages))[1:])


def no_repair_of_tool_pairs(patch):
    stand_in = replay._stand_in
    patch(replay, "_stand_in", lambda *given: replace(stand_in(*given), tool_call_id="other"))


def no_shared_pause(patch):
    patch(ModelHealth, "_pause_if_asked", lambda health, error: None)


def summaries_left_out_of_the_ledger(patch):
    charge = Ledger.charge

    def unless_a_summary(ledger, account, *rest, **named):
        if account.purpose != "summary":
            charge(ledger, account, *rest, **named)

    patch(Ledger, "charge", unless_a_summary)


def notes_in_one_folder(patch):
    patch(Layout, "private_notes", lambda layout, key: f"{layout.own}/notes")


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("mutate", "promise"),
    [
        (no_transcript_sync, Promise.DURABLE),
        (no_directory_sync, Promise.DURABLE),
        (no_idempotency_check, Promise.ONCE_IN_ORDER),
        (no_lock_check_before_a_write, Promise.ONE_WRITER),
        (a_message_left_out_of_summaries, Promise.REAL_SUMMARY),
        (no_repair_of_tool_pairs, Promise.VALID_REQUEST),
        (no_reraise_of_an_abort, Promise.ABORT_WINS),
        (no_shared_pause, Promise.OWN_TROUBLE),
        (summaries_left_out_of_the_ledger, Promise.OWN_TROUBLE),
        (notes_in_one_folder, Promise.NO_LOSS_OR_LEAK),
    ],
)
def test_a_broken_runtime_fails_a_seed_that_the_whole_one_passes(monkeypatch, mutate, promise):
    def fails(seed):
        return any(violation.promise == promise for violation in run_seed(seed).violations)

    with monkeypatch.context() as patches:
        mutate(patches.setattr)
        seed = next(filter(fails, CI_SEEDS), None)
    assert seed is not None
    assert not fails(seed)


def test_the_checker_imports_nothing_of_the_runtime():
    sources = [path.read_text() for path in Path(checker.__file__).parent.glob("*.py")]
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    ours = {name for name in modules if name.startswith("turnkeeper")}
    assert {name for name in ours if checker.__name__ not in name} == {"turnkeeper.testing.files"}


ASKS, CALLS = Said("user", "hi", ()), Said("assistant", "", ("a",))
RESULT, REPLIES = Said("tool", "done", ("a",)), Said("assistant", "hello", ())


@pytest.mark.parametrize(
    ("said", "flaw"),
    [
        ([ASKS, CALLS, RESULT, REPLIES, ASKS], None),
        ([ASKS, CALLS, ASKS, RESULT], "has no result for ['a']"),
        ([ASKS, CALLS, RESULT, RESULT], "has a result for a, which nothing called"),
        ([ASKS, REPLIES, REPLIES, ASKS], "has two assistant messages in a row"),
        ([Said("user", " ", ())], "has an empty message"),
        ([ASKS, REPLIES], "leaves the model nothing to answer"),
    ],
)
def test_a_request_is_judged_as_a_strict_provider_would(said, flaw):
    assert flaw_of(said) == flaw


def test_a_second_branch_and_a_missing_parent_are_seen():
    links = [("a", "null"), ("b", '"a"'), ("c", '"a"'), ("d", '"gone"')]
    lines = [f'{{"type":"custom","id":"{name}","parentId":{parent}}}' for name, parent in links]
    transcript = Transcript.read("t.jsonl", "\n".join([*lines, '{"torn']).encode())
    assert [entry["id"] for entry in transcript.branch] == ["a", "c", "d"]
    assert transcript.breaks == ["d"]
