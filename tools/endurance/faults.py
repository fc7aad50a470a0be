"""What clients were told under faults, held against the files as plain JSON."""

import asyncio
import json
import random
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count
from pathlib import Path

from websockets.exceptions import ConnectionClosed

from tools.bench.client import Client, key_of
from tools.bench.model import text_of
from tools.bench.script import Script, WrongAnswerError, expect
from tools.bench.trial import Trial

SESSIONS = 16


class Ledger:
    def __init__(self) -> None:
        self.acknowledged: dict[str, list[Script]] = defaultdict(list)
        self.outcomes: dict[str, str] = {}
        self.errors: dict[str, str] = {}
        self.labels: dict[str, str] = {}
        self.refusals = 0
        self._numbers = count()

    async def send(self, client: Client, session: str) -> Script:
        number = next(self._numbers)
        script = Script(f"m{number}", pace_ms=number % 3, calls_tool=number % 7 == 0)
        params = {"sessionKey": key_of(session), "idempotencyKey": script.name}
        await client.call("chat.send", message=script.message, **params)
        self.acknowledged[session].append(script)
        return script

    async def wait(self, client: Client, script: Script) -> None:
        ended = await client.call("agent.wait", runId=script.name, timeoutMs=60_000)
        status = self.outcomes.setdefault(script.name, ended["status"])
        expect(f"The outcome of {script.name}", ended["status"], status)
        if status == "error":
            self.errors[script.name] = ended["error"]

    async def converse(self, client: Client, session: str) -> None:
        """In bursts of one to three, until the gateway goes."""
        for burst in count():
            try:
                for script in [await self.send(client, session) for _ in range(1 + burst % 3)]:
                    await self.wait(client, script)
                key, label = key_of(f"row-{next(self._numbers)}"), f"label {next(self._numbers)}"
                await client.call("sessions.patch", key=key, label=label)
                self.labels[key] = label
            except WrongAnswerError as error:
                if "'retryable': True" not in str(error):
                    raise
                self.refusals += 1
                await asyncio.sleep(0.05)

    def start_load(self, client: Client) -> list[asyncio.Task[None]]:
        return [asyncio.create_task(self.converse(client, f"s{n}")) for n in range(SESSIONS)]

    async def audit(self, trial: Trial, client: Client) -> None:
        for scripts in self.acknowledged.values():
            for script in scripts:
                await self.wait(client, script)
        await trial.stop()
        rows = json.loads((trial.state / "agents/main/sessions/sessions.json").read_bytes())
        expect(
            "The labels", {key: rows.get(key, {}).get("label") for key in self.labels}, self.labels
        )
        for session, scripts in self.acknowledged.items():
            name = Path(rows[key_of(session)]["sessionFile"]).name  # The directory may have moved.
            texts = list(_texts(trial.state / "agents/main/sessions" / name))
            messages = [script.message for script in scripts]
            replies = [script.reply for script in scripts if self.outcomes[script.name] == "ok"]
            for what, told in (("messages", messages), ("replies", replies)):
                known = set(told)
                expect(f"The {what} of {session}", [text for text in texts if text in known], told)
        expect("Runs with no outcome", Counter(self.outcomes.values())["timeout"], 0)
        print(
            f"{len(self.outcomes):,} acknowledged messages {dict(Counter(self.outcomes.values()))} "
            f"and {len(self.labels):,} patches: all kept, once and in order."
        )
        for error, times in Counter(self.errors.values()).most_common():
            print(f"{times:,} ended with: {error}")


def _texts(path: Path):
    for line in path.read_bytes().split(b"\n"):
        with suppress(ValueError, KeyError):  # A torn line, or an entry that is no message.
            yield text_of(json.loads(line)["message"])


async def end_of(load: list[asyncio.Task[None]]) -> None:
    for task in load:
        task.cancel()
    for result in await asyncio.gather(*load, return_exceptions=True):
        if not isinstance(result, asyncio.CancelledError | ConnectionError | ConnectionClosed):
            raise result


async def kills(trial: Trial, cycles: int) -> None:
    """kill -9 under load, again and again."""
    await trial.prepare(window=16_000)
    ledger, rng = Ledger(), random.Random(0)
    for cycle in range(1, cycles + 1):
        load = ledger.start_load(await trial.start())
        await asyncio.sleep(rng.uniform(0.02, 0.8))
        trial.kill()
        await end_of(load)
        if cycle % 20 == 0:
            print(f"{cycle} kills", flush=True)
    await ledger.audit(trial, await trial.start())


def _fill(path: Path) -> None:
    with suppress(OSError), open(path, "wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


async def full_disk(trial: Trial, megabytes: int) -> None:
    """Fill a small tmpfs under load, three times. It needs root, or `unshare -rm`."""
    (small := trial.folder / "state-1").mkdir()
    await trial.run("mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", str(small))
    try:
        await trial.prepare()
        ledger, client = Ledger(), await trial.start()
        load = ledger.start_load(client)
        for _ in range(3):
            await asyncio.sleep(0.3)
            _fill(small / "filler")
            for _ in range(2000):  # The journal takes messages while its log has room left.
                try:
                    await ledger.send(client, f"while-full-{len(ledger.acknowledged)}")
                except WrongAnswerError as error:
                    expect("The refusal", "disk is full" in str(error), True)
                    break
            else:
                raise WrongAnswerError("A full disk refused nothing.")
            await asyncio.sleep(2)
            (small / "filler").unlink()
            await ledger.wait(client, script := await ledger.send(client, "afterwards"))
            expect("The first run with room again", ledger.outcomes[script.name], "ok")
        await end_of(load)
        trial.kill()
        await ledger.audit(trial, await trial.start())
        expect("Failed runs", set(ledger.outcomes.values()), {"ok"})
    finally:
        trial.kill()
        await trial.run("umount", str(small))
