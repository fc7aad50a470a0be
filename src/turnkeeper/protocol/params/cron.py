"""Params of `cron.*` that name one job. The others are the scheduler's own types."""

from typing import Literal

from turnkeeper.protocol.params import Name, Params
from turnkeeper.runtime.background.cron.jobs import JobPatch


class OfJob(Params, frozen=True, kw_only=True):
    id: Name | None = None
    job_id: Name | None = None

    def __post_init__(self) -> None:
        if not self.job:
            raise ValueError("must have required property 'id'")

    @property
    def job(self) -> str:
        return self.id or self.job_id or ""


class Update(OfJob, frozen=True, kw_only=True):
    patch: JobPatch


class RunNow(OfJob, frozen=True, kw_only=True):
    mode: Literal["force", "due"] = "force"
