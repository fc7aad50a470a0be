"""A child of `chaos locks`. It appends until it is killed, and prints what it was told."""

import json
import os
import random
import sys
import time
from contextlib import suppress
from itertools import count

import trio

from turnkeeper.storage.files.writer import lock_transcript

ACQUIRE_MS = 120_000
STALE_MS = 400
MAX_HOLD_MS = 200
_OUTSTAYS_EVERY = 100


def _report(*event: object) -> None:
    os.write(sys.stdout.fileno(), json.dumps(event).encode() + b"\n")


async def contend(path: str, name: str) -> None:
    numbers = count()
    for holds in count(1):
        asked_at = time.monotonic()
        async with lock_transcript(
            path, acquire_timeout_ms=ACQUIRE_MS, stale_ms=STALE_MS, max_hold_ms=MAX_HOLD_MS
        ) as writer:
            _report("locked", asked_at, time.monotonic())
            first = await writer.append(text := f"{name} {next(numbers)}")
            _report("appended", text, False)
            if holds % _OUTSTAYS_EVERY == 5:
                _report("outstaying")
                await trio.sleep(1.5 * MAX_HOLD_MS / 1000)
            second = await writer.append(text := f"{name} {next(numbers)}")
            _report("appended", text, second.parent_id != first.id)
        await trio.sleep(random.uniform(0, 0.02))


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # Its parent has gone.
        trio.run(contend, sys.argv[1], sys.argv[2])
