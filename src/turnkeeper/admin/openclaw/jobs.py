"""Bringing OpenClaw's cron jobs over, disabled."""

from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.admin.openclaw.database import UNREADABLE, open_snapshot
from turnkeeper.admin.openclaw.report import Imported
from turnkeeper.admin.openclaw.source import Source
from turnkeeper.config.files import read_json5
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError, InvalidRequestError
from turnkeeper.runtime.background.cron.editing import new_job, validated
from turnkeeper.runtime.background.cron.jobs import AgentTurn, Delivery, NewJob, SystemEvent
from turnkeeper.runtime.background.cron.ledger import Change, Ledger, Record
from turnkeeper.storage.files.storage import FileStorage

_BOOKKEEPING = {"id", "jobId", "createdAtMs", "updatedAtMs", "state", "scheduledToolPolicy"}
_PARTS = {
    "payload": {"kind", *AgentTurn.__struct_encode_fields__, *SystemEvent.__struct_encode_fields__},
    "delivery": set(Delivery.__struct_encode_fields__),
}
_BUILT_IN = ("heartbeat:", "skill-collection-review:", "memory-core:")
"""How the `declarationKey` begins of a job that OpenClaw made for itself."""
_OBJECT = msgspec.json.Decoder(dict[str, Any])


class FoundJobs(NamedTuple):
    jobs: dict[str, dict[str, Any]]
    """The user's, by id, as OpenClaw wrote them."""
    checklists: dict[str, str]
    """By agent. OpenClaw 2026.9 keeps `HEARTBEAT.md` as the scratch text of a job."""


class _JobsFile(msgspec.Struct):
    jobs: list[dict[str, Any]] = []


def find_jobs(source: Source, disk: Disk, report: Imported) -> FoundJobs:
    """Blocks. What cannot be read, and OpenClaw's own jobs, are named in `report`."""
    found = FoundJobs({}, {})
    try:
        jobs, scratch = _read_jobs(source, disk)
    except (ConfigError, *UNREADABLE) as error:
        report.problems.append(f"The cron jobs could not be read: {error}")
        return found
    for job_id, job in jobs.items():
        declared = str(job.get("declarationKey"))
        if not declared.startswith(_BUILT_IN):
            found.jobs[job_id] = job | ({"scratch": scratch[job_id]} if job_id in scratch else {})
        elif not declared.startswith("heartbeat:"):
            report.not_running.setdefault("built-in jobs", []).append(str(job.get("name")))
        elif job_id in scratch:
            found.checklists[declared.removeprefix("heartbeat:")] = scratch[job_id]
    return found


async def import_jobs(
    storage: FileStorage, jobs: dict[str, dict[str, Any]], report: Imported
) -> None:
    """Store the jobs, and name what was left out. One whose id is here already stays as it is."""
    config, clock = storage.config, storage.clock
    ledger = Ledger(storage, config.cron.run_log.keep_lines, lambda _: None)
    for job_id, fields in jobs.items():
        name = f"Cron job {fields.get('name', job_id)!r}"
        known, dropped = _known_part(fields)
        try:
            new = replace(validated(known, NewJob), enabled=False)
            job = new_job(new, job_id, config, clock.now_ms(), clock.zone)
        except InvalidRequestError as error:
            report.problems.append(f"{name} is left out: {error}")
            continue
        if await ledger.add(Change(Record(job))):
            report.cron_jobs += 1
            if dropped:
                report.problems.append(f"{name} came without: {', '.join(dropped)}.")


def _known_part(fields: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The fields that a job has here, and the names of the others."""
    known = {name: fields[name] for name in NewJob.__struct_encode_fields__ if name in fields}
    dropped = [name for name in fields if name not in known and name not in _BOOKKEEPING]
    for part, names in _PARTS.items():
        if isinstance(inner := known.get(part), dict):
            known[part] = {name: value for name, value in inner.items() if name in names}
            # OpenClaw writes `toolsAllow: ["*"]` into every job, and it restricts nothing.
            dropped += [f"{part}.{n}" for n in inner if n not in names and inner[n] != ["*"]]
    return known, dropped


def _read_jobs(source: Source, disk: Disk) -> tuple[dict[str, dict[str, Any]], dict[str, str]]:
    """The jobs and their scratch texts, by id."""
    if source.shared_database.exists():
        with open_snapshot(disk, source.shared_database) as snapshot:
            rows = snapshot.select("lower(job_id), job_json", "cron_jobs")
            written = "WHERE content IS NOT NULL"
            scratch = dict(snapshot.select("lower(job_id), content", "cron_job_scratch", written))
        if rows:
            return {id_: jsontext.decode(job.encode(), _OBJECT) for id_, job in rows}, scratch
    if (file := source.path / "cron/jobs.json").exists():  # Where earlier releases kept them.
        listed = msgspec.convert(read_json5(file), _JobsFile).jobs
        return {str(job.get("id") or job.get("jobId")).lower(): job for job in listed}, {}
    return {}, {}
