"""When a job is due. Times are epoch milliseconds."""

import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo

import msgspec
from msgspec.structs import replace

from turnkeeper.errors import InvalidRequestError

MAX_EXPRESSION_CHARS = 500
MAX_SPAN_MS = 100 * 365 * 24 * 3600 * 1000

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Kind(
    msgspec.Struct,
    frozen=True,
    tag_field="kind",
    rename="camel",
    omit_defaults=True,
    forbid_unknown_fields=True,
):
    """One of several shapes, told apart by `kind`."""


class At(Kind, frozen=True, tag="at"):
    """A schedule that is due once."""

    at: str
    """An ISO 8601 time. With no offset it is UTC."""

    @property
    def at_ms(self) -> int:
        """`at` in milliseconds since the epoch. Raises `InvalidRequestError` if it is no time."""
        try:
            moment = datetime.fromisoformat(self.at.strip())
        except ValueError:
            example = "2027-01-31T09:00:00+01:00"
            raise InvalidRequestError(f"{self.at[:80]!r} is not a time like {example}.") from None
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)


class Every(Kind, frozen=True, tag="every"):
    """A schedule that is due at a fixed interval, in milliseconds."""

    every_ms: int
    anchor_ms: int | None = None
    """Where the intervals are counted from; by default, when the schedule was set."""


class Expression(Kind, frozen=True, tag="cron"):
    """A schedule that follows a cron expression."""

    expr: str
    """Five fields, or six with seconds first."""
    tz: str | None = None
    """An IANA name; by default, the host's zone."""
    stagger_ms: int | None = None
    """Each job is late by its own fixed part of this, so that they do not all start at once."""


Schedule = At | Every | Expression


def checked(schedule: Schedule, now_ms: int) -> Schedule:
    """`schedule` as it is stored. Raises `InvalidRequestError` if it makes no sense."""
    match schedule:
        case Every(every_ms, anchor_ms):
            _check_span("everyMs", every_ms, 1)
            _check_span("anchorMs", anchor_ms or 0, 0, now_ms + MAX_SPAN_MS)
            return replace(schedule, anchor_ms=now_ms if anchor_ms is None else anchor_ms)
        case Expression():
            _check_span("staggerMs", schedule.stagger_ms or 0, 0)
    if next_due(schedule, now_ms, UTC) is None and isinstance(schedule, Expression):
        raise InvalidRequestError(f"The cron expression {schedule.expr!r} matches no date.")
    return schedule


def next_due(schedule: Schedule, after_ms: int, zone: tzinfo | None, seed: str = "") -> int | None:
    """The first due time later than `after_ms`. `zone` is the default; `None` is the host's."""
    match schedule:
        case At():
            return schedule.at_ms if schedule.at_ms > after_ms else None
        case Every(every_ms, anchor_ms):
            passed = max((after_ms - (anchor_ms or 0)) // every_ms + 1, 0)
            return (anchor_ms or 0) + passed * every_ms
        case Expression(expr, tz, stagger_ms):
            delay = zlib.crc32(seed.encode()) % (stagger_ms or 1)
            times = _times(expr, after_ms - delay, _zone(tz) if tz else zone or _HostZone())
            # In an hour that the clocks repeat, the first few can be in the past.
            return next((time + delay for time in times if time + delay > after_ms), None)


def _times(expr: str, after_ms: int, zone: tzinfo) -> Iterator[int]:
    from cronsim import CronSim, CronSimError  # Most runtimes have no such job.

    if len(expr) > MAX_EXPRESSION_CHARS:
        raise InvalidRequestError(
            f"A cron expression has at most {MAX_EXPRESSION_CHARS} characters."
        )
    fields = _NICKNAMES.get(expr.strip().lower(), expr).replace("?", "*").split()
    # Only five fields get cron's care for skipped and repeated hours, so a fixed second is ours.
    second = 0
    if len(fields) == 6 and fields[0].isdecimal() and int(fields[0]) < 60:
        second = int(fields.pop(0))
    start = datetime.fromtimestamp(after_ms // 1000 - second, zone)
    try:
        for moment in CronSim(" ".join(fields), start):
            yield (round(moment.timestamp()) + second) * 1000
    except CronSimError as error:
        raise InvalidRequestError(f"The cron expression {expr!r} is wrong: {error}.") from None


def _zone(name: str) -> tzinfo:
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(name.strip())
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidRequestError(f"{name[:80]!r} is not a time zone like Europe/Paris.") from None


class _HostZone(tzinfo):
    """The host's rules, which the standard library applies only to naive times."""

    def utcoffset(self, moment: datetime | None) -> timedelta | None:
        return moment.replace(tzinfo=None).astimezone().utcoffset() if moment else None

    def fromutc(self, moment: datetime) -> datetime:
        return datetime.fromtimestamp(moment.replace(tzinfo=UTC).timestamp()).replace(tzinfo=self)

    def dst(self, moment: datetime | None) -> None:
        return None

    def tzname(self, moment: datetime | None) -> None:
        return None


def _check_span(name: str, value: int, least: int, most: int = MAX_SPAN_MS) -> None:
    if not least <= value <= most:
        raise InvalidRequestError(f"{name} is from {least} to {most}, not {value}.")
