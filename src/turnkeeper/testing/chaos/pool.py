"""Trials on every core."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from turnkeeper.testing.chaos.trial import Report

T = TypeVar("T")

_TRIALS_A_CHUNK = 5


def run_all(
    run: Callable[[T], Report], trials: Sequence[T], jobs: int | None = None
) -> Iterator[Report]:
    """The reports in order, without their traces."""
    jobs = min(jobs or _cores(), len(trials) // _TRIALS_A_CHUNK)
    if jobs <= 1:
        yield from map(partial(_without_trace, run), trials)
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _follow_parent)
    try:
        yield from pool.map(partial(_without_trace, run), trials, chunksize=_TRIALS_A_CHUNK)
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """A worker leaves Ctrl-C to its parent, and ends with it however that ends."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


def _without_trace(run: Callable[[T], Report], trial: T) -> Report:
    return replace(run(trial), trace=[])


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
