import logging
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnkeeper.config.load import load_config, resolve_state_dir, write_lock_config
from turnkeeper.config.schema import AgentConfig, Config, WriteLockConfig
from turnkeeper.errors import ConfigError

HOME = {"HOME": "/home/user"}


def test_the_state_directory_is_the_argument_else_the_variable_else_the_default():
    named = HOME | {"OPENCLAW_STATE_DIR": "~/named"}
    assert resolve_state_dir("given/../here", named) == Path.cwd() / "here"
    assert resolve_state_dir(None, named) == Path("/home/user/named")
    assert resolve_state_dir(None, HOME) == Path("/home/user/.turnkeeper")


def test_with_no_files_everything_has_its_default_and_nothing_is_written(tmp_path):
    state = tmp_path / "state"
    assert load_config(state, environ={}) == Config(
        state, state / "openclaw.json", {"main": AgentConfig("main", state / "workspace")}
    )
    assert not list(tmp_path.iterdir())


def test_each_layer_overrides_the_one_before_key_by_key(load):
    def lock(**timings):
        return {"session": {"writeLock": timings}}

    config = load(
        lock(acquireTimeoutMs=1, staleMs=1, maxHoldMs=1) | {"gateway": {"port": 1}},
        lock(staleMs=2, maxHoldMs=2) | {"gateway": {"port": 2}},
        lock(staleMs=3, maxHoldMs=3),
        OPENCLAW_SESSION_WRITE_LOCK_MAX_HOLD_MS="4",
    )
    assert (config.session.write_lock, config.gateway.port) == (WriteLockConfig(1, 3, 4), 2)


def test_null_takes_away_a_setting_and_a_list_is_replaced(load):
    config = load(
        "{gateway: {port: 1}, tools: {allow: ['a']}}",
        "{gateway: {port: null}, tools: {allow: ['b']}}",
    )
    assert (config.gateway.port, config.tools.allow) == (18_789, ("b",))


def test_a_named_file_brings_the_turnkeeper_json_beside_it(tmp_path):
    (tmp_path / "mine.json5").write_text("{gateway: {port: 1}}")
    (tmp_path / "turnkeeper.json").write_text("{memory: {shared: true}}")
    environ = {"OPENCLAW_CONFIG_PATH": str(tmp_path / "mine.json5")}
    config = load_config(tmp_path / "state", environ=environ)
    assert (config.path.name, config.gateway.port, config.memory.shared) == ("mine.json5", 1, True)
    with pytest.raises(ConfigError, match=r"Cannot read .*gone\.json"):
        load_config(tmp_path, environ=environ, path=tmp_path / "gone.json")


def test_the_lock_is_tuned_from_the_environment_alone():
    assert write_lock_config(
        {
            "OPENCLAW_SESSION_WRITE_LOCK_ACQUIRE_TIMEOUT_MS": "5",
            "OPENCLAW_SESSION_WRITE_LOCK_STALE_MS": " 6 ",
            "OPENCLAW_SESSION_WRITE_LOCK_MAX_HOLD_MS": "",
        }
    ) == WriteLockConfig(5, 6, 300_000)
    with pytest.raises(ConfigError, match="LOCK_STALE_MS: expected a whole number above 0"):
        write_lock_config({"OPENCLAW_SESSION_WRITE_LOCK_STALE_MS": "0"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{memory: {shared: 'true'}}", "memory.shared: expected true or false, without quotes"),
        ("{gateway: {port: true}}", "gateway.port: expected a whole number from 0 up to 65535"),
        ("{cron: {enabled: 'sk-1'}}", "cron.enabled: expected true or false"),
        ("{cron: []}", "cron: expected an object"),
        ("{tools: {deny: 'exec'}}", "tools.deny: expected a list"),
        ("{session: {reset: {mode: 'sk-1'}}}", 'session.reset.mode: expected "daily" or "idle"'),
        ("{session: {sendPolicy: {rules: [{}]}}}", "session.sendPolicy.rules[0].action: this key"),
        ("{gateway: {auth: {token: 1234}}}", "gateway.auth.token: expected text in quotes"),
    ],
)
def test_a_wrong_value_is_named_by_file_and_path_and_never_quoted(refusal, text, expected):
    message = refusal("{gateway: {port: 1}}", text)
    assert message.startswith(f"turnkeeper.json: {expected}")
    assert "sk-1" not in message
    assert "1234" not in message


