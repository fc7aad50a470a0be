"""The checker notices faults in the run machine, the actor and the ownership code."""

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from tests.testing.test_chaos import CI_SEEDS
from turnkeeper.runs import machine
from turnkeeper.runs.machine import Effect, MessageEvent, Placement
from turnkeeper.runtime.actor import lifecycle, outcomes, transcripts
from turnkeeper.runtime.actor.run_queue import RunQueue
from turnkeeper.runtime.services.outages import Outages
from turnkeeper.runtime.work import navigation, parking
from turnkeeper.storage.files.erasure import FileErasure
from turnkeeper.storage.postgres import handouts, lease, writes
from turnkeeper.storage.postgres.subscriptions import StoredSubscriptions
from turnkeeper.testing.chaos.checker.verdict import Promise
from turnkeeper.testing.chaos.cluster import run_cluster_seed
from turnkeeper.testing.chaos.seeds import run_seed


def an_abort_leaves_the_turn_running(patch):
    step = machine.step

    def without_stop(state, event):
        state, effects = step(state, event)
        lost = Effect.STOP_TURN if isinstance(event, machine.Abort) else None
        return state, tuple(effect for effect in effects if effect is not lost)

    patch(machine, "step", without_stop)


def a_message_that_recovery_finds_is_stored_again(patch):
    found = {(Placement.UNKNOWN, MessageEvent.FIND): Placement.PENDING}
    patch(machine, "_PLACEMENTS", machine._PLACEMENTS | found)


def recovery_overlooks_a_stored_reply(patch):
    patch(outcomes, "stored_outcome", lambda *arguments: None)


def a_reply_is_told_before_it_is_synced(patch):
    append = RunQueue._append_messages

    async def unsynced(queue, *arguments, **options):
        await append(queue, *arguments, **options | {"sync": False})

    patch(RunQueue, "_append_messages", unsynced)


def a_trim_aborts_before_it_counts(patch):
    trim = lifecycle.trim

    async def hasty(state, max_lines):
        await transcripts.clear(state)
        return await trim(state, max_lines)

    patch(lifecycle, "trim", hasty)


def a_branch_summary_misses_the_last_entry(patch):
    summarise = navigation._summarise

    async def shorter(session, left):
        return await summarise(session, replace(left, entries=left.entries[:-1], compaction=None))

    patch(navigation, "_summarise", shorter)


def an_edit_leaves_the_old_message_on_the_branch(patch):
    entry_of = outcomes.message_entry
    patch(outcomes, "message_entry", lambda record: replace(entry_of(record), parent_id=UNSET))


def an_erasure_removes_no_file(patch):
    patch(FileErasure, "_remove_files", lambda erasure: 0)


def no_run_waits_for_an_outage(patch):
    patch(parking, "parking_deadline", lambda *arguments: None)


def any_failure_is_taken_for_an_outage(patch):
    async def is_out(outages, ref, failure):
        return True

    patch(Outages, "_is_out", is_out)


def no_fence(patch):
    settle = writes._settle_ownership

    def trusting(node, write, result):
        settle(node, write, result)
        result.is_mine |= write.known.epoch is not None and not write.leaves

    patch(writes, "_settle_ownership", trusting)


def no_death_is_noticed(patch):
    patch(lease, "_CUT_SHORT", "SELECT ? WHERE false")


def a_silent_node_is_taken_for_dead(patch):
    for name in ("_RENEW", "_CUT_SHORT"):
        patch(lease, name, getattr(lease, name).replace(lease._HAS_LOST_ITS_LOCK, "true"))


def a_new_owner_takes_messages_for_unstored(patch):
    replace_runs = RunQueue.replace_runs
    patch(RunQueue, "interrupt", lambda queue: None)
    patch(
        RunQueue,
        "replace_runs",
        lambda queue, records, placement: replace_runs(queue, records, Placement.PENDING),
    )


def the_owner_answers_an_abort_order_and_stops_nothing(patch):
    obey, abort, obeying = RunQueue.obey_abort_orders, RunQueue.abort, set()

    async def pretending(queue):
        obeying.add(queue)
        try:
            await obey(queue)
        finally:
            obeying.remove(queue)

    patch(RunQueue, "obey_abort_orders", pretending)
    patch(RunQueue, "abort", lambda queue, runs: abort(queue, [] if queue in obeying else runs))


def a_subscription_counts_only_from_a_moment_later(patch):
    add = StoredSubscriptions._add
    patch(StoredSubscriptions, "_add", lambda self, topics, since: add(self, topics, since + 1))


def a_living_node_loses_the_items_that_it_took(patch):
    patch(handouts, "_HOLDER_IS_ALIVE", "false")


def a_dead_node_keeps_the_items_that_it_took(patch):
    patch(handouts, "_HOLDER_IS_ALIVE", "true")


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("mutate", "promise", "run"),
    [
        (an_abort_leaves_the_turn_running, Promise.ABORT_WINS, run_seed),
        (a_message_that_recovery_finds_is_stored_again, Promise.ONCE_IN_ORDER, run_seed),
        (recovery_overlooks_a_stored_reply, Promise.VALID_REQUEST, run_seed),
        (a_reply_is_told_before_it_is_synced, Promise.DURABLE, run_seed),
        (a_trim_aborts_before_it_counts, Promise.OWN_TROUBLE, run_seed),
        (a_branch_summary_misses_the_last_entry, Promise.REAL_SUMMARY, run_seed),
        (an_edit_leaves_the_old_message_on_the_branch, Promise.NO_LOSS_OR_LEAK, run_seed),
        (an_erasure_removes_no_file, Promise.NO_LOSS_OR_LEAK, run_seed),
        (no_run_waits_for_an_outage, Promise.OUTAGE, run_seed),
        (any_failure_is_taken_for_an_outage, Promise.OUTAGE, run_seed),
        (a_subscription_counts_only_from_a_moment_later, Promise.ONCE_IN_ORDER, run_cluster_seed),
        (a_living_node_loses_the_items_that_it_took, Promise.ONCE_IN_ORDER, run_cluster_seed),
        (a_dead_node_keeps_the_items_that_it_took, Promise.DURABLE, run_cluster_seed),
        (no_fence, Promise.ONCE_IN_ORDER, run_cluster_seed),
        (no_death_is_noticed, Promise.OWN_TROUBLE, run_cluster_seed),
        (a_silent_node_is_taken_for_dead, Promise.ONE_WRITER, run_cluster_seed),
        (a_new_owner_takes_messages_for_unstored, Promise.ONCE_IN_ORDER, run_cluster_seed),
        (the_owner_answers_an_abort_order_and_stops_nothing, Promise.ABORT_WINS, run_cluster_seed),
    ],
)
def test_a_broken_actor_fails_a_seed_that_the_whole_one_passes(monkeypatch, mutate, promise, run):
    def fails(seed):
        return any(violation.promise == promise for violation in run(seed).violations)

    with monkeypatch.context() as patches:
        mutate(patches.setattr)
        seed = next(filter(fails, CI_SEEDS), None)
    assert seed is not None
    assert not fails(seed)
