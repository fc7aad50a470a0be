"""Faults that chaos runs found. A seed's meaning shifts with the code, so each is spelt out."""

from contextlib import suppress
from functools import partial, wraps
from inspect import Signature, signature
from types import SimpleNamespace

import pytest
import trio

from tests.world import hang, texts
from turnkeeper import ModelError, TurnkeeperError, events, lock_transcript, tool
from turnkeeper.models.health import PROBE_TEXT, ModelHealth
from turnkeeper.testing import ScriptedModel, SimulatedDisk, call, simulate
from turnkeeper.testing.simulation import running
from turnkeeper.tools.user_code import call_function
from turnkeeper.transcript.stand_ins import REFUSED_MESSAGE


def simulated(test):
    @wraps(test, assigned=["__name__"])
    def run(**arguments):
        for seed in range(4):
            simulate(partial(test, **arguments), seed=seed)

    del run.__wrapped__
    run.__signature__ = Signature(list(signature(test).parameters.values())[1:])
    return run


def when(simulation, action, ending, do, skip=0):
    """Call `do` before a step of this kind on a path with this ending."""

    def watch(step):
        nonlocal skip
        if step.action == action and step.path.endswith(ending) and (skip := skip - 1) < 0:
            simulation.watchers.remove(watch)
            do(step)

    simulation.watchers.append(watch)


def kill_at(simulation, action, ending, skip=0):
    when(simulation, action, ending, partial(simulation.strike, "kill"), skip)


def opened(simulation, *script, **options):
    return simulation.open_runtime(models=[ScriptedModel(*script)], **options)


def delete_rows(simulation):
    simulation.files.save(f"{simulation.state_dir}/agents/main/sessions/sessions.json", b"{}")


def durable(simulation):
    files = simulation.files.under(simulation.state_dir, durable=True)
    return b"".join(data for path, data in files.items() if ".jsonl" in path)


@simulated
async def test_a_folder_whose_maker_died_before_syncing_it_is_synced_before_use(simulation):
    async with opened(simulation) as runtime:
        kill_at(simulation, "sync", "/agents/main")
        await runtime.session().send("one")
        await trio.sleep_forever()
    async with opened(simulation) as runtime:
        await (await runtime.session().send("two")).reply()
        assert b"re: two" in durable(simulation)


@simulated
async def test_a_message_stored_by_an_abort_that_never_committed_is_not_taken_as_answered(
    simulation,
):
    async with opened(simulation) as runtime:
        session = runtime.session()
        await (await session.send("zero")).reply()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(session.send, "one", respond=False))
            await trio.lowlevel.checkpoint()
            nursery.start_soon(partial(session.send, "two", idempotency_key="two"))
            await trio.lowlevel.checkpoint()
            kill_at(simulation, "sync", ".jsonl")
            nursery.start_soon(session.abort)
        await trio.sleep_forever()
    async with opened(simulation) as runtime:
        assert (await (await runtime.find_run("two")).reply()).text == "re: two"


@simulated
async def test_an_actor_that_crashes_as_the_runtime_stops_raises_nothing_to_the_program(simulation):
    def crash(row):
        scope.cancel()
        raise ZeroDivisionError

    with trio.CancelScope() as scope:
        async with opened(simulation, hang) as runtime:
            await runtime.session("a").send("one")
            await trio.sleep(1)
            with suppress(TurnkeeperError):
                await runtime.session("a").delete(check=crash)
    assert scope.cancel_called


@simulated
async def test_a_message_aborted_as_a_turn_begins_to_collect_is_not_collected(simulation):
    async def slow(request):
        await trio.sleep(5)
        return "done"

    for steps in range(20):
        ended = []
        async with opened(
            simulation, slow, config={"messages": {"queue": {"mode": "collect"}}}
        ) as runtime:
            session = runtime.session(f"s{steps}")
            await session.send("zero")
            await trio.sleep(1)
            _, two = [await session.send(text) for text in ("one", "two")]
            await trio.sleep(4)
            with runtime.listen(ended.append):
                async with trio.open_nursery() as nursery:
                    simulation.at_step(steps, lambda step, run=two: nursery.start_soon(run.abort))
                    await trio.sleep(10)
        assert [type(e) is events.RunEnded and e.run_id for e in ended].count(two.id) == 1


