"""Jobs and their runs, for people to read."""

from collections.abc import Sequence

from turnkeeper.cli.jobs import Fields
from turnkeeper.cli.tables import duration, moment, print_facts, print_table, relative
from turnkeeper.cli.terminal import say


def with_status(job: Fields) -> Fields:
    state = job["state"]
    status = "running" if state.get("runningAtMs") else state.get("lastRunStatus", "idle")
    return job | {"status": status if job["enabled"] else "disabled"}


def print_jobs(jobs: Sequence[Fields], now_ms: int) -> None:
    if not jobs:
        say("No jobs.")
        return
    print_table(
        ["ID", "Schedule", "Next", "Last", "Status", "Name"],
        (
            (
                job["id"],
                _schedule(job["schedule"]),
                relative(job["state"].get("nextRunAtMs"), now_ms),
                relative(job["state"].get("lastRunAtMs"), now_ms),
                job["status"],
                job["name"],
            )
            for job in map(with_status, jobs)
        ),
    )


def print_job(job: Fields) -> None:
    state, payload = job["state"], job["payload"]
    print_facts(
        {
            "ID": job["id"],
            "Name": job["name"],
            "Description": job.get("description"),
            "Status": with_status(job)["status"],
            "Schedule": _schedule(job["schedule"]),
            "Next run": moment(state.get("nextRunAtMs")),
            "Last run": moment(state.get("lastRunAtMs")),
            "Last error": state.get("lastError"),
            "Agent": job.get("agentId"),
            "Session": job["sessionTarget"],
            "Message": payload.get("message"),
            "Event": payload.get("text"),
            "Model": payload.get("model"),
            "Delivery": " ".join(map(str, job.get("delivery", {}).values())) or None,
        }
    )


def print_runs(runs: Sequence[Fields]) -> None:
    if not runs:
        say("No runs.")
        return
    print_table(
        ["Started", "Job", "Status", "Took", "Result"],
        (
            (
                moment(run.get("runAtMs")),
                run.get("jobName", run["jobId"]),
                run["status"],
                f"{run.get('durationMs', 0) / 1000:.1f}s",
                run.get("error") or run.get("summary"),
            )
            for run in runs
        ),
    )


def _schedule(schedule: Fields) -> str:
    if schedule["kind"] == "at":
        return f"at {schedule['at']}"
    if schedule["kind"] == "every":
        return f"every {duration(schedule['everyMs'])}"
    return f"{schedule['expr']} {schedule.get('tz', '')}"
