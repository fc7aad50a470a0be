import errno
import gc
import weakref

import pytest
import trio
from msgspec.structs import replace

from tests.world import MAIN, hang, row_of, say, texts, until
from turnkeeper import (
    Inbound,
    InvalidRequestError,
    Request,
    RunFailedError,
    StorageError,
    UnavailableError,
    events,
)
from turnkeeper.runs import recovery
from turnkeeper.runtime.actor import intake
from turnkeeper.runtime.supervision.loop import IDLE_SECONDS, REST_AFTER_SECONDS
from turnkeeper.runtime.supervision.supervisor import MAX_RESTARTS
from turnkeeper.testing import InlineDisk, call
from turnkeeper.transcript.stand_ins import UNKNOWN_OUTCOME


class FaultyDisk(InlineDisk):
    write_error = sync_error = None

    def write(self, fd, data):
        if self.write_error:
            super().write(fd, data[: len(data) // 2])
            raise OSError(self.write_error, "injected")
        super().write(fd, data)

    def _sync(self, fd):
        if self.sync_error:
            raise OSError(self.sync_error, "injected")


async def outcomes(runtime, key=MAIN):
    return [await run.outcome() for run in runtime.session(key).active_runs()]


async def test_acknowledged_messages_survive_a_kill_once_and_in_order(world):
    world.model.script.append(hang)
    async with world.open_and_kill() as runtime:
        for text in ("one", "two", "three"):
            await runtime.session().send(text, sender="u1", metadata={"n": text})
        await runtime.session("other").patch(label="kept")
        await until(lambda: world.model.requests)
    seen = []
    async with world.open(
        instructions=lambda run: seen.append((run.sender.id, run.metadata)) or "x"
    ) as runtime:
        assert [o.text for o in await outcomes(runtime)] == ["re: one", "re: two", "re: three"]
        assert (await texts(runtime.session()))[::2] == ["one", "two", "three"]
        assert (await row_of(runtime.session("other"))).label == "kept"
    assert seen[0] == ("u1", {"n": "one"})


async def test_a_reply_stored_before_the_kill_is_the_outcome(world, monkeypatch):
    async def never_committed(*arguments):
        await trio.sleep(5)

    async with world.open_and_kill() as runtime:
        await say(runtime.session(), "warm")
        monkeypatch.setattr(runtime.storage, "commit", never_committed)
        await runtime.session().send("question")
        await until(lambda: len(world.of_type(events.EntryStored)) == 4)
    async with world.open() as runtime:
        assert [outcome.text for outcome in await outcomes(runtime)] == ["re: question"]
        assert (await texts(runtime.session()))[2:] == ["question", "re: question"]
    assert len(world.model.requests) == 2


async def test_a_tool_whose_result_was_lost_is_not_run_again(world):
    ran = []

    async def post(parcel: str) -> str:
        ran.append(parcel)
        await trio.sleep(0 if parcel == "a" else 100)
        return f"posted {parcel}"

    world.model.script.append([call("post", parcel="a"), call("post", parcel="b")])
    async with world.open_and_kill(tools=[post]) as runtime:
        await runtime.session().send("post both")
        await until(lambda: len(ran) == 2)
    async with world.open(tools=[post]) as runtime:
        await outcomes(runtime)
    assert ran == ["a", "b"]
    assert world.sent() == ["post both", "", "posted a", UNKNOWN_OUTCOME]


async def test_an_idempotency_key_runs_once_across_resets_and_restarts(world):
    async with world.open_and_kill() as runtime:
        first = await runtime.session().send("hi", idempotency_key="42")
        again = await runtime.session().send("hi", idempotency_key="42")
        assert (first.repeated, again.repeated) == (False, True)
        assert await again.reply() == await first.reply()
        await runtime.session().reset()
    async with world.open() as runtime:
        assert await say(runtime.session(), "hi", idempotency_key="42") == "re: hi"
        assert len(world.model.requests) == 1
        with pytest.raises(InvalidRequestError, match="different message"):
            await runtime.session().send("other", idempotency_key="42")
        assert await say(runtime.session("elsewhere"), "mine", idempotency_key="42") == "re: mine"
        world.clock.jump(25 * 3600)
        assert await say(runtime.session(), "other", idempotency_key="42") == "re: other"


async def test_a_message_that_keeps_killing_the_process_ends_and_the_others_finish(world):
    async def answer(request):
        await trio.sleep(1000 if request.messages[-1].text == "poison" else 5)
        return "fine"

    def poison_calls():
        return sum(request.messages[-1].text == "poison" for request in world.model.requests)

    world.model.otherwise = answer
    for life in range(1, 4):
        async with world.open_and_kill() as runtime:
            if life == 1:
                for key in ("a", "poison", "z"):
                    await runtime.session(key).send(key, idempotency_key=key)
            await until(lambda life=life: poison_calls() == life)
    async with world.open() as runtime:
        ends = [await (await runtime.find_run(key)).outcome() for key in ("a", "poison", "z")]
    assert [end.status for end in ends] == ["reply", "error", "reply"]
    assert poison_calls() == 3


async def test_clean_stops_are_not_held_against_a_run(world):
    world.model.script += [hang] * 5
    for life in range(5):
        async with world.open(drain_seconds=1) as runtime:
            run = await runtime.session().send("long", idempotency_key="k")
            await until(lambda life=life: len(world.model.requests) > life)
        with pytest.raises(UnavailableError, match="resumes"):
            await run.reply()
        assert not world.locks()
    async with world.open() as runtime:
        assert [outcome.text for outcome in await outcomes(runtime)] == ["re: long"]


async def test_a_message_from_yesterday_is_kept_but_not_run(world):
    world.model.script.append(hang)
    async with world.open_and_kill() as runtime:
        await runtime.session().send("old", idempotency_key="k")
    world.model.requests.clear()
    world.clock.jump(25 * 3600)
    async with world.open() as runtime:
        with pytest.raises(RunFailedError, match="more than a day old"):
            await (await runtime.find_run("k")).reply()
        await trio.sleep(10)
        assert await texts(runtime.session()) == ["old"]
    assert not world.model.requests


async def test_a_colleagues_reply_that_is_given_up_is_delivered_and_no_apology(world):
    world.model.script.append(hang)
    async with world.open_and_kill() as runtime:
        chat = runtime.route(Inbound("sms", "ann"))
        await runtime.session(chat.key).send("old")
        await chat.say("It is on its way.", idempotency_key="k")
    world.clock.jump(25 * 3600)
    async with world.open() as runtime:
        await (await runtime.find_run("k")).reply()
        delivered = await anext(runtime.deliveries())
        record = await runtime.storage.find_run(chat.key, "k")
    assert (delivered.status, delivered.text) == ("reply", "It is on its way.")
    # A crash in the middle of that recovery ends the run without a turn.
    crashed = replace(record, outcome=None, request=Request(text=delivered.text), given_up="Old.")
    (ended,) = recovery.recovered([crashed], ["main"], world.clock.now_ms())
    assert (ended.outcome.status, ended.outcome.text) == ("reply", "It is on its way.")
    assert not ended.failed_turn


async def test_stopping_drains_what_was_accepted_and_refuses_the_rest(world):
    world.model.seconds = 2
    async with world.open() as runtime:
        runs = [await runtime.session().send(text) for text in ("one", "two")]
        await runtime.drain(8)
        with pytest.raises(UnavailableError, match="stopping"):
            await runtime.session().send("three")
    assert [run.outcome_nowait().text for run in runs] == ["re: one", "re: two"]


async def test_a_full_queue_refuses_before_acknowledging(world):
    world.model.script.append(hang)
    async with world.open(drain_seconds=0) as runtime:
        for number in range(101):
            await runtime.session().send("hi", idempotency_key=str(number))
        with pytest.raises(UnavailableError, match="queue is full"):
            await runtime.session().send("one too many", idempotency_key="extra")
        assert (await runtime.session().send("hi", idempotency_key="7")).repeated
        assert await runtime.find_run("extra") is None


@pytest.mark.parametrize("lead", [-0.001, 0, 0.001])
async def test_an_idle_actor_retires_without_losing_a_message_that_races_it(world, lead):
    async with world.open() as runtime:
        await say(runtime.session(), "one")
        await trio.sleep(IDLE_SECONDS + lead)
        assert await say(runtime.session(), "two") == "re: two"
        await trio.sleep(IDLE_SECONDS + 1)
        assert not runtime._supervisor.sessions
    assert world.sent() == ["one", "re: one", "two"]


async def test_patching_many_rows_leaves_no_actor_behind(world):
    async with world.open() as runtime:
        for number in range(20):
            await runtime.session(f"s{number}").patch(label=f"Row {number}")
        await trio.sleep(1)
        assert not runtime._supervisor.sessions


async def test_a_crashed_actor_resumes_its_run_and_past_its_budget_refuses(world, monkeypatch):
    real = intake.accept

    async def accept(state, record):
        return await real(state, record) if record.request.text != "crash" else 1 / 0

    monkeypatch.setattr(intake, "accept", accept)
    world.model.seconds = 1
    async with world.open() as runtime:
        session = runtime.session()
        run = await session.send("survivor")
        for crashes in range(MAX_RESTARTS + 1):
            await trio.sleep(0.5)
            with pytest.raises(UnavailableError, match="crashed"):
                await session.send("crash")
            if not crashes:
                assert (await run.reply()).text == "re: survivor"
        await trio.sleep(1)
        with pytest.raises(UnavailableError, match="keeps crashing"):
            await session.send("hello")
        assert await say(runtime.session("other"), "hello") == "re: hello"
        await trio.sleep(61)
        await say(session, "back")
        assert await texts(session) == ["survivor", "re: survivor", "back", "re: back"]


async def test_an_actor_that_gives_up_during_a_drain_does_not_fail_the_drain(world, monkeypatch):
    async def accept(state, record):
        await trio.sleep(0.5)
        raise ZeroDivisionError

    async def crash():
        with pytest.raises(UnavailableError, match="crash"):
            await runtime.session().send("crash")

    monkeypatch.setattr(intake, "accept", accept)
    async with world.open() as runtime, trio.open_nursery() as nursery:
        for _ in range(MAX_RESTARTS + 2):
            nursery.start_soon(crash)
        await trio.sleep(0.1)
        await runtime.drain(8)


@pytest.mark.files
@pytest.mark.parametrize("fault", ["write_error", "sync_error"])
async def test_a_full_disk_holds_a_reply_back_until_it_can_be_stored(world, fault):
    disk = FaultyDisk()
    world.model.seconds = 1
    async with world.open(disk=disk) as runtime:
        await say(runtime.session(), "one")
        run = await runtime.session().send("two")
        await trio.sleep(0.5)
        setattr(disk, fault, errno.ENOSPC)
        await trio.sleep(30)
        assert run.outcome_nowait() is None
        setattr(disk, fault, None)
        assert (await run.reply()).text == "re: two"
        await say(runtime.session(), "three")
    assert world.sent() == ["one", "re: one", "two", "re: two", "three"]


@pytest.mark.files
async def test_any_other_failed_sync_stops_the_runtime_and_promises_nothing(world):
    disk = FaultyDisk()

    async def converse():
        async with world.open(disk=disk) as runtime:
            await say(runtime.session(), "one")
            disk.sync_error = errno.EIO
            await say(runtime.session(), "two")

    with pytest.raises(StorageError, match="Could not sync"):
        await converse()
    assert [event.outcome.text for event in world.of_type(events.RunEnded)] == ["re: one"]


@pytest.mark.files
async def test_a_second_runtime_on_the_directory_is_refused(world):
    async with world.open():
        with pytest.raises(StorageError, match="already using"):
            async with world.open():
                pass


async def test_an_idle_actor_keeps_its_context_but_no_task_until_it_retires(world):
    def has_task(key):
        tasks = [trio.lowlevel.current_root_task()]
        for task in tasks:
            tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
        return any(task.name == key for task in tasks)

    async with world.open() as runtime:
        session, actors = runtime.session("main"), runtime._supervisor.sessions
        await (await session.send("first")).reply()
        state = actors[session.key]
        assert has_task(session.key)
        # Mail comes just before the rest, at its start, in it, and just before its end.
        for pause in (REST_AFTER_SECONDS - 0.001, REST_AFTER_SECONDS, 100, IDLE_SECONDS - 1):
            await trio.sleep(pause)
            await (await session.send("again")).reply()
            assert actors[session.key] is state
        await trio.sleep(REST_AFTER_SECONDS + 1)
        assert not has_task(session.key)
        assert state.writer.opened_for
        await trio.sleep(IDLE_SECONDS)
        assert not actors
        assert len((await session.history()).messages) == 10


async def test_an_actor_that_retires_frees_its_context_without_the_garbage_collector(world):
    async with world.open() as runtime:
        await say(session := runtime.session("main"), "one")
        transcript = weakref.ref(runtime._supervisor.sessions[session.key].writer.transcript)
        gc.disable()  # An idle process never collects.
        try:
            await trio.sleep(IDLE_SECONDS + 1)
            assert transcript() is None
        finally:
            gc.enable()