@simulated
async def test_a_row_deleted_before_its_first_turn_keeps_its_message(simulation):
    config = {"messages": {"queue": {"mode": "collect", "debounceMs": 5000}}}
    async with opened(simulation, config=config) as runtime:
        run = await runtime.session().send("waiting")
        await trio.sleep(2)
        delete_rows(simulation)
        await runtime.sessions()
        assert (await run.outcome()).status == "aborted"
    assert b"waiting" in durable(simulation)


@simulated
async def test_a_steered_message_is_not_run_on_the_stored_reply_of_a_run_that_was_given_up(
    simulation,
):
    async def wait() -> None:
        await trio.sleep(5)

    def last_words(request):
        kill_at(simulation, "sync", ".jsonl")
        return "both done"

    options = {"config": {"messages": {"queue": {"mode": "steer"}}}, "tools": [wait]}
    async with opened(simulation, call("wait"), last_words, **options) as runtime:
        await runtime.session().send("one")
        await trio.sleep(1)
        simulation.clock.jump(20 * 3600)
        await runtime.session().send("two", idempotency_key="two")
        await trio.sleep_forever()
    simulation.clock.jump(5 * 3600)
    model = ScriptedModel()
    async with simulation.open_runtime(models=[model], **options) as runtime:
        await (await runtime.find_run("two")).outcome()
    assert "both done" not in [request.messages[-1].text for request in model.requests]


@simulated
async def test_a_steered_message_outlives_the_run_that_was_given_up(simulation):
    async def wait() -> None:
        await trio.sleep(5)

    options = {"config": {"messages": {"queue": {"mode": "steer"}}}, "tools": [wait]}
    async with opened(simulation, call("wait"), hang, drain_seconds=0, **options) as runtime:
        await runtime.session().send("one", idempotency_key="one")
        await trio.sleep(1)
        simulation.clock.jump(20 * 3600)
        await runtime.session().send("two", idempotency_key="two")
        await trio.sleep(10)
    simulation.clock.jump(5 * 3600)
    async with opened(simulation, **options) as runtime:
        ends = [await (await runtime.find_run(name)).outcome() for name in ("one", "two")]
    assert [end.error_kind or end.text for end in ends] == ["interrupted", "re: two"]


@simulated
async def test_a_row_deleted_just_after_a_start_keeps_the_messages_that_it_was_owed(simulation):
    async with opened(simulation, hang) as runtime:
        for text in ("one", "waiting"):
            await runtime.session().send(text)
        await trio.sleep(2)
        when(simulation, "sync", ".sqlite", lambda step: kill_at(simulation, "create", ".lock"))
        await runtime.session().abort()
        await trio.sleep_forever()
    async with opened(simulation) as runtime:
        await trio.sleep(1)
        delete_rows(simulation)
        await runtime.sessions()
        await trio.sleep(10)
    assert b"waiting" in durable(simulation)


@simulated
async def test_a_row_deleted_while_another_writer_has_its_transcript_keeps_its_message(simulation):
    async with opened(simulation) as runtime:
        path = (await runtime.session().create()).session_file
        async with lock_transcript(path, clock=simulation.clock, disk=SimulatedDisk(simulation)):
            await runtime.session().send("waiting")
            await trio.sleep(2)
            delete_rows(simulation)
            await runtime.sessions()
            await trio.sleep(2)
        await trio.sleep(10)
    assert b"waiting" in durable(simulation)


@simulated
async def test_a_deleted_rows_transcript_gets_its_message_after_a_crash_too(simulation):
    async with opened(simulation) as runtime:
        path = (await runtime.session().create()).session_file
        async with lock_transcript(path, clock=simulation.clock, disk=SimulatedDisk(simulation)):
            await runtime.session().send("waiting")
            delete_rows(simulation)
            await runtime.sessions()
            await trio.sleep(2)
            simulation.kill()
            await trio.sleep_forever()
    async with opened(simulation):
        await trio.sleep(10)
    assert b"waiting" in simulation.files.read(path)


