from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from turnkeeper import Row
from turnkeeper.config.load import load_config
from turnkeeper.config.schema import ResetPolicy
from turnkeeper.sessions.reset import expiry, policy_for

BERLIN = ZoneInfo("Europe/Berlin")
AT_TWO = ResetPolicy("daily", 2)


def ms(moment):
    return int(datetime.fromisoformat(moment).timestamp() * 1000)


@pytest.mark.parametrize(
    ("started", "now", "why"),
    [
        ("2027-03-27T02:20+01", "2027-03-28T01:30+01", None),
        ("2027-03-27T02:20+01", "2027-03-28T03:05+02", "daily"),
        ("2027-10-30T12:00+02", "2027-10-31T02:30+02", "daily"),
        ("2027-10-31T02:30+02", "2027-10-31T02:30+01", None),
        ("2027-06-02T12:00+02", "2027-06-01T12:00+02", None),
    ],
)
def test_a_day_has_one_reset_even_when_its_hour_is_skipped_or_repeated(started, now, why):
    assert expiry(Row("s", session_started_at=ms(started)), AT_TWO, ms(now), BERLIN) == why


@pytest.mark.parametrize(
    ("last", "why"), [("2027-06-01T23:00+02", "idle"), ("2027-06-02T01:30+02", "daily")]
)
def test_whichever_expires_first_is_the_reason(last, why):
    row = Row("s", session_started_at=ms("2027-06-01T12:00+02"), last_interaction_at=ms(last))
    assert expiry(row, ResetPolicy("daily", 2, 60), ms("2027-06-02T09:00+02"), BERLIN) == why


BY_TYPE = {
    "reset": {"atHour": 6},
    "resetByType": {"group": {"mode": "idle", "idleMinutes": 5}, "dm": {"mode": "off"}},
}


@pytest.mark.parametrize(
    ("session", "name", "policy"),
    [
        ({}, "main", ("off", None, None)),
        ({"reset": {"mode": "daily"}}, "main", ("daily", 4, None)),
        ({"resetByType": {"group": {"mode": "daily"}}}, "main", ("off", None, None)),
        ({"resetByChannel": {"slack": {"atHour": 1}}}, "main", ("off", None, None)),
        ({"resetByChannel": {"slack": {"atHour": 1}}}, "slack:direct:u", ("daily", 1, None)),
        ({"idleMinutes": 30}, "main", ("idle", 4, 30)),
        ({"idleMinutes": 30, "reset": {"atHour": 0}}, "main", ("daily", 0, 30)),
        (BY_TYPE, "slack:channel:c", ("idle", 6, 5)),
        (BY_TYPE, "slack:channel:c:thread:1", ("daily", 6, None)),
        (BY_TYPE, "slack:direct:u", ("off", 6, None)),
        (
            {**BY_TYPE, "resetByChannel": {"slack": {"mode": "idle"}}},
            "slack:direct:u",
            ("idle", 4, 60),
        ),
    ],
)
def test_the_channels_policy_beats_the_types_which_beats_the_general(session, name, policy):
    config = load_config("/nonexistent", {"session": session}, environ={})
    assert policy_for(f"agent:main:{name}", Row("s"), config.session) == ResetPolicy(*policy)
