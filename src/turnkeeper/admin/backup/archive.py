"""The back-up file: a ZIP archive of a `Snapshot`, with a manifest. All of this blocks.

A back-up takes its name only when it is whole and synced. A restore checks every file against its
checksum before any of them takes its place.
"""

import os
import shutil
import stat
import zipfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import BinaryIO

import msgspec

from turnkeeper.admin.backup.snapshot import MovedOnError, Snapshot, Source
from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import InvalidRequestError, StorageError, UnavailableError
from turnkeeper.jsontext import well_formed

MANIFEST = "turnkeeper-backup.json"
FORMAT = 1

_FILES_AT_ONCE = 32
_ATTEMPTS = 10
_CHUNK_BYTES = 1024 * 1024
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, msgspec.DecodeError)

OnProgress = Callable[[int, int], None]
"""Is told how many files are done, and how many there are."""


class Backup(msgspec.Struct, frozen=True, rename="camel"):
    """What a back-up holds."""

    taken_at: int
    """When it began. It has everything that was acknowledged before then."""
    sessions: int
    files: int
    left_out: list[str]
    """Links, special files, and the settings and workspaces that are outside the directory."""


class _File(msgspec.Struct, frozen=True, array_like=True):
    name: str
    modified_ns: int
    """Maintenance counts a file's age from this."""
    is_executable: bool


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class _Manifest(_Versioned, frozen=True):
    backup: Backup
    files: list[_File]


def back_up(config: Config, target: Path, on_progress: OnProgress = lambda *_: None) -> Backup:
    """Write the state directory to `target`, which may be an earlier back-up but no other file."""
    disk, target = Disk(), target.resolve()
    if config.storage.url:
        raise InvalidRequestError("The sessions are in PostgreSQL. Back them up with pg_dump.")
    if not any((config.state_dir / name).is_dir() for name in ("agents", "turnkeeper")):
        raise InvalidRequestError(f"There is nothing to back up in {config.state_dir}.")
    if target.is_relative_to(config.state_dir.resolve()):
        raise InvalidRequestError("Put the back-up outside the state directory.")
    if not target.parent.is_dir():
        raise InvalidRequestError(f"There is no folder {target.parent}.")
    if target.exists() and not _is_a_backup(target):
        raise InvalidRequestError(f"{target} exists, and is not a back-up. Choose another name.")
    for _ in range(_ATTEMPTS):
        with suppress(MovedOnError):
            return disk.attempt(partial(_write, config, disk, target, on_progress))
    raise UnavailableError("Sessions kept being erased during the back-up. Try again.")


def restore(source: Path, state_dir: Path, on_progress: OnProgress = lambda *_: None) -> Backup:
    """Unpack a back-up into `state_dir`, which must be empty or absent."""
    disk = Disk()
    if state_dir.exists() and not (state_dir.is_dir() and not disk.names(str(state_dir))):
        raise InvalidRequestError(f"{state_dir} is not an empty folder. Restore into a new one.")
    try:
        return disk.attempt(partial(_unpack, source, disk, state_dir, on_progress))
    except _DAMAGE as error:
        raise StorageError(
            f"{source} is damaged, or is not a Turnkeeper back-up: {error}. Nothing was restored."
        ) from None


def _is_a_backup(path: Path) -> bool:
    with suppress(OSError, *_DAMAGE), zipfile.ZipFile(path) as archive:
        return MANIFEST in archive.namelist()
    return False


def _write(config: Config, disk: Disk, target: Path, on_progress: OnProgress) -> Backup:
    taken_at, files = Clock().now_ms(), list[_File]()
    with TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        snapshot, draft = Snapshot(config, disk, Path(scratch)), Path(scratch, "draft")
        left_out = [*map(well_formed, snapshot.left_out), *_outside(config)]
        draft.touch(0o600)
        with draft.open("wb") as output:
            with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                for done, name in enumerate(snapshot.names, 1):
                    if name != well_formed(name):  # ZIP has names in UTF-8 only.
                        left_out.append(well_formed(name))
                    elif source := snapshot.open(name):
                        files.append(_add(archive, name, source))
                    on_progress(done, len(snapshot.names))
                backup = Backup(taken_at, snapshot.sessions, len(files), left_out)
                archive.writestr(MANIFEST, msgspec.json.encode(_Manifest(FORMAT, backup, files)))
            output.flush()
            disk.sync(output.fileno(), str(draft))
        draft.rename(target)
    disk.sync_folder(str(target.parent))
    return backup


def _add(archive: zipfile.ZipFile, name: str, source: Source) -> _File:
    with source.file as file, archive.open(f"state/{name}", "w", force_zip64=True) as member:
        for start in range(0, source.size, _CHUNK_BYTES):
            member.write(file.read(min(_CHUNK_BYTES, source.size - start)))
        found = os.fstat(file.fileno())
    return _File(name, found.st_mtime_ns, bool(found.st_mode & stat.S_IXUSR))


def _outside(config: Config) -> list[str]:
    paths = {config.path, *(agent.workspace for agent in config.agents.values())}
    return sorted(str(p) for p in paths if p.exists() and not p.is_relative_to(config.state_dir))


def _unpack(source: Path, disk: Disk, state_dir: Path, on_progress: OnProgress) -> Backup:
    with zipfile.ZipFile(source) as archive:
        text = archive.read(MANIFEST)
        if msgspec.json.decode(text, type=_Versioned).format > FORMAT:
            raise StorageError(f"{source} was written by a newer Turnkeeper. Upgrade this one.")
        manifest = msgspec.json.decode(text, type=_Manifest)
        disk.make_folder(str(state_dir))
        with TemporaryDirectory(prefix=".restoring.", dir=state_dir) as scratch:
            for start in range(0, len(manifest.files), _FILES_AT_ONCE):
                batch = manifest.files[start : start + _FILES_AT_ONCE]
                _extract_durably(archive, batch, disk, Path(scratch))
                on_progress(start + len(batch), len(manifest.files))
            for folder, _, _ in os.walk(scratch):
                disk.sync_folder(folder)
            for name in disk.names(scratch):
                disk.rename(f"{scratch}/{name}", f"{state_dir}/{name}")
    disk.sync_folder(str(state_dir))
    return manifest.backup


def _extract_durably(
    archive: zipfile.ZipFile, files: list[_File], disk: Disk, folder: Path
) -> None:
    """Syncs that run together share the disk's flushes, which take most of a restore's time."""
    with ExitStack() as opened, ThreadPoolExecutor(len(files)) as threads:
        outputs = [_extract(archive, file, disk, folder, opened) for file in files]
        for sync in [threads.submit(disk.sync, each.fileno(), each.name) for each in outputs]:
            sync.result()


def _extract(
    archive: zipfile.ZipFile, file: _File, disk: Disk, folder: Path, opened: ExitStack
) -> BinaryIO:
    """Write one file, and return it. `opened` closes it."""
    name = PurePosixPath(file.name)
    if name.is_absolute() or ".." in name.parts or "\0" in file.name:
        raise zipfile.BadZipFile(f"it has a file named {file.name!r}")
    disk.make_folder(str((path := folder / name).parent))
    path.touch(0o700 if file.is_executable else 0o600, exist_ok=False)
    output = opened.enter_context(path.open("wb"))
    with archive.open(f"state/{file.name}") as member:
        shutil.copyfileobj(member, output, _CHUNK_BYTES)
    output.flush()
    os.utime(path, ns=(file.modified_ns, file.modified_ns))
    return output
