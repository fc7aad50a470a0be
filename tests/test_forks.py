"""A process that is forked while a runtime is open."""

import subprocess
import sys

import pytest

START = """
import asyncio, os, signal, sys, trio, turnkeeper
from turnkeeper.testing import ScriptedModel

def opened(name="state"):
    return turnkeeper.open_runtime(name, models=[ScriptedModel()])

def fork():
    if not (pid := os.fork()):
        signal.alarm(30)
    return pid

def reap(pid):
    assert os.waitpid(pid, 0)[1] == 0
"""
LOCKS = """
async def main():
    wait, release = os.pipe()
    async with opened() as runtime:
        await (await runtime.session().send("one")).reply()
        path = (await runtime.session().info()).row.session_file
        async with turnkeeper.lock_transcript(path):
            if not fork():
                os.close(release)
                os.read(wait, 1)
                os._exit(0)
            os.close(wait)
            if "killed" in sys.argv:
                os.set_inheritable(release, True)
                os.execv(sys.executable, [sys.executable, sys.argv[0], "again"])
    await again()

async def again():
    with trio.fail_after(20):
        while True:
            try:
                async with opened() as runtime:
                    print((await (await runtime.session().send("two")).reply()).text)
                    return
            except turnkeeper.StateDirInUseError:
                if "again" not in sys.argv:  # The child may not have had its first moment yet.
                    raise
                await trio.sleep(0.1)

trio.run(again if "again" in sys.argv else main)
"""
THREADS = """
with opened() as runtime:
    runtime.session().send("one").reply()
    with runtime.listen(lambda event: None):
        if not (child := fork()):
            try:
                runtime.session().send("from the child")
            except turnkeeper.TurnkeeperError as error:
                assert "forked" in str(error)
                with opened("its own") as own:
                    own.session().send("hello").reply()
                sys.exit(0)  # Through the parent's blocks, and the interpreter's clean-up.
            sys.exit(1)
    reap(child)
    print(runtime.session().send("two").reply().text)
"""
PORT = """
wait, release = os.pipe()
with opened() as runtime:
    with turnkeeper.open_gateway(runtime, port=0) as gateway:
        port = gateway.port
        runtime.session().send("one").reply()
        if not (child := fork()):
            os.write(release, b"x")
            signal.pause()
        os.read(wait, 1)
    with turnkeeper.open_gateway(runtime, port=port):
        print(runtime.session().send("two").reply().text)
os.kill(child, signal.SIGKILL)
"""
ASYNCIO = """
async def in_the_child(runtime):
    try:
        await runtime.session().send("from the child")
    except turnkeeper.TurnkeeperError as error:
        os._exit("forked" not in str(error))
    os._exit(1)

async def main():
    async with opened() as runtime:
        if not (child := fork()):
            asyncio.run(in_the_child(runtime))
        reap(child)
        print((await (await runtime.session().send("two")).reply()).text)

asyncio.run(main())
"""


@pytest.mark.chaos
@pytest.mark.parametrize(
    ("program", "argument"),
    [(LOCKS, "closed"), (LOCKS, "killed"), (PORT, ""), (THREADS, ""), (ASYNCIO, "")],
    ids=["locks after a close", "locks after a kill", "the port", "threads", "asyncio"],
)
def test_the_child_holds_nothing_up_and_never_hangs(tmp_path, program, argument):
    (tmp_path / "program.py").write_text(START + program)
    command = [sys.executable, "program.py", argument]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stdout) == (0, "re: two\n"), done.stderr
