"""From the options of `cron add` and `cron edit` to a job's fields."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import click

from turnkeeper.cli.calling import given
from turnkeeper.config.units import Duration
from turnkeeper.transcript.entries import iso_time

Fields = dict[str, Any]

CLEARABLE = {
    "agent": (None, "agentId"),
    "session-key": (None, "sessionKey"),
    "model": ("payload", "model"),
    "thinking": ("payload", "thinking"),
    "channel": ("delivery", "channel"),
    "to": ("delivery", "to"),
    "thread-id": ("delivery", "threadId"),
    "account": ("delivery", "accountId"),
}
"""What `--clear-NAME` unsets: the part of the job, and the field."""


def _milliseconds(typed: str) -> int:
    return round(Duration.parse(typed) * 1000)


DURATION = click.types.FuncParamType(_milliseconds)
_OPTIONS = [
    click.option("--name", help="What lists call it."),
    click.option("--description"),
    click.option("--at", metavar="WHEN", help="Once: at an ISO time, or after such as 20m."),
    click.option("--every", metavar="DURATION", type=DURATION, help="Such as 10m or 1d."),
    click.option("--cron", metavar="EXPR", help="Five fields, or six with seconds first."),
    click.option("--tz", metavar="ZONE", help="For --cron, or an --at with no offset."),
    click.option("--stagger", metavar="DURATION", type=DURATION, help="Spread --cron jobs."),
    click.option("--exact", is_flag=True, help="No stagger."),
    click.option("--message", help="What the agent is asked."),
    click.option("--system-event", metavar="TEXT", help="Or what the main session is told."),
    click.option("--session", metavar="TARGET", help="main, isolated, current or session:KEY."),
    click.option("--session-key", metavar="KEY", help="The session that it is for."),
    click.option("--agent", metavar="ID"),
    click.option("--wake", type=click.Choice(["now", "next-heartbeat"])),
    click.option("--model", metavar="NAME"),
    click.option("--thinking", metavar="LEVEL"),
    click.option("--timeout-seconds", type=click.IntRange(0)),
    click.option("--delete-after-run/--keep-after-run", default=None, help="For --at."),
    click.option("--announce/--no-deliver", default=None, help="Pass replies to a channel."),
    click.option("--channel"),
    click.option("--to", metavar="PEER"),
    click.option("--thread-id", metavar="ID"),
    click.option("--account", metavar="ID"),
]


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def clearing_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for name in reversed(CLEARABLE):
        command = click.option(f"--clear-{name}", is_flag=True)(command)
    return command


def with_arguments(typed: Fields, when: str | None, text: str | None) -> Fields:
    """`cron add SCHEDULE MESSAGE`, as options. Beside a schedule option, the first is the name."""
    found = given(message=text)
    if when is not None:
        if any(typed[name] is not None for name in ("at", "every", "cron")):
            found["name"] = when
        elif when.lower().startswith("every "):
            found["every"] = DURATION(when[6:])
        else:
            found["cron" if when.startswith("@") or len(when.split()) >= 5 else "at"] = when
    for name in found:
        if typed[name] is not None:
            raise click.UsageError(f"The {name} is given twice.")
    return typed | found


def fields_of(typed: Mapping[str, Any], now_ms: int, schedule: Fields | None = None) -> Fields:
    """Only those that were typed. `--tz` or `--stagger` alone changes the present `schedule`."""
    mode = {True: "announce", False: "none", None: None}[typed["announce"]]
    delivery = given(
        mode=mode,
        channel=typed["channel"],
        to=typed["to"],
        threadId=typed["thread_id"],
        accountId=typed["account"],
    )
    fields: Fields = given(
        name=typed["name"],
        description=typed["description"],
        schedule=_schedule(typed, now_ms, schedule or {}),
        payload=_payload(typed),
        delivery=delivery or None,
        sessionTarget=typed["session"],
        sessionKey=typed["session_key"],
        agentId=typed["agent"],
        wakeMode=typed["wake"],
        deleteAfterRun=typed["delete_after_run"],
    )
    for name, (part, field) in CLEARABLE.items():
        if typed.get(f"clear_{name.replace('-', '_')}"):
            fresh = {"kind": "agentTurn"} if part == "payload" else {}
            within = fields.setdefault(part, fresh) if part else fields
            if field in within:
                raise click.UsageError(f"Give --{name} or --clear-{name}, not both.")
            within[field] = None
    return fields


def _schedule(typed: Mapping[str, Any], now_ms: int, present: Fields) -> Fields | None:
    at, every_ms, expr, zone = typed["at"], typed["every"], typed["cron"], typed["tz"]
    if len(given(at=at, every=every_ms, expr=expr)) > 1:
        raise click.UsageError("Give only one of --at, --every and --cron.")
    if typed["exact"] and typed["stagger"] is not None:
        raise click.UsageError("Give --stagger or --exact, not both.")
    tuning = given(tz=zone, staggerMs=0 if typed["exact"] else typed["stagger"])
    kept = present if present.get("kind") == "cron" else {}
    if expr is not None or (kept and tuning and at is None and every_ms is None):
        return kept | given(kind="cron", expr=expr) | tuning
    if tuning.keys() - ({"tz"} if at is not None else set()):
        raise click.UsageError("--stagger and --exact go with --cron; --tz, with --cron or --at.")
    if at is not None:
        return {"kind": "at", "at": _moment(at, zone, now_ms)}
    return None if every_ms is None else {"kind": "every", "everyMs": every_ms}


def _moment(typed: str, zone: str | None, now_ms: int) -> str:
    try:
        try:
            when = datetime.fromisoformat(typed.strip())
        except ValueError:
            return iso_time(now_ms + _milliseconds(typed.removeprefix("+")))
    except (ValueError, OverflowError):
        why = "it is a time like 2027-01-31T09:00, or a duration like 20m."
        raise click.BadParameter(why, param_hint="--at") from None
    try:
        assumed = ZoneInfo(zone) if zone else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise click.BadParameter("it is a zone like Europe/Paris.", param_hint="--tz") from None
    return when.replace(tzinfo=when.tzinfo or assumed).isoformat()


def _payload(typed: Mapping[str, Any]) -> Fields | None:
    turn = given(
        message=typed["message"],
        model=typed["model"],
        thinking=typed["thinking"],
        timeoutSeconds=typed["timeout_seconds"],
    )
    if typed["system_event"] is None:
        return {"kind": "agentTurn", **turn} if turn else None
    if turn:
        raise click.UsageError(
            "--system-event does not go with --message, --model, --thinking or --timeout-seconds."
        )
    return {"kind": "systemEvent", "text": typed["system_event"]}
