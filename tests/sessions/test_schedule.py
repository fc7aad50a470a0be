import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeeper.errors import InvalidRequestError
from turnkeeper.runtime.background.cron.schedule import At, Every, Expression, checked, next_due

NEW_YORK = "America/New_York"


def ms(iso):
    return round(datetime.fromisoformat(iso).timestamp() * 1000)


def times(schedule, start, count, zone=UTC):
    found, after = [], ms(start)
    for _ in range(count):
        after = next_due(schedule, after, zone)
        found.append(f"{datetime.fromtimestamp(after / 1000, ZoneInfo(NEW_YORK)):%d %H:%M %Z}")
    return found


@pytest.fixture(params=["named", "the clock's", "the host's"])
def in_new_york(request, monkeypatch):
    tz = NEW_YORK if request.param == "named" else None
    zone = {"named": UTC, "the clock's": ZoneInfo(NEW_YORK), "the host's": None}[request.param]
    with monkeypatch.context() as patch:
        patch.setenv("TZ", NEW_YORK if zone is None else "Asia/Tokyo")
        time.tzset()
        yield lambda expr, start, count: times(Expression(expr, tz), start, count, zone)
    time.tzset()


@pytest.mark.parametrize("seconds", ["", "0 ", "15 "])
def test_a_daily_job_runs_once_when_its_hour_is_skipped_or_repeated(in_new_york, seconds):
    spring = in_new_york(f"{seconds}30 2 * * *", "2027-03-13T00:00-05:00", 3)
    assert spring == ["13 02:30 EST", "14 03:00 EDT", "15 02:30 EDT"]
    autumn = in_new_york(f"{seconds}30 1 * * *", "2027-11-07T00:00-04:00", 2)
    assert autumn == ["07 01:30 EDT", "08 01:30 EST"]
    assert in_new_york(f"{seconds}30 1 * * *", "2027-11-07T01:10-05:00", 1) == ["08 01:30 EST"]


def test_an_hourly_job_runs_every_real_hour(in_new_york):
    autumn = in_new_york("0 * * * *", "2027-11-07T00:30-04:00", 3)
    assert autumn == ["07 01:00 EDT", "07 01:00 EST", "07 02:00 EST"]
    assert in_new_york("@hourly", "2027-03-14T00:30-05:00", 2) == ["14 01:00 EST", "14 03:00 EDT"]


@given(
    st.sampled_from(["*/7 * * * *", "30 1,2 * * *", "*/20 * * * * *", "59 0 2 * * 0"]),
    st.sampled_from(["2027-03-14T07:00Z", "2027-11-07T06:00Z"]),
    st.integers(-7_200_000, 7_200_000),
    st.sampled_from([None, 300_000]),
)
def test_the_next_time_is_always_ahead_and_the_same_until_it_comes(expr, change, offset, stagger):
    schedule, now = Expression(expr, NEW_YORK, stagger), ms(change) + offset
    due = next_due(schedule, now, UTC, "job")
    assert due > now
    assert next_due(schedule, due, UTC, "job") > due
    assert next_due(schedule, (now + due) // 2, UTC, "job") == due


def test_intervals_count_from_their_anchor():
    schedule = checked(Every(1000), 250)
    assert [next_due(schedule, now, UTC) for now in (250, 1249, 1250, 9999)] == [
        1250,
        1250,
        2250,
        10250,
    ]
    assert next_due(Every(1000, anchor_ms=5000), 0, UTC) == 5000


def test_a_time_with_no_offset_is_utc_and_comes_once():
    due = next_due(At("2027-01-02T13:00"), 0, ZoneInfo(NEW_YORK))
    assert due == ms("2027-01-02T13:00Z")
    assert next_due(At("2027-01-02T14:00+01:00"), due, UTC) is None


def test_a_stagger_spreads_jobs_over_its_window():
    schedule = Expression("0 9 * * *", stagger_ms=60_000)
    delays = {next_due(schedule, 0, UTC, f"job{n}") - 9 * 3_600_000 for n in range(20)}
    assert len(delays) > 15
    assert all(0 <= delay < 60_000 for delay in delays)


@pytest.mark.parametrize(
    ("schedule", "cause"),
    [
        (Expression("x"), "number of fields"),
        (Expression("61 * * * *"), "minute"),
        (Expression("0 0 30 2 *"), "day-of-month"),
        (Expression("0 0 */31 * 1#2"), "matches no date"),
        (Expression("1," * 999), "at most 500"),
        (Expression("* * * * *", "Mars/Olympus"), "time zone"),
        (Expression("* * * * *", "../x"), "time zone"),
        (Expression("* * * * *", stagger_ms=-1), "staggerMs"),
        (Every(0), "everyMs"),
        (Every(10**30), "everyMs"),
        (Every(1, anchor_ms=10**30), "anchorMs"),
        (At("tomorrow"), "not a time"),
    ],
)
def test_a_schedule_that_makes_no_sense_is_refused(schedule, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        checked(schedule, ms("2027-01-02T12:00Z"))
