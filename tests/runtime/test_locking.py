import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio

import turnkeeper
from tests.world import defaults, hang, lines, path_of, say, texts, until
from turnkeeper import ModelError, RunFailedError, SessionBusyError, TranscriptRetiredError
from turnkeeper.testing import InlineDisk, ScriptedModel, call
from turnkeeper.transcript.entries import iso_time

pytestmark = pytest.mark.files


def limits(**settings):
    return {"session": {"writeLock": settings}}


def lock(world, path, **options):
    return turnkeeper.lock_transcript(path, clock=world.clock, disk=InlineDisk(), **options)


def plant(world, path, age_ms=5000, **claim):
    claim = {"createdAt": iso_time(world.clock.now_ms() - age_ms), **claim}
    (file := Path(f"{path}.lock")).write_text(json.dumps(claim))
    return file


def start_of(pid):
    return InlineDisk().process_start(pid)


def dead_pid():
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        return process.pid


def is_one_chain(path):
    entries = lines(path)[1:]
    return [entry["parentId"] for entry in entries[1:]] == [entry["id"] for entry in entries[:-1]]


@pytest.mark.parametrize("ending", ["reply", "exception", "timeout", "abort"])
async def test_however_a_run_ends_its_lock_goes_and_the_next_starts_at_once(world, ending):
    world.model.script.append({"reply": "ok", "exception": KeyError("bug")}.get(ending, hang))
    async with world.open(defaults(timeoutSeconds=30)) as runtime:
        run = await runtime.session().send("first")
        if ending == "abort":
            await until(lambda: world.model.requests)
            assert world.locks()
            await run.abort()
        outcome = await run.outcome()
        assert outcome.status == {"reply": "reply", "abort": "aborted"}.get(ending, "error")
        assert not world.locks()
        started = trio.current_time()
        assert await say(runtime.session(), "next") == "re: next"
        assert trio.current_time() == started


async def held_lock(world, session):
    """The status and the claim of the lock file during one more turn, which is then aborted."""
    world.model.script.append(hang)
    asked = len(world.model.requests)
    run = await session.send("wait")
    await until(lambda: len(world.model.requests) > asked)
    [path] = world.locks()
    held = path.stat(), json.loads(path.read_text())
    with pytest.raises(SessionBusyError, match=f"process {os.getpid()} holds"):
        async with lock(world, await path_of(session), acquire_timeout_ms=0):
            pass
    await run.abort()
    return held


async def test_turns_share_one_spare_file_and_each_has_its_own_claim(world):
    async with world.open() as runtime:
        first, claim = await held_lock(world, runtime.session("a"))
        await trio.sleep(60)
        second, later_claim = await held_lock(world, runtime.session("b"))
        [spare] = (world.state / "turnkeeper/locks").iterdir()
        assert first.st_ino == second.st_ino == spare.stat().st_ino
        assert later_claim["createdAt"] > claim["createdAt"]
    assert not spare.exists()


async def test_a_lock_that_a_crash_left_is_not_revived_by_its_spare(world):
    async with world.open() as runtime:
        await say(runtime.session("a"), "one")
        path = await path_of(runtime.session("a"))
    os.link(plant(world, path, pid=dead_pid(), flock=True), world.state / "turnkeeper/locks/0")
    async with world.open() as runtime:
        await say(runtime.session("b"), "one")
        started = trio.current_time()
        assert await say(runtime.session("a"), "two") == "re: two"
        assert trio.current_time() == started


@pytest.mark.parametrize("number", [errno.EXDEV, errno.EPERM, errno.ENOENT])
async def test_locks_work_where_a_link_cannot_be_made(world, monkeypatch, number):
    def refuse(*paths):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "link", refuse)
    async with world.open() as runtime:
        for _ in range(2):
            status, claim = await held_lock(world, runtime.session())
            assert (status.st_nlink, claim["pid"]) == (1, os.getpid())
        assert not world.locks()
        assert not list((world.state / "turnkeeper/locks").iterdir())


async def test_a_lock_held_too_long_gives_one_busy_error_and_loses_nothing(world):
    spare = ScriptedModel(ref="test/spare")
    config = limits(acquireTimeoutMs=2000) | defaults(
        model={"primary": "test/scripted", "fallbacks": ["test/spare"]}
    )
    async with world.open(config, models=[world.model, spare]) as runtime:
        session = runtime.session()
        await say(session, "one")
        file = plant(
            world, await path_of(session), pid=os.getppid(), starttime=start_of(os.getppid())
        )
        planted, started = file.read_bytes(), trio.current_time()
        with pytest.raises(RunFailedError, match=f"process {os.getppid()} holds") as raised:
            await say(session, "two")
        assert raised.value.kind == "busy"
        assert trio.current_time() - started == pytest.approx(2)
        assert (len(world.model.requests), spare.requests) == (1, [])
        assert file.read_bytes() == planted
        file.unlink()
        await say(session, "three")
        assert await texts(session) == ["one", "re: one", "two", "three", "re: three"]


