"""Questions about jobs and their runs, and the answers. Encoded, these are OpenClaw's shapes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

import msgspec

from turnkeeper.runtime.background.cron.jobs import DeliveryStatus, Job, RunStatus, Shape

Offset = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Limit = Annotated[int, msgspec.Meta(ge=1, le=200)]
Words = Annotated[str, msgspec.Meta(max_length=1000)]


class JobQuery(Shape, frozen=True, kw_only=True):
    """Which jobs `Cron.list` gives, in what order, and which page of them."""

    include_disabled: bool = False
    enabled: Literal["all", "enabled", "disabled"] | None = None
    """Overrides `include_disabled`."""
    query: Words = ""
    """A part of the id, name or description, in any case."""
    agent_id: str | None = None
    schedule_kind: Literal["all", "at", "every", "cron", "on-exit"] = "all"
    last_run_status: Literal["all", "ok", "error", "skipped", "unknown"] = "all"
    sort_by: Literal["nextRunAtMs", "updatedAtMs", "name"] = "nextRunAtMs"
    sort_dir: Literal["asc", "desc"] = "asc"
    offset: Offset = 0
    limit: Limit | None = None
    compact: bool = False
    """Accepted and unused."""

    def select(self, jobs: Iterable[Job], default_agent_id: str) -> list[Job]:
        """Those that match, in order, on all pages."""
        wanted = self.enabled or ("all" if self.include_disabled else "enabled")
        matching = [
            job
            for job in jobs
            if wanted in ("all", "enabled" if job.enabled else "disabled")
            and self.schedule_kind in ("all", job.schedule.__struct_config__.tag)
            and self.last_run_status in ("all", job.last_run_status or "unknown")
            and (self.agent_id or "").lower() in ("", job.agent_id or default_agent_id)
            and self.query.casefold() in f"{job.id}\n{job.name}\n{job.description or ''}".casefold()
        ]
        return sorted(matching, key=self._rank, reverse=self.sort_dir == "desc")

    def _rank(self, job: Job) -> tuple[float, str, str]:
        times = {"nextRunAtMs": job.next_run_at_ms, "updatedAtMs": job.updated_at_ms}
        return times.get(self.sort_by) or float("inf"), job.name.casefold(), job.id


class RunQuery(Shape, frozen=True, kw_only=True):
    """With no job's id, or with `scope="all"`, the runs of every job."""

    id: str | None = None
    job_id: str | None = None
    """Another name of `id`."""
    scope: Literal["job", "all"] | None = None
    run_id: str | None = None
    status: Literal["all", "ok", "error", "skipped"] = "all"
    statuses: frozenset[RunStatus] = frozenset()
    delivery_status: DeliveryStatus | None = None
    delivery_statuses: frozenset[DeliveryStatus] = frozenset()
    query: Words = ""
    """A part of the job's name, the summary or the error, in any case."""
    sort_dir: Literal["asc", "desc"] = "desc"
    offset: Offset = 0
    limit: Limit = 50


class RunUsage(msgspec.Struct, frozen=True):
    input_tokens: int
    output_tokens: int
    total_tokens: int


class Destination(msgspec.Struct, frozen=True):
    channel: str
    to: str | None
    source: Literal["explicit", "last"]


class DeliveryTrace(msgspec.Struct, frozen=True, rename="camel"):
    intended: Destination
    fallback_used: bool = False
    delivered: bool = False
    """The log is written before any adapter has had the reply."""


class CronEvent(Shape, frozen=True, kw_only=True):
    """Something happened to a job. The run log is the `finished` ones, without their `job`."""

    job_id: str
    action: Literal["added", "updated", "removed", "started", "finished"]
    ts: int
    job: Job | None = None
    job_name: str | None = None
    next_run_at_ms: int | None = None
    run_id: str | None = None
    run_at_ms: int | None = None
    duration_ms: int | None = None
    status: RunStatus | None = None
    summary: str | None = None
    """The start of the reply."""
    error: str | None = None
    session_key: str | None = None
    session_id: str | None = None
    provider: str | None = None
    model: str | None = None
    usage: RunUsage | None = None
    delivery_status: DeliveryStatus | None = None
    delivery_error: str | None = None
    delivery: DeliveryTrace | None = None


class Page(msgspec.Struct, frozen=True, rename="camel"):
    total: int
    offset: int
    limit: int
    has_more: bool
    next_offset: int | None


def paging(total: int, offset: int, limit: int) -> tuple[int, int, int, bool, int | None]:
    """The fields of a `Page`."""
    has_more = offset + limit < total
    return total, offset, limit, has_more, offset + limit if has_more else None


class DeliveryPreview(msgspec.Struct, frozen=True):
    label: str
    detail: str


class JobPage(Page, frozen=True):
    """One page of jobs."""

    jobs: Sequence[Job]
    delivery_previews: Mapping[str, DeliveryPreview]
    """By job id: where a reply would go now."""


class RunPage(Page, frozen=True):
    """One page of the run log."""

    entries: Sequence[CronEvent]


class Removal(Shape, frozen=True):
    """Says that a job was removed."""

    ok: bool
    removed: bool


class Launch(Shape, frozen=True):
    """Either `enqueued` with a `run_id`, or not `ran`, with a `reason`."""

    ok: bool
    enqueued: bool | None = None
    run_id: str | None = None
    ran: bool | None = None
    reason: Literal["not-due", "already-running"] | None = None


class CronStatus(msgspec.Struct, frozen=True, rename="camel"):
    """How many jobs there are, where they are stored, and when the next is due."""

    enabled: bool
    store_path: str
    storage: str
    sqlite_path: str
    jobs: int
    next_wake_at_ms: int | None
