"""Starting, and working on much that is stored."""

import json
from itertools import count
from statistics import median

from tools.bench.client import Client, key_of
from tools.bench.load import repeat, timed
from tools.bench.script import Script, expect
from tools.bench.state import Past, rows, transcript_of
from tools.bench.trial import Trial


async def start(trial: Trial) -> None:
    """A restart to hello-ok, idle memory, and --help."""
    await trial.prepare()
    await trial.start()  # The first start makes files and fills caches.
    await trial.stop()
    await trial.start()
    trial.record("Start to hello-ok", 1000 * trial.start_seconds, "ms")
    await trial.settle()
    trial.record("Memory, idle", trial.memory_mb(), "MB")
    trial.kill()
    output = await _command(trial, "CLI: --help", "--help")
    expect("The help names the gateway", b"gateway" in output, True)


async def store(trial: Trial, full: int = 10_000) -> None:
    """10,000 rows: the sessions command, a start, patches and lists."""
    total = trial.size(full)
    await trial.prepare(rows(total))
    output = await _command(trial, f"CLI: sessions, {total:,} rows", "sessions", "--json")
    expect("The rows counted", json.loads(output)["totalCount"], total)
    client = await trial.start()
    trial.record(f"Start to hello-ok, {total:,} rows", 1000 * trial.start_seconds, "ms")
    await trial.settle()
    numbers, labels = count(), dict[str, str]()

    async def patch(*_: int) -> float:
        number = next(numbers)
        key = key_of(f"row-{number * 7919 % total}")
        label = labels[key] = f"Ticket {number} für 東京"
        answer = await client.call("sessions.patch", key=key, label=label)
        expect("The label", answer["entry"]["label"], label)
        return 0

    async def patch_and_list() -> None:
        await patch()
        listed = (await client.call("sessions.list", limit=50))["sessions"]
        expect("The rows listed", len(listed), 50)
        for row in listed:
            expect("A listed label", row.get("label"), labels.get(row["key"]))

    await patch_and_list()
    pairs = await repeat(lambda *_: timed(patch_and_list()), trial.bench.seconds * 0.3)
    patches = await repeat(patch, trial.bench.seconds * 0.6, workers=16)
    trial.record(f"Durable patches, {total:,} rows, 16 in flight", patches.rate, "/s")
    trial.record(f"A patch, then a list of 50, {total:,} rows, p50", pairs.ms(50), "ms")


async def history(trial: Trial) -> None:
    """The first page of a 50 MB transcript, and turns after 5,000 messages."""
    long = Past("long", trial.size(5000))
    client = await _first_page(trial, trial.size(50), long)

    async def turn(_: int, number: int) -> float:
        return await client.turn("long", Script(f"long.{number}", long.messages // 2))

    name = f"after {long.messages:,} messages"
    trial.record(f"The first turn {name}", 1000 * await turn(0, -1), "ms")
    later = await repeat(turn, trial.bench.seconds * 0.4)
    trial.record(f"A turn {name}, p50", later.ms(50), "ms")


async def tenfold(trial: Trial) -> None:
    """The same with 100,000 rows, and with a transcript of 500 MB."""
    await store(trial, 100_000)
    await _first_page(trial, trial.size(500))


async def _first_page(trial: Trial, megabytes: int, *others: Past) -> Client:
    huge = transcript_of("huge", megabytes)
    await trial.prepare([huge, *others])
    client = await trial.start_warm()
    await client.history("warm")

    async def page() -> None:
        texts = await client.history("huge")
        expect("The page's end", texts[-1], huge.text(huge.messages - 1))
        expect("The page's length", len(texts), 50)

    trial.record(f"First history page, {megabytes} MB", 1000 * await timed(page()), "ms")
    return client


async def _command(trial: Trial, name: str, *arguments: str) -> bytes:
    outputs = []

    async def run() -> None:
        outputs.append(await trial.run(*trial.command, *arguments))

    calls = await repeat(lambda *_: timed(run()), trial.bench.seconds * 0.2)
    trial.record(name, 1000 * median(calls.samples), "ms")
    return outputs[-1]