@simulated
async def test_a_reset_whose_row_is_deleted_as_it_waits_leaves_old_messages_behind(simulation):
    async with opened(simulation) as runtime:
        session = runtime.session()
        path = (await session.create()).session_file
        async with (
            trio.open_nursery() as nursery,
            lock_transcript(path, clock=simulation.clock, disk=SimulatedDisk(simulation)),
        ):
            await session.send("old")
            await trio.sleep(2)
            nursery.start_soon(session.reset)
            await trio.sleep(2)
            delete_rows(simulation)
            await runtime.sessions()
            await trio.sleep(1)
        await (await session.send("new")).reply()
        assert await texts(session) == ["new", "re: new"]


@simulated
async def test_a_stale_save_does_not_undo_the_daily_reset_of_a_message_that_waited(simulation):
    store = f"{simulation.state_dir}/agents/main/sessions/sessions.json"
    async with opened(
        simulation, hang, hang, config={"session": {"reset": {"mode": "daily"}}}
    ) as runtime:
        session = runtime.session()
        first = await session.send("one")
        await trio.sleep(1)
        simulation.clock.jump(17 * 3600)
        await session.send("two")
        await trio.sleep(1)
        await session.patch(label="later")
        await trio.sleep(2)
        stale = simulation.files.read(store)
        await first.abort()
        await trio.sleep(2)
        after_reset = (await session.info()).row.session_id
        assert after_reset.encode() not in stale
        simulation.files.save(store, stale)
        assert (await session.info()).row.session_id == after_reset


@simulated
async def test_a_row_that_is_deleted_and_made_again_is_the_new_one_after_a_crash(simulation):
    async with opened(simulation) as runtime:
        when(
            simulation, "rename", ".tmp", lambda step: simulation.inject("disk-full", after_steps=1)
        )
        await runtime.session().create()
        await trio.sleep(1)
        delete_rows(simulation)
        simulation.fill_disk(0)
        await runtime.sessions()
        made = await runtime.session().create()
        simulation.kill()
        await trio.sleep_forever()
    async with opened(simulation) as runtime:
        assert (await runtime.session().info()).row.session_id == made.session_id


@simulated
async def test_a_row_deleted_while_the_runtime_is_down_keeps_its_waiting_message(simulation):
    for hours in (0, 17):  # The second time, a daily reset has moved the session meanwhile.
        async with opened(simulation, hang, hang) as runtime:
            session = runtime.session(f"s{hours}")
            first = await session.send("one")
            await trio.sleep(1)
            simulation.clock.jump(hours * 3600)
            for text in ("running", "waiting"):
                await session.send(f"{text} {hours}")
            await first.abort()
            await trio.sleep(2)
            path = (await session.info()).row.session_file
            simulation.kill()
        delete_rows(simulation)
        async with opened(simulation):
            await trio.sleep(10)
        for text in (b"running %d" % hours, b"waiting %d" % hours):
            assert simulation.files.read(path).count(text) == durable(simulation).count(text) == 1


@pytest.mark.parametrize("kind", ["model", "tool"])
async def test_a_call_that_would_act_before_it_waits_does_not_begin_once_cancelled(kind):
    began = []

    async def act(*arguments):
        began.append(kind)

    with trio.CancelScope() as scope:
        scope.cancel()
        if kind == "tool":
            await call_function(act)
        model = SimpleNamespace(complete=act)
        await ModelHealth(model, start_task=None).call(model, None, None)
    assert began == []


@simulated
async def test_a_dead_process_raises_nothing_while_a_cancellation_passes_through(simulation):
    process = simulation.spawn()
    with trio.CancelScope() as scope, running(process):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            scope.cancel()
            process.kill()
            process.require_alive()
    assert scope.cancelled_caught