def test_what_only_openclaw_acts_on_is_named_once_and_quietly(load, caplog):
    caplog.set_level(logging.INFO)
    load("""{
        meta: {}, channels: {slack: {}}, tools: {profile: 'minimal'},
        session: {parentForkMaxTokens: 1, maintenance: {rotateBytes: '10mb'}},
        agents: {defaults: {skills: []}, list: [{id: 'a'}, {id: 'b'}]},
    }""")
    [record] = caplog.records
    assert record.levelname == "INFO"
    assert record.getMessage().endswith(
        ": agents.defaults.skills, channels, session.maintenance.rotateBytes, "
        "session.parentForkMaxTokens, tools.profile"
    )


def test_an_unknown_key_gets_one_warning_with_the_nearest_known_one(load, caplog, tmp_path):
    load(r"""{
        sesion: {}, stateDir: '/tmp', '\x1b[2J': 1, session: {resetByType: {groups: {}}},
        agents: {defaults: {compaction: {reserve_tokens: 1}}, list: [{id: 'a'}, {id: 'b'}]},
    }""")
    assert [text.removeprefix(f"{tmp_path}/openclaw.json: ") for text in caplog.messages] == [
        "agents.defaults.compaction.reserve_tokens: unknown key, ignored. "
        'Did you mean "reserveTokens"?',
        'session.resetByType.groups: unknown key, ignored. Did you mean "group"?',
        'sesion: unknown key, ignored. Did you mean "session"?',
        "stateDir: unknown key, ignored.",
        r"['\x1b[2J']: unknown key, ignored.",
    ]


def test_no_part_of_a_config_shows_a_credential(load):
    config = load(
        "{gateway: {auth: {token: 'sk-1'}}, models: {providers: {p: {apiKey: 'sk-1'}}}}", KEY="sk-1"
    )
    assert "sk-1" not in repr([config, config.gateway, config.models])


def test_turning_text_commands_off_admits_no_sender(load):
    allowed = {"allowFrom": {"telegram": [7, "8"]}}
    assert load({"commands": allowed}).commands.allow_from == {"telegram": (7, "8")}
    assert load({"commands": allowed | {"text": False}}).commands.allow_from == {}


@pytest.mark.parametrize("name", ["basic", "compact", "rotate"])
def test_a_config_that_openclaw_ran_with_loads_without_a_warning(shared, caplog, name):
    config = load_config(shared / "openclaw/fixtures" / name, environ={})
    assert list(config.agents) == ["main", "ops"]
    assert config.models.providers["mock"].models[0].context_window == 64_000
    assert not caplog.records


def test_loading_imports_no_more_than_it_needs():
    script = "import sys, turnkeeper.config.load as m; m.load_config(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"trio", "pyjson5", "dotenv", "difflib"}.intersection(modules)


def _paths(value, prefix=()):
    yield prefix
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _paths(member, (*prefix, key))


_DEFAULTS = msgspec.to_builtins(load_config("/none", environ={}), enc_hook=str)
_DEFAULTS["agents"] = {"defaults": _DEFAULTS["agents"]["main"], "list": None}
_WORDS = "id models providers source apiKey primary env file enabled deny ${A} ~ 1d /"
_TEXT = st.sampled_from(_WORDS.split()) | st.text(max_size=5)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=300, deadline=None)
@given(st.sampled_from(list(_paths(_DEFAULTS))[1:]), _JSON)
def test_any_value_under_any_key_loads_or_is_refused_with_its_path(path, value):
    for key in reversed(path):
        value = {key: value}
    message = f"config overrides: {path[0]}"
    try:
        load_config("/none", value, environ={})
    except ConfigError as error:
        message = str(error)
    assert message.startswith(f"config overrides: {path[0]}")
