import math

import pytest

from turnkeeper.config.schema import CronConfig, MaintenanceConfig, RunLogConfig

DAY = 86_400


def test_maintenance_and_cron_limits_are_read_in_their_units(load):
    config = load("""{
        session: {maintenance: {pruneAfter: '30d', maxEntries: 500.0, resetArchiveRetention: false,
                                maxDiskBytes: '1kb', highWaterBytes: 1024}},
        cron: {enabled: false, sessionRetention: '48h', runLog: {keepLines: 5, maxBytes: '2kb'}},
    }""")
    assert config.session.maintenance == MaintenanceConfig(
        "enforce", 30 * DAY, 500, math.inf, 1024, 1024
    )
    assert config.cron == CronConfig(False, 2 * DAY, RunLogConfig(5, 2048))


def test_prune_days_stands_in_for_prune_after(load):
    def retention(**maintenance):
        return load({"session": {"maintenance": maintenance}}).session.maintenance.prune_after

    assert (retention(pruneDays=2), retention(pruneDays=2, pruneAfter=3)) == (2 * DAY, 3 * DAY)


@pytest.mark.parametrize("value", [0, "0", -1, "-1d", True, "soon", "", [], {}])
@pytest.mark.parametrize(
    "path",
    [
        "session.maintenance.pruneAfter",
        "session.maintenance.resetArchiveRetention",
        "session.maintenance.maxEntries",
        "session.maintenance.maxDiskBytes",
        "session.maintenance.highWaterBytes",
        "cron.sessionRetention",
        "cron.runLog.keepLines",
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(refusal, path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    assert refusal(value).startswith(f"openclaw.json: {path}: expected")


@pytest.mark.parametrize("value", [None, 7])
def test_a_retention_that_could_be_meant_two_ways_is_refused(refusal, value):
    assert "cron.sessionRetention: expected" in refusal({"cron": {"sessionRetention": value}})


@pytest.mark.parametrize(
    ("session", "path"),
    [
        ({"maintenance": {"maxDiskBytes": 1, "highWaterBytes": 2}}, "maintenance.highWaterBytes"),
        ({"scope": "global"}, "scope"),
        ({"store": "/vault/agents/{agentId}/sessions/sessions.json"}, "store"),
        ({"resetTriggers": ["/start-over"]}, "resetTriggers"),
    ],
)
def test_what_cannot_be_honoured_is_an_error(refusal, session, path):
    assert refusal({"session": session}).startswith(f"openclaw.json: session.{path}: ")


@pytest.mark.parametrize("folder", ["agents/{agentId}", "~/.openclaw/agents/main"])
def test_the_usual_store_may_be_spelled_out(load, folder):
    session = {"store": f"{folder}/sessions/sessions.json", "scope": "per-sender"}
    assert load({"session": session}).session == load({}).session


def test_one_store_for_several_agents_is_refused(refusal):
    assert "session.store: " in refusal(
        "{session: {store: 'agents/a/sessions/sessions.json'}}",
        "{agents: {list: [{id: 'a'}, {id: 'b'}]}}",
    )