@simulated
async def test_an_actor_past_its_restart_budget_holds_no_file(simulation):
    def crash(row):
        raise ZeroDivisionError

    async with opened(simulation, *[hang] * 9) as runtime:
        await runtime.session("a").send("one")
        run = await runtime.session("a").send("two")
        for _ in range(6):
            await trio.sleep(1)
            with suppress(TurnkeeperError):
                await runtime.session("a").delete(check=crash)
        await trio.sleep(1)
        assert run.outcome_nowait().error_kind == "crashed"
        assert [
            path for _, path in simulation.process.descriptors.values() if ".jsonl" in path
        ] == []


@simulated
async def test_a_waiting_message_does_not_bring_back_an_agent_that_was_removed(simulation):
    config = {"agents": {"list": [{"id": "main"}, {"id": "shop"}]}}
    async with opened(simulation, hang, config=config) as runtime:
        for text in ("one", "waiting"):
            await runtime.session("dm", "shop").send(text, idempotency_key=text)
        await trio.sleep(2)
        simulation.kill()
    simulation.files.save(f"{simulation.state_dir}/agents/shop/sessions/sessions.json", b"{}")
    async with opened(simulation) as runtime:
        assert (await (await runtime.find_run("waiting")).outcome()).error_kind == "interrupted"
        await trio.sleep(10)
    assert b"waiting" not in durable(simulation)


@simulated
async def test_a_compaction_whose_row_is_deleted_before_it_begins_holds_nobody_up(simulation):
    async with opened(simulation) as runtime:
        await (await runtime.session().send("one")).reply()
        await trio.sleep(2)
        kill_at(simulation, "create", ".lock")
        await runtime.session().compact()
    delete_rows(simulation)
    async with opened(simulation) as runtime:
        await trio.sleep(1)
        assert (await (await runtime.session("other").send("two")).reply()).text == "re: two"


@simulated
async def test_the_text_after_a_reset_command_is_kept_when_its_row_is_deleted(simulation):
    async with opened(
        simulation, hang, config={"agents": {"defaults": {"maxConcurrent": 1}}}
    ) as it:
        await it.session("busy").send("takes the only slot")
        await trio.sleep(1)
        await it.session().send("/reset waiting")
        await trio.sleep(2)
        delete_rows(simulation)
        await it.sessions()
        await trio.sleep(1)
    assert b"waiting" in durable(simulation)


@pytest.mark.parametrize("mode", ["collect", "steer"])
def test_a_message_is_synced_before_a_later_one_is_written(mode):
    async def trial(simulation):
        def note_unsynced(step):
            written = b"".join(simulation.files.read(path) or b"" for path in paths)
            unsynced.append(written.count(b"message-") - durable(simulation).count(b"message-"))

        async with opened(simulation, hang, config={"messages": {"queue": {"mode": mode}}}) as it:
            paths, unsynced = [(await it.session().create()).session_file], []
            simulation.watchers.append(note_unsynced)
            async with trio.open_nursery() as nursery:
                for number in range(4):
                    nursery.start_soon(it.session().send, f"message-{number}")
            await trio.sleep(5)
            await it.session().abort()
        assert (max(unsynced), durable(simulation).count(b"message-")) == (1, 4)

    simulate(trial)


@simulated
async def test_collected_messages_that_resume_behind_a_busy_lock_end_together(simulation):
    config = {"messages": {"queue": {"mode": "collect"}}}
    async with opened(simulation, hang, config=config) as runtime:
        for text in ("one", "two", "three"):
            await runtime.session().send(text, idempotency_key=text)
        await trio.sleep(5)
        path = (await runtime.session().info()).row.session_file
        simulation.kill()
    async with (
        lock_transcript(path, clock=simulation.clock, disk=SimulatedDisk(simulation)),
        opened(simulation) as runtime,
    ):
        await (await runtime.find_run("one")).outcome()
        ends = [(await runtime.find_run(text)).outcome_nowait() for text in ("two", "three")]
    assert [end and end.error_kind for end in ends] == ["busy", "busy"]


