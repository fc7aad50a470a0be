"""Back-ups of a gateway under load, each held against what clients had been told when it began."""

import asyncio
import shutil
import time
from copy import copy
from dataclasses import replace

from tools.bench.script import expect
from tools.bench.trial import Trial
from tools.endurance.faults import Ledger, end_of


def _as_of_now(ledger: Ledger) -> Ledger:
    known = copy(ledger)
    known.acknowledged = {session: list(sent) for session, sent in ledger.acknowledged.items()}
    known.outcomes, known.labels, known.errors = dict(ledger.outcomes), dict(ledger.labels), {}
    return known


async def backups(trial: Trial, count: int, batch: int) -> None:
    """Back up under load, and start a gateway on what each back-up restores."""
    seconds = []
    for first in range(0, count, batch):
        await trial.prepare(window=16_000)
        ledger, taken = Ledger(), []
        load = ledger.start_load(await trial.start())
        await asyncio.sleep(0.5)
        for number in range(first, min(first + batch, count)):
            file, known, began = (
                trial.folder / f"{number}.zip",
                _as_of_now(ledger),
                time.monotonic(),
            )
            await trial.run(*trial.command, "backup", str(file))
            seconds.append(time.monotonic() - began)
            expect("Load during the back-up", len(ledger.outcomes) > len(known.outcomes), True)
            taken.append((file, known))
        await end_of(load)
        expect("The runs beside the back-ups", set(ledger.outcomes.values()), {"ok"})
        trial.kill()
        shutil.rmtree(trial.state)  # So that nothing is read from the original.
        for file, known in taken:
            restored = replace(trial, folder=file.with_suffix(""), _processes=[], clients=[])
            restored.folder.mkdir()
            try:
                await restored.run(*trial.command, "restore", str(file))
                await known.audit(restored, await restored.start())
            finally:
                restored.kill()
            expect("The restored runs", set(known.outcomes.values()), {"ok"})
            shutil.rmtree(restored.folder)
            file.unlink()
    print(f"{count} back-ups restored whole. The slowest took {max(seconds):.1f} s.")
