import json
from pathlib import Path

import pytest

from turnkeeper.config.load import load_config
from turnkeeper.config.schema import HeartbeatConfig, ModelChoice
from turnkeeper.errors import ConfigError


def agents(*entries, **defaults):
    return {"agents": {"defaults": defaults, "list": list(entries)}}


def test_the_default_agent_is_the_marked_one_else_the_first(load):
    assert load(agents({"id": "a"}, {"id": "b", "default": True})).default_agent_id == "b"
    assert load(agents({"id": "a"}, {"id": "b"})).default_agent_id == "a"


def test_no_two_agents_share_a_workspace_by_default(load, tmp_path):
    def workspaces(**defaults):
        entries = {"id": "a"}, {"id": "b"}, {"id": "c", "workspace": "own"}
        return [agent.workspace for agent in load(agents(*entries, **defaults)).agents.values()]

    own = tmp_path / "own"
    assert workspaces() == [tmp_path / "workspace", tmp_path / "workspace-b", own]
    assert workspaces(workspace="~/w") == [Path("/home/user/w"), Path("/home/user/w/b"), own]


def test_an_agents_settings_lie_over_the_defaults_key_by_key(load):
    config = load(
        agents(
            {"id": "a", "compaction": {"provider": "mine", "memoryFlush": {"enabled": False}}},
            {"id": "b"},
            maxConcurrent=4,
            compaction={"mode": "default", "reserveTokens": 9, "memoryFlush": {"model": "p/m"}},
        )
    )
    a, b = (agent.compaction for agent in config.agents.values())
    assert (a.mode, a.reserve_tokens, a.memory_flush.model) == ("safeguard", 9, "p/m")
    assert (a.memory_flush.enabled, b.memory_flush.enabled, b.mode) == (False, True, "default")
    assert config.max_concurrent == 4


def test_turnkeeper_json_adds_to_the_agent_with_the_same_id(load):
    config = load(
        agents({"id": "a"}, {"id": "b", "name": "Bee"}),
        agents({"id": "B", "instructions": "Be brief."}, {"id": "c"}),
    )
    assert list(config.agents) == ["a", "b", "c"]
    assert (config.agents["b"].name, config.agents["b"].instructions) == ("Bee", "Be brief.")


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (None, ModelChoice("p/a", ("p/b",))),
        ("p/own", ModelChoice("p/own")),
        ({"primary": "p/own"}, ModelChoice("p/own")),
        ({"fallbacks": ["p/own"]}, ModelChoice("p/a", ("p/own",))),
    ],
)
def test_an_agent_with_its_own_model_inherits_no_fallback(load, model, expected):
    entry = {"id": "a"} | ({"model": model} if model else {})
    config = load(agents(entry, model={"primary": "p/a", "fallbacks": ["p/b"]}))
    assert config.agents["a"].model == expected


def test_fallbacks_can_be_added_to_a_model_written_as_text(load):
    config = load(agents(model="p/a"), agents(model={"fallbacks": ["p/b"]}))
    assert config.agents["main"].model == ModelChoice("p/a", ("p/b",))


def test_ids_are_spelled_as_their_folders_are(load):
    config = load(agents({"id": " Ops "}, {"id": "Research Bot.2"}))
    assert list(config.agents) == ["ops", "research-bot-2"]


@pytest.mark.parametrize("agent_id", ["../../x", "..", "a\\b", "", "助手", None, 7, "MAIN"])
def test_an_id_that_names_no_folder_of_its_own_is_refused(refusal, agent_id):
    message = refusal(agents({"id": "main"}, {"id": agent_id}))
    assert message.startswith("openclaw.json: agents.list[1].id: ")


def test_a_wrong_default_is_refused_under_its_own_path(refusal):
    message = refusal(agents({"id": "a", "timeoutSeconds": 5}, timeoutSeconds=0))
    assert message.startswith("openclaw.json: agents.defaults.timeoutSeconds: ")


def test_a_time_zone_must_exist(load, refusal):
    assert load(agents(userTimezone="Asia/Taipei")).agents["main"].user_timezone == "Asia/Taipei"
    for name in ("Mars/Olympus", "../etc", "Asia", ""):
        assert "userTimezone: expected a time zone" in refusal(agents(userTimezone=name))


def test_heartbeats_go_to_the_agents_that_ask_else_to_the_default_one(load):
    def intervals(*entries):
        config = load(agents(*entries, heartbeat={"every": "30m"}))
        return [agent.heartbeat.every for agent in config.agents.values()]

    assert intervals({"id": "a"}, {"id": "b"}) == [1800, None]
    assert intervals({"id": "a"}, {"id": "b", "heartbeat": {"model": "p/m"}}) == [None, 1800]


def test_a_heartbeat_of_zero_is_off(load):
    assert load(agents(heartbeat={"every": "0m"})).agents["main"].heartbeat == HeartbeatConfig()


def test_audit_retries_are_capped(load):
    config = load(agents(compaction={"qualityGuard": {"maxRetries": 9}}))
    assert config.agents["main"].compaction.quality_guard.max_retries == 3


def test_agents_may_be_written_as_entries_and_overlaid_in_either_form(tmp_path):
    defaults = {"systemAgent": {"agentId": "work"}, "heartbeat": {"every": "1h", "agentId": "home"}}
    entries = {"home": {"name": "Home"}, "work": {"model": "a/b"}}
    agents = {"ownership": "explicit", "defaults": defaults, "entries": entries}
    (tmp_path / "clawdbot.json").write_text(json.dumps({"agents": agents}))
    over = {"agents": {"list": [{"id": "home", "instructions": "Be brief."}]}}
    config = load_config(tmp_path, over, environ={})
    home, work = config.agents.values()
    assert (config.default_agent_id, work.model.primary) == ("work", "a/b")
    assert (home.name, home.instructions) == ("Home", "Be brief.")
    assert (home.heartbeat.every, work.heartbeat.every) == (3600, None)


def test_openclaws_keys_under_messages_are_no_typos(tmp_path, caplog):
    messages = {"ackReactionScope": "all", "queue": {"drop": "old"}, "qeue": {}}
    config = load_config(tmp_path, {"messages": messages}, environ={})
    assert config.ignored == ("messages.ackReactionScope", "messages.queue.drop")
    assert ["messages.qeue" in each for each in caplog.messages if "unknown" in each] == [True]


@pytest.mark.parametrize(
    ("hours", "cause"),
    [
        ({"start": "8am"}, "start: expected a time"),
        ({"end": "24:01"}, "end: expected a time"),
        ({"start": "09:00", "end": "09:00"}, "empty"),
        ({"timezone": "Mars/Olympus"}, "expected a time zone"),
    ],
)
def test_active_hours_that_make_no_sense_are_refused(tmp_path, hours, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(tmp_path, {"agents": {"defaults": {"heartbeat": {"activeHours": hours}}}})
