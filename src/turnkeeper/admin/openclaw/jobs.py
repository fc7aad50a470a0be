"""Bringing OpenClaw's cron jobs over, disabled."""

import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.config.files import read_json5
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError, InvalidRequestError, StorageError
from turnkeeper.runtime.background.cron.editing import new_job, validated
from turnkeeper.runtime.background.cron.jobs import AgentTurn, Delivery, NewJob, SystemEvent
from turnkeeper.runtime.background.cron.ledger import Change, Ledger, Record
from turnkeeper.storage.files.storage import FileStorage

_ATTEMPTS = 20
_BOOKKEEPING = {"id", "jobId", "createdAtMs", "updatedAtMs", "state"}
_PARTS = {
    "payload": {"kind", *AgentTurn.__struct_encode_fields__, *SystemEvent.__struct_encode_fields__},
    "delivery": set(Delivery.__struct_encode_fields__),
}
_OBJECT = msgspec.json.Decoder(dict[str, Any])


async def import_jobs(storage: FileStorage, source: Path) -> tuple[int, list[str]]:
    """How many jobs were added, and what was left out. One whose id is here already stays."""
    config, clock = storage.config, storage.clock
    try:
        found = await storage.disk.run(partial(_read_jobs, storage.disk, source))
    except (StorageError, ConfigError, msgspec.MsgspecError) as error:
        return 0, [f"The cron jobs could not be read: {error}"]
    ledger, count, problems = Ledger(storage, config.cron.run_log.keep_lines, lambda _: None), 0, []
    for job_id, fields in found.items():
        name = f"Cron job {fields.get('name', job_id)!r}"
        known, dropped = _known_part(fields)
        try:
            new = replace(validated(known, NewJob), enabled=False)
            job = new_job(new, job_id, config, clock.now_ms(), clock.zone)
        except InvalidRequestError as error:
            problems.append(f"{name} is left out: {error}")
            continue
        if await ledger.add(Change(Record(job))):
            count += 1
            problems += [f"{name} came without: {', '.join(dropped)}."] if dropped else []
    return count, problems


def _known_part(fields: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    known = {name: fields[name] for name in NewJob.__struct_encode_fields__ if name in fields}
    dropped = [name for name in fields if name not in known and name not in _BOOKKEEPING]
    for part, names in _PARTS.items():
        if isinstance(inner := known.get(part), dict):
            known[part] = {name: value for name, value in inner.items() if name in names}
            dropped += [f"{part}.{name}" for name in inner if name not in names]
    return known, dropped


def _read_jobs(disk: Disk, source: Path) -> dict[str, dict[str, Any]]:
    if (database := source / "state/openclaw.sqlite").exists():
        jobs = {job_id: jsontext.decode(job, _OBJECT) for job_id, job in _query(disk, database)}
        if jobs:
            return jobs
    if (file := source / "cron/jobs.json").exists():  # Where earlier versions kept them.
        listed = msgspec.convert(read_json5(file), _JobsFile).jobs
        return {str(job.get("id") or job.get("jobId")).lower(): job for job in listed}
    return {}


class _JobsFile(msgspec.Struct):
    jobs: list[dict[str, Any]] = []


def _query(disk: Disk, database: Path) -> list[tuple[str, bytes]]:
    """On a copy: even a reader writes to the shared-memory file beside a live database."""
    files = [database, database.with_name(f"{database.name}-wal")]
    for _ in range(_ATTEMPTS):
        with tempfile.TemporaryDirectory() as folder:
            before = disk.stamp(str(database))
            for file in files:
                with suppress(FileNotFoundError):
                    shutil.copyfile(file, f"{folder}/{file.name}")
            # A log that only grew is still consistent with a database that did not change.
            if disk.stamp(str(database)) != before:
                continue
            with closing(sqlite3.connect(f"{folder}/{database.name}")) as copy:
                if not copy.execute("PRAGMA table_info(cron_jobs)").fetchall():
                    return []
                query = "SELECT lower(job_id), CAST(job_json AS BLOB) FROM cron_jobs"
                return copy.execute(query).fetchall()
    raise StorageError(f"{database} kept changing. Import again in a quiet moment.")