async def test_a_message_that_could_not_be_stored_is_stored_after_a_restart(world):
    async with world.open_and_kill(limits(acquireTimeoutMs=10)) as runtime:
        await say(runtime.session(), "one")
        file = plant(world, await path_of(runtime.session()), pid=os.getppid())
        assert (await (await runtime.session().send("two")).outcome()).error_kind == "busy"
    file.unlink()
    async with world.open() as runtime:
        await trio.sleep(10)
        assert await texts(runtime.session()) == ["one", "re: one", "two"]
    assert len(world.model.requests) == 1


@pytest.mark.parametrize("holder", ["dead", "ourselves", "reused pid", "stale", "empty file"])
async def test_an_abandoned_lock_is_taken_at_once(world, holder):
    parent = os.getppid()
    if holder == "reused pid" and not start_of(parent):
        pytest.skip("this system does not tell when a process started")
    async with world.open() as runtime:
        await say(runtime.session(), "one")
        claim = {
            "dead": lambda: {"pid": dead_pid()},
            "ourselves": lambda: {"pid": os.getpid(), "starttime": start_of(os.getpid())},
            "reused pid": lambda: {"pid": parent, "starttime": start_of(parent) + 1},
            "stale": lambda: {"pid": parent, "age_ms": 1_800_001},
        }.get(holder, dict)()
        file = plant(world, await path_of(runtime.session()), **claim)
        if holder == "empty file":
            file.write_bytes(b"")
        started = trio.current_time()
        await say(runtime.session(), "two")
        assert trio.current_time() == started
    assert not world.locks()


async def test_of_two_who_race_for_a_dead_lock_exactly_one_wins(world):
    path, inside, refused = world.seed([]), [], []
    plant(world, path, pid=dead_pid())

    async def contend():
        try:
            async with lock(world, path, acquire_timeout_ms=100):
                inside.append(True)
                await trio.sleep(1)
        except SessionBusyError as error:
            refused.append(error.holder_pid)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(contend)
        nursery.start_soon(contend)
    assert (inside, refused) == ([True], [os.getpid()])


async def test_a_tool_that_outlasts_the_hold_lets_others_in_and_keeps_its_result(world):
    async def slow() -> str:
        await trio.sleep(10)
        return "result"

    world.model.script += [call("slow"), "done"]
    async with world.open(limits(maxHoldMs=1000), tools=[slow]) as runtime:
        session = runtime.session()
        first, second = await session.send("first"), await session.send("second")
        await trio.sleep(2)
        assert not world.locks()
        async with lock(world, path := await path_of(session)) as writer:
            await writer.append("from outside")
        assert [(await run.reply()).text for run in (first, second)] == ["done", "re: second"]
    assert world.sent(1) == ["first", "", "result", "from outside"]
    assert is_one_chain(path)


async def test_the_runtime_reads_what_another_writer_appended(world):
    async with world.open() as runtime:
        await say(runtime.session(), "one")
        async with lock(world, path := await path_of(runtime.session())) as writer:
            run = await runtime.session().send("three")
            await trio.sleep(5)
            await writer.append("two")
        await run.reply()
    assert world.sent() == ["one", "re: one", "two", "three"]
    assert is_one_chain(path)


async def test_a_writer_whose_lock_was_taken_cannot_write_or_unlock(world):
    path = world.seed([])
    async with lock(world, path, acquire_timeout_ms=50) as frozen:
        world.clock.jump(10)
        async with lock(world, path, stale_ms=1000) as taker:
            with pytest.raises(SessionBusyError):
                await frozen.append("late")
            await taker.append("taker")
        await frozen.append("afterwards")
    assert [entry["message"]["content"] for entry in lines(path)[1:]] == ["taker", "afterwards"]
    assert is_one_chain(path)


async def test_the_watchdog_frees_another_programs_lock_too(world):
    async with lock(world, world.seed([]), max_hold_ms=1000) as writer:
        await trio.sleep(1.5)
        assert not world.locks()
        await writer.append("again")
        assert world.locks()


async def test_the_environment_sets_the_time_out(world, monkeypatch):
    monkeypatch.setenv("OPENCLAW_SESSION_WRITE_LOCK_ACQUIRE_TIMEOUT_MS", "700")
    plant(world, world.seed([]), pid=os.getppid())
    async with world.open(limits(acquireTimeoutMs=50_000)) as runtime:
        started = trio.current_time()
        await (await runtime.session().send("hi")).outcome()
        assert trio.current_time() - started == pytest.approx(0.7)


@pytest.mark.parametrize("move", ["reset", "rotation"])
async def test_a_transcript_that_its_session_has_left_is_refused(world, move):
    config = defaults(compaction={"truncateAfterCompaction": True})
    async with world.open(config) as runtime:
        session = runtime.session()
        await say(session, "word " * 2000)
        await say(session, "thanks")
        old = await path_of(session)
        await (session.reset() if move == "reset" else session.compact())
        assert await path_of(session) != old
    with pytest.raises(TranscriptRetiredError):
        async with lock(world, old):
            pass
    assert not world.locks()


async def test_an_abort_does_not_wait_for_the_lock(world):
    world.model.script.append(ModelError("auth", "never asked"))
    plant(world, world.seed([]), pid=os.getppid())
    async with world.open() as runtime:
        run = await runtime.session().send("hi")
        await trio.sleep(1)
        started = trio.current_time()
        assert await run.abort()
        assert trio.current_time() == started
    assert not world.model.requests
