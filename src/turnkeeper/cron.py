"""The types that `runtime.cron` takes and gives."""

from turnkeeper.runtime.background.cron.jobs import (
    AgentTurn,
    Delivery,
    DeliveryPatch,
    Job,
    JobPatch,
    NewJob,
    PayloadPatch,
    SystemEvent,
)
from turnkeeper.runtime.background.cron.reports import CronEvent, JobQuery, RunQuery
from turnkeeper.runtime.background.cron.schedule import At, Every, Expression

__all__ = [
    "AgentTurn",
    "At",
    "CronEvent",
    "Delivery",
    "DeliveryPatch",
    "Every",
    "Expression",
    "Job",
    "JobPatch",
    "JobQuery",
    "NewJob",
    "PayloadPatch",
    "RunQuery",
    "SystemEvent",
]
