"""Whether a runtime may use a state directory. All of this blocks.

A directory has one runtime. It has none while OpenClaw's gateway uses it, and none if OpenClaw
keeps its sessions in SQLite.
"""

import hashlib
import os
import sqlite3
from collections.abc import Mapping
from contextlib import closing, suppress

import msgspec

from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError, StateDirInUseError
from turnkeeper.storage.files.lock import is_running
from turnkeeper.storage.format.layout import Layout


class _GatewayLock(msgspec.Struct, rename="camel"):
    pid: int
    start_time: int | None = None


def claim_state_dir(disk: Disk, layout: Layout) -> int:
    """Lock the directory until `release_state_dir` gets the result, or the process ends."""
    disk.make_folder(layout.own)
    fd = disk.open(layout.runtime_lock, "append-or-create")
    try:
        if not disk.try_lock(fd):
            pid = disk.read_at(fd, 0, 20).decode(errors="replace").strip()
            raise StateDirInUseError(
                f"Another Turnkeeper runtime (process {pid or 'unknown'}) is already using "
                f"{layout.state_dir}. Stop it, or choose another state directory. If both are "
                "workers of one web server, run one worker, or give them all a PostgreSQL database."
            )
        disk.truncate(fd, 0)
        disk.write(fd, b"%d\n" % disk.pid)
    except BaseException:
        disk.close(fd)
        raise
    return fd


def release_state_dir(disk: Disk, fd: int) -> None:
    """Closing alone would leave the lock to a child that was forked a moment ago."""
    with suppress(OSError):
        disk.unlock(fd)
    disk.close(fd)


def refuse_beside_openclaw(disk: Disk, config: Config) -> None:
    """OpenClaw takes no lock on `sessions.json`, and removes other programs' transcript locks."""
    folders = {_temporary_folder(config.environ), "/tmp"}
    for config_path in {str(config.path), f"{config.state_dir}/openclaw.json"}:
        digest = hashlib.sha256(os.fsencode(config_path)).hexdigest()[:8]
        for folder in folders:
            try:
                found = disk.read(f"{folder}/openclaw-{os.getuid()}/gateway.{digest}.lock")
                lock = msgspec.json.decode(found[0], type=_GatewayLock) if found else None
            except (msgspec.DecodeError, OSError):
                continue
            if lock and is_running(disk, lock.pid, lock.start_time):
                raise StateDirInUseError(
                    f"OpenClaw's gateway (process {lock.pid}) is using {config.state_dir}. "
                    "Stop it, or try Turnkeeper on a copy: turnkeeper import DIR."
                )


def refuse_openclaw_databases(disk: Disk, layout: Layout) -> None:
    """Raises `ConfigError` on a directory of OpenClaw 2026.9, whose sessions would seem gone."""
    for agent_id in disk.names(layout.agents):
        if holds_sessions(disk, path := layout.openclaw_database(agent_id)):
            raise ConfigError(
                f"OpenClaw keeps the sessions of {layout.state_dir} in SQLite ({path}), which "
                "Turnkeeper does not run on. Copy them to a new directory: turnkeeper import "
                f"{layout.state_dir} --state-dir NEW_DIR"
            )


def holds_sessions(disk: Disk, path: str) -> bool:
    """Whether an agent's database is of an OpenClaw that keeps sessions there. 2026.7 does not.

    One that cannot be read may hold them, so it counts.
    """
    if not disk.stamp(path):
        return False
    try:
        with closing(disk.connect(path, read_only=True)) as database:
            return bool(database.execute("PRAGMA table_info(transcript_events)").fetchall())
    except sqlite3.Error:
        return True


def _temporary_folder(environ: Mapping[str, str]) -> str:
    """The one that Node.js picks."""
    return (environ.get("TMPDIR") or environ.get("TMP") or environ.get("TEMP") or "/tmp").rstrip(
        "/"
    )
