"""A whole run: the mock model, then each workload on each target, repeat by repeat."""

import asyncio
import gc
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from tools.bench.report import Results, number
from tools.bench.trial import ROOT, Bench, Trial, python_module
from tools.bench.workloads import WORKLOADS

TRIAL_SECONDS = 600


@contextmanager
def mock_model(folder: Path) -> Iterator[tuple[str, str]]:
    """Gives its plain URL and its TLS one."""
    command = [*python_module("model"), str(folder)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            plain, tls = process.stdout.readline().split()
            yield f"http://127.0.0.1:{plain}/v1", f"https://127.0.0.1:{tls}/v1"
        finally:
            process.kill()


def run(bench: Bench, workloads: Sequence[str], repeats: int, results: Results) -> Iterator[None]:
    """Yields after each trial. Targets alternate, so a slow spell of the machine hits them all."""
    gc.disable()  # A pause of the driver's would be charged to the target.
    for _, workload, target in product(range(repeats), workloads, results.titles):
        if target not in WORKLOADS[workload][1]:
            continue
        name, began = f"{workload} on {target}", time.monotonic()
        print(name, file=sys.stderr)
        with TemporaryDirectory(dir=bench.scratch) as folder:
            trial = Trial(bench, target, Path(folder))
            try:
                uvloop.run(_attempt(workload, trial))
            except Exception as error:  # The other trials are still worth having.
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                results.failures.append(f"{name}: {error!r}")
                print(f"  FAILED: {error!r}\n{trial.log_tail()}", file=sys.stderr)
        for figure, unit, value in trial.figures:
            results.add(target, figure, unit, value)
            print(f"  {figure}: {number(value)} {unit}", file=sys.stderr)
        results.seconds[name] = round(results.seconds.get(name, 0) + time.monotonic() - began, 1)
        gc.collect()
        yield


async def _attempt(workload: str, trial: Trial) -> None:
    try:
        async with asyncio.timeout(TRIAL_SECONDS):
            await WORKLOADS[workload][0](trial)
    finally:
        trial.kill()
