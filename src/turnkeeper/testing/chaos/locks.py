"""Real processes contend for real transcripts beside a live runtime, and are killed and frozen."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, pairwise, zip_longest
from pathlib import Path

import trio

from turnkeeper.config.load import load_config
from turnkeeper.errors import RunFailedError
from turnkeeper.runtime.handles.session import Session
from turnkeeper.runtime.opening import open_runtime
from turnkeeper.tasks import open_services
from turnkeeper.testing.chaos import contender
from turnkeeper.testing.chaos.checker.stored import check_branch
from turnkeeper.testing.chaos.checker.transcripts import Transcript, parse, role_of, text_of
from turnkeeper.testing.chaos.checker.verdict import Promise, Verdict
from turnkeeper.testing.model import ScriptedModel

STALL_SECONDS = 60
_LOCK = {
    "acquireTimeoutMs": contender.ACQUIRE_MS,
    "staleMs": contender.STALE_MS,
    "maxHoldMs": contender.MAX_HOLD_MS,
}
_CONFIG = {"session": {"writeLock": _LOCK, "reset": {"mode": "off"}}}


@dataclass(frozen=True)
class Plan:
    """It goes on until every count is reached. A kill or a freeze counts if it hits a holder."""

    processes: int
    transcripts: int
    appends: int
    kills: int
    freezes: int


@dataclass
class LockReport:
    appends: int = 0
    turns: int = 0
    """Those that the runtime answered meanwhile."""
    waits: list[float] = field(default_factory=list)
    dead_holder_waits: list[float] = field(default_factory=list)
    """For each kill, the seconds until another writer had the lock."""
    freezes: int = 0
    stale_takeovers: int = 0
    """The rest were frozen in the middle of a write, where nobody is displaced."""
    outstays: int = 0
    retaken: int = 0
    """Appends whose writer had lost the lock, and that follow what others wrote meanwhile."""
    verdict: Verdict = field(default_factory=Verdict)


async def contend_for_locks(plan: Plan, on_append: Callable[[], None] = lambda: None) -> LockReport:
    report = LockReport()
    with tempfile.TemporaryDirectory(prefix="turnkeeper-locks-") as folder:
        config = load_config(folder, _CONFIG, environ={})
        model = ScriptedModel(otherwise="ok", context_window=10**9)
        async with open_runtime(config=config, models=[model]) as runtime:
            sessions = [runtime.session(f"contended-{n}") for n in range(plan.transcripts)]
            paths = [str((await session.create()).session_file) for session in sessions]
            contests = [_Contest(path, report, on_append) for path in paths]
            async with open_services() as nursery:
                for session, contest in zip(sessions, contests, strict=True):
                    nursery.start_soon(contest.converse, session)
                for slot in range(plan.processes):
                    nursery.start_soon(contests[slot % plan.transcripts].keep_contender)
                await _direct(plan, contests, report)
        for contest in contests:
            contest.check()
    return report


async def _direct(plan: Plan, contests: list["_Contest"], report: LockReport) -> None:
    """Spread the faults over the appends."""
    pairs = zip_longest([_Contest.kill] * plan.kills, [_Contest.freeze] * plan.freezes)
    faults = [fault for pair in pairs for fault in pair if fault]
    for number, fault in enumerate([*faults, None]):
        appends = plan.appends * (number + 1) // (len(faults) + 1)
        with trio.move_on_after(STALL_SECONDS) as stall:
            while (seen := report.appends) < appends:
                await trio.sleep(0.01)
                if report.appends > seen:
                    stall.relative_deadline = STALL_SECONDS
            while fault and not await fault(contests[number % len(contests)]):  # noqa: ASYNC110
                await trio.sleep(0.003)
        stalled = f"nobody got the lock for {STALL_SECONDS} s"
        if not report.verdict.require(Promise.OWN_TROUBLE, not stall.cancelled_caught, stalled):
            return


class _Contest:
    """One transcript and its writers."""

    def __init__(self, path: str, report: LockReport, on_append: Callable[[], None]) -> None:
        self._path, self._report, self._on_append = Path(path), report, on_append
        self._children: dict[int, trio.Process] = {}
        self._names = count()
        self._acknowledged: list[str] = []
        self._locked_at: list[float] = []

    async def converse(self, session: Session) -> None:
        for number in count():
            run = await session.send(text := f"runtime {number}")
            self._acknowledged.append(text)
            try:
                await run.reply()
                self._report.turns += 1
            except RunFailedError as error:
                self._report.verdict.require(Promise.OWN_TROUBLE, False, f"a turn failed: {error}")
            await trio.sleep(0.2)

    async def keep_contender(self) -> None:
        """Start another whenever one is killed."""
        while True:
            arguments = [str(self._path), f"w{next(self._names)}"]
            child = await trio.lowlevel.open_process(
                [sys.executable, "-m", contender.__name__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                process_group=0,  # So the kernel ends a frozen child if we die.
            )
            assert child.stdout is not None
            self._children[child.pid] = child
            try:
                await self._listen(child.stdout)
            finally:
                del self._children[child.pid]
                with trio.CancelScope(shield=True):
                    with trio.move_on_after(0.05):  # To learn how it ended, if it has.
                        await child.wait()
                    child.kill()
                    await child.wait()
                    await child.stdout.aclose()
            was_killed, failure = child.returncode == -signal.SIGKILL, "a writer failed"
            if not self._report.verdict.require(Promise.OWN_TROUBLE, was_killed, failure):
                return

    async def kill(self) -> bool:
        if len(self._children) < 2 or not (holder := self._stop_holder()):
            return False
        claim, killed_at = self._claim(), time.monotonic()
        holder.kill()
        if self._pid_in(claim) != holder.pid:
            return False
        while self._claim() == claim:  # noqa: ASYNC110
            await trio.sleep(0.002)
        seen_at = time.monotonic()
        await trio.sleep(0.05)  # The writer that took it may know an earlier time than we saw.
        taken_at = min([seen_at, *(at for at in self._locked_at if at > killed_at)])
        self._report.dead_holder_waits.append(taken_at - killed_at)
        return True

    async def freeze(self) -> bool:
        if not (holder := self._stop_holder()):
            return False
        try:
            if self._pid_in(claim := self._claim()) != holder.pid:
                return False
            await trio.sleep(1.5 * contender.STALE_MS / 1000)
            self._report.freezes += 1
            self._report.stale_takeovers += self._claim() != claim
            return True
        finally:
            holder.send_signal(signal.SIGCONT)

    def check(self) -> None:
        verdict = self._report.verdict
        transcript = Transcript.read(str(self._path), self._path.read_bytes())
        check_branch(verdict, transcript)
        texts = [text_of(entry) for entry in transcript.branch if role_of(entry) == "user"]
        stored = Counter(texts)
        for text in self._acknowledged:
            verdict.require(Promise.DURABLE, stored[text], f"{text!r} is lost")
        by_writer = sorted((text.split() for text in texts), key=lambda words: words[0])
        for (writer, earlier), (same, later) in pairwise(by_writer):
            is_next = writer != same or int(later) == int(earlier) + 1
            verdict.require(Promise.ONCE_IN_ORDER, is_next, f"{writer}: {later} follows {earlier}")

    def _stop_holder(self) -> trio.Process | None:
        """Only a child of ours is ever signalled."""
        if holder := self._children.get(self._pid_in(self._claim())):
            holder.send_signal(signal.SIGSTOP)
            time.sleep(0.001)  # For the signal to land.
        return holder

    def _claim(self) -> bytes:
        with suppress(FileNotFoundError):
            return Path(f"{self._path}.lock").read_bytes()
        return b""

    def _pid_in(self, claim: bytes) -> int:
        return int((parse(claim) or {}).get("pid", 0))

    async def _listen(self, output: trio.abc.ReceiveStream) -> None:
        report, rest = self._report, b""
        async for data in output:
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                match json.loads(line):
                    case ["locked", asked_at, locked_at]:
                        report.waits.append(locked_at - asked_at)
                        self._locked_at.append(locked_at)
                    case ["appended", text, retaken]:
                        self._acknowledged.append(text)
                        report.appends += 1
                        report.retaken += retaken
                        self._on_append()
                    case ["outstaying"]:
                        report.outstays += 1