@simulated
async def test_a_collected_message_gets_the_stored_reply_of_a_run_that_was_given_up(simulation):
    def last_words(request):
        kill_at(simulation, "remove", ".lock")
        return "both done"

    config = {"messages": {"queue": {"mode": "collect"}}}
    async with opened(simulation, last_words, config=config) as runtime:
        for text in ("one", "two"):
            await runtime.session().send(text, idempotency_key=text)
        await trio.sleep_forever()
    simulation.clock.jump(25 * 3600)
    kill_at(simulation, "create", ".lock")
    with suppress(ProcessLookupError):
        async with opened(simulation):
            await trio.sleep_forever()
    async with opened(simulation) as runtime:
        ends = [await (await runtime.find_run(name)).outcome() for name in ("one", "two")]
    assert [end.error_kind or end.text for end in ends] == ["interrupted", "both done"]


@simulated
async def test_clean_up_spares_a_transcript_that_lost_its_row_and_its_owners_name(simulation):
    async with opened(simulation) as runtime:
        await (await runtime.session().send("personal")).reply()
        path = (await runtime.session().info()).row.session_file
    header, owner, rest = simulation.files.read(path).split(b"\n", 2)
    simulation.files.save(path, b"\n".join([header, owner[:30], rest]))
    delete_rows(simulation)
    simulation.clock.jump(31 * 24 * 3600)
    async with opened(simulation) as runtime:
        await runtime.cleanup(enforce=True)
    assert b"personal" in simulation.files.read(path)


@simulated
async def test_a_branch_summary_covers_what_a_compaction_on_that_branch_kept(simulation):
    model = ScriptedModel(otherwise=lambda request: "Noted.")
    config = {"agents": {"defaults": {"compaction": {"keepRecentTokens": 100}}}}
    async with simulation.open_runtime(models=[model], config=config) as runtime:
        session = runtime.session()
        await (await session.send("old " * 2000)).reply()
        target = await (await session.send("the fork in the road")).reply()
        await (await session.send("the order is A7")).reply()
        assert await session.compact()
        assert "the order is A7" in [each.text for each in (await session.context()).messages]
        moved = await session.navigate(target.message_id)
        assert "the order is A7" in moved.summary


@simulated
async def test_a_move_back_among_tool_calls_does_not_say_that_they_never_ran(simulation):
    async def refund() -> str:
        """Refund an order."""
        return "refunded"

    for summary in (False, True):
        model = ScriptedModel([call("refund"), call("refund")])
        async with simulation.open_runtime(models=[model], tools=[refund]) as runtime:
            session = runtime.session(f"agent:main:with-summary-{summary}")
            await (await session.send("Refund both.")).reply()
            await session.navigate((await session.history()).entries[1].id, summary=summary)
            await (await session.send("And?")).reply()
        results = [each.text for each in model.requests[-1].messages[2:4]]
        assert all("may have taken effect" in text for text in results)


@simulated
async def test_an_outage_that_ends_just_before_its_probe_fails_nothing(simulation):
    def out_until_probed(request):
        if any(each.messages[-1].text == PROBE_TEXT for each in model.requests):
            return "Back."
        return ModelError("server_error", "Bad gateway.")

    model = ScriptedModel(otherwise=out_until_probed)
    async with simulation.open_runtime(models=[model]) as runtime:
        assert (await (await runtime.session().send("Hello?")).reply()).text == "Back."


@pytest.mark.parametrize("outage_seconds", [0, 1800])
@simulated
async def test_no_run_fails_on_a_probe_from_before_the_model_came_back(simulation, outage_seconds):
    is_back = False
    model = ScriptedModel(
        otherwise=lambda request: "Back." if is_back else ModelError("unreachable", "Refused.")
    )
    config = {"agents": {"defaults": {"outageSeconds": outage_seconds}}}
    async with simulation.open_runtime(models=[model], config=config) as runtime:
        for _ in range(5):
            assert (await (await runtime.session().send("Hello?")).outcome()).status == "error"
        is_back = True
        assert (await (await runtime.session().send("Now?")).reply()).text == "Back."


