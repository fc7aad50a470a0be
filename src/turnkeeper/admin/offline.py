"""Getting at a state directory without being its runtime. All of this blocks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.storage.files.lock import is_running
from turnkeeper.storage.files.state_lock import (
    claim_state_dir,
    refuse_beside_openclaw,
    release_state_dir,
)
from turnkeeper.storage.format.layout import Layout


@contextmanager
def sole_use(disk: Disk, config: Config) -> Iterator[None]:
    """Raises `StateDirInUseError` under a live runtime, ours or OpenClaw's."""
    disk.attempt(partial(refuse_beside_openclaw, disk, config))
    fd = disk.attempt(partial(claim_state_dir, disk, Layout(config.state_dir)))
    try:
        yield
    finally:
        release_state_dir(disk, fd)


def has_runtime(disk: Disk, layout: Layout) -> bool:
    found = disk.read(layout.runtime_lock)
    # Testing a free lock could turn away a runtime that starts in that instant, so look first.
    if not (found and found[0].strip().isdigit() and is_running(disk, int(found[0]), None)):
        return False
    with disk.opened(layout.runtime_lock, "read") as fd:
        return not disk.try_lock(fd, shared=True)


def bare_config(state_dir: Path, environ: Mapping[str, str]) -> Config:
    """Enough to open the stores of a directory whose config is refused."""
    return Config(state_dir, state_dir / "openclaw.json", {}, environ=dict(environ))