@pytest.mark.parametrize(("action", "ending"), [("lock", ".jsonl"), ("remove", ".jsonl.lock")])
@simulated
async def test_a_disk_error_after_a_reply_is_synced_does_not_fail_its_run(
    simulation, action, ending
):
    def fail_after_sync(step):
        when(simulation, action, ending, partial(simulation.strike, "io-error"))

    async with opened(simulation) as runtime:
        when(simulation, "sync", ".jsonl", fail_after_sync)
        assert (await (await runtime.session().send("one")).reply()).text == "re: one"
        assert await texts(runtime.session()) == ["one", "re: one"]


@simulated
async def test_a_refusal_leaves_out_its_own_message_and_not_one_that_came_meanwhile(simulation):
    async def refuse_after_another_writer(request):
        await trio.sleep(1)  # The lock is released after `maxHoldMs`.
        path, disk = (await session.info()).row.session_file, SimulatedDisk(simulation)
        async with lock_transcript(path, clock=simulation.clock, disk=disk) as writer:
            await writer.append("From outside.")
        return ModelError("bad_request", "Flagged.", filtered=True)

    model = ScriptedModel(refuse_after_another_writer)
    config = {"session": {"writeLock": {"maxHoldMs": 500}}}
    async with simulation.open_runtime(models=[model], config=config) as runtime:
        session = runtime.session()
        assert (await (await session.send("Something foul.")).outcome()).error_kind == "filtered"
        await (await session.send("Hello")).reply()
    sent = [message.text for message in model.requests[-1].messages]
    assert sent == [REFUSED_MESSAGE, "From outside.", "Hello"]


@simulated
async def test_a_call_that_a_crash_left_unsynced_is_synced_before_it_runs_again(simulation):
    was_durable = []

    @tool(idempotent=True)
    async def charge() -> str:
        """Charge the card."""
        was_durable.append(b'"charge"' in durable(simulation))
        return "Charged."

    async with opened(simulation, call("charge"), tools=[charge]) as runtime:
        kill_at(simulation, "sync", ".jsonl")
        await runtime.session().send("Pay.", idempotency_key="pay")
        await trio.sleep_forever()
    async with opened(simulation, "Paid.", tools=[charge]) as runtime:
        await (await runtime.find_run("pay")).reply()
    assert was_durable == [True]


@simulated
async def test_a_compaction_gives_its_summary_though_a_reset_follows_at_once(simulation):
    text = "The order is A7. " * 30
    model = ScriptedModel(otherwise=lambda request: text)
    async with simulation.open_runtime(models=[model]) as runtime:
        await (await (session := runtime.session()).send("old " * 2000)).reply()
        find_row = session._row

        async def row_after_a_reset():
            if (row := await find_row()).compaction_count:
                return await session.reset()
            return row

        session._row = row_after_a_reset
        assert (await session.compact()).text.startswith(text.strip())


@simulated
async def test_a_summary_does_not_call_a_stopped_request_open(simulation):
    model = ScriptedModel("Noted.", hang, otherwise=lambda request: "A summary.")
    async with simulation.open_runtime(models=[model]) as runtime:
        await (await (session := runtime.session()).send("old " * 2000)).reply()
        await session.send("Delete everything.")
        await trio.sleep(1)
        await session.abort()
        summary = await session.compact()
    assert "Delete everything." in summary.text
    assert "still to be answered" not in summary.text


@simulated
async def test_an_edit_that_outlives_its_row_names_no_parent_in_the_next_transcript(simulation):
    config = {"agents": {"defaults": {"maxConcurrent": 1}}}
    async with opened(simulation, "Fine.", hang, config=config) as runtime:
        await (await (session := runtime.session()).send("one")).reply()
        old = await session.history()
        path, disk = (await session.info()).row.session_file, SimulatedDisk(simulation)
        await (blocker := runtime.session("blocker")).send("It takes the only slot.")
        await trio.sleep(5)
        await session.edit(old.entries[0].id, "two")
        await trio.sleep(5)
        async with lock_transcript(path, clock=simulation.clock, disk=disk):
            delete_rows(simulation)
            await blocker.abort()
            await (await session.send("three")).reply()
        edit, *_ = (await session.history()).entries
        written = simulation.files.read((await session.info()).row.session_file)
    assert edit.message.text == "two"
    assert f'"id":"{edit.parent_id}"'.encode() in written


@simulated
async def test_a_run_that_recovery_ended_with_no_turn_can_be_retried(simulation):
    async with opened(simulation, hang) as runtime:
        await runtime.session().send("one", idempotency_key="one")
        await trio.sleep(1)
        simulation.kill()
    simulation.clock.jump(2 * 24 * 3600)
    kill_at(simulation, "open", ".jsonl")  # As it looks for the reply of the run that is given up.
    with suppress(ProcessLookupError):
        async with opened(simulation):
            await trio.sleep_forever()
    async with opened(simulation) as runtime:
        run = await runtime.find_run("one")
        assert (await run.outcome()).error_kind == "interrupted"
        assert (await (await run.retry()).reply()).text == "re: one"


@simulated
async def test_a_failed_turn_whose_message_is_summarised_can_be_retried(simulation):
    def answer(request):
        return next(answers) if request.system.startswith("Chat") else "A summary."

    too_long = ModelError("overflow", "Too long.", limit_tokens=4000)
    answers = iter([too_long, ModelError("auth", "Wrong key."), "Done."])
    options = {"models": [ScriptedModel(otherwise=answer)], "instructions": "Chat."}
    compaction = {"truncateAfterCompaction": True, "memoryFlush": {"enabled": False}}
    config = {"agents": {"defaults": {"compaction": compaction}}}
    async with simulation.open_runtime(config=config, **options) as runtime:
        run = await (session := runtime.session()).send("long " * 5000)
        assert (await run.outcome()).error_kind == "auth"
        first = (await session.info()).row.session_id
        assert (await (await run.retry()).reply()).text == "Done."
        await trio.sleep(1)
        assert (await session.info()).row.session_id != first


@simulated
async def test_a_trim_whose_row_is_deleted_meanwhile_does_not_say_it_had_nothing_to_cut(simulation):
    async def trim():
        with pytest.raises(TurnkeeperError, match="deleted during its trim"):
            await session.trim(3)

    async with opened(simulation) as runtime, trio.open_nursery() as nursery:
        for text in ("one", "two"):
            await (await (session := runtime.session()).send(text)).reply()
        await trio.sleep(5)
        path, disk = (await session.info()).row.session_file, SimulatedDisk(simulation)
        async with lock_transcript(path, clock=simulation.clock, disk=disk):
            nursery.start_soon(trim)
            await trio.sleep(1)
            delete_rows(simulation)
            await runtime.session("another").info()


@simulated
async def test_a_search_finds_the_archive_of_a_reset_that_comes_while_it_indexes(simulation):
    async def then_reset(job, *, writes):
        result = await use_index(job, writes=writes)
        if writes and resets:
            await resets.pop()()
        return result

    async with opened(simulation) as runtime:
        for key in ("agent:main:ada", "agent:main:bob"):
            await (await runtime.session(key).send("apples")).reply()
        await runtime.session("agent:main:ada").reset()  # Her archive has the folder listed.
        resets, use_index = (
            [runtime.session("agent:main:bob").reset],
            runtime.storage.use_search_index,
        )
        runtime.storage.use_search_index = then_reset
        assert len(await runtime.search("apples")) == 2


@simulated
async def test_a_full_disk_refuses_no_read_that_shares_a_batch_with_a_write(simulation):
    """An approval reads its wait again after its commit, and so was once refused though made."""

    async def refused_send(key):
        with pytest.raises(TurnkeeperError, match="disk is full"):
            await runtime.session(key).send("Hello.")

    async def keep_reading():
        for _ in range(20):
            assert (await runtime.find_run(run.id)).id == run.id
            assert await runtime.waits.list() == []

    async with opened(simulation) as runtime:
        await (run := await runtime.session().send("Hello.")).reply()
        simulation.fill_disk(60)
        async with trio.open_nursery() as nursery:
            for key in "abcdef":
                nursery.start_soon(refused_send, key)
                nursery.start_soon(keep_reading)
        await trio.sleep(60)
        assert not [key for key in "abcdef" if await runtime.session(key).info()]
