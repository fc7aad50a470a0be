import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from turnkeeper.config.tree import Node
from turnkeeper.config.variables import substitute


def with_key(key, secrets=None):
    return {
        "models": {"providers": {"mine": {"apiKey": key}}},
        "agents": {"defaults": {"model": "mine/m"}},
        "secrets": {"providers": secrets or {}},
    }


def test_the_process_beats_the_dotenv_file_which_beats_the_env_block(load, tmp_path):
    (tmp_path / ".env").write_bytes(
        b"\xef\xbb\xbfexport B='file #1'\r\n# Note\r\nA=file\r\nE=${A}$x\r\nC=\r\n"
    )
    block = {"A": "block", "B": "block", "C": "block", "vars": {"D": "${A}!", "F": "${GONE}"}}
    assert load({"env": block | {"shellEnv": {"enabled": True}}}, A="process", B="").environ == {
        "HOME": "/home/user",
        "A": "process",
        "B": "file #1",
        "C": "block",
        "D": "process!",
        "E": "${A}$x",
    }


def test_a_variable_can_hold_a_number_or_a_boolean(load):
    config = load("{gateway: {port: '${P}'}, cron: {enabled: '${C}'}}", P="9000", C="false")
    assert (config.gateway.port, config.cron.enabled) == (9000, False)


def test_a_missing_variable_is_an_error_with_its_path(refusal):
    assert refusal("{agents: {list: [{id: 'a', workspace: '${ROOT}/a'}]}}") == (
        "openclaw.json: agents.list[0].workspace: the environment variable ROOT is not set."
    )


def test_a_missing_variable_in_a_section_that_is_not_run_stops_nothing(load):
    assert load("{channels: {telegram: {botToken: '${GONE}'}}}").ignored == ("channels",)


@given(
    st.lists(
        st.text(st.characters(exclude_characters="$")).map(lambda text: (text, text))
        | st.sampled_from([("${A}", "${B}\\1"), ("$${A}", "${A}"), ("${a}", "${a}"), ("$A", "$A")])
    )
)
def test_substitution_replaces_each_variable_once_and_nothing_else(pieces):
    node = Node("".join(written for written, _ in pieces), "file")
    assert substitute(node, {"A": "${B}\\1", "B": "b"}) == "".join(read for _, read in pieces)


@pytest.mark.parametrize(
    "key",
    [
        "sk-1",
        "${MY_API_KEY}",
        "$MY_API_KEY",
        "secretref-env:MY_API_KEY",
        {"source": "env", "provider": "default", "id": "MY_API_KEY"},
        {"source": "file", "provider": "one", "id": "value"},
        {"source": "file", "provider": "many", "id": "/a~1b/0"},
    ],
    ids=str,
)
def test_a_key_may_be_written_or_referred_to(load, tmp_path, key):
    (tmp_path / "key.txt").write_bytes(b"sk-1\r\n")
    (tmp_path / "keys.json").write_text(json.dumps({"a/b": ["sk-1"]}))
    secrets = {
        "one": {"source": "file", "path": "key.txt", "mode": "singleValue"},
        "many": {"source": "file", "path": str(tmp_path / "keys.json")},
    }
    assert (
        load(with_key(key, secrets), MY_API_KEY="sk-1").models.providers["mine"].api_key == "sk-1"
    )


@pytest.mark.parametrize(
    ("source", "provider", "identifier", "expected"),
    [
        ("exec", "vault", "key", "commands are not run"),
        ("env", "few", "KEY", "KEY is not in secrets.providers.few.allowlist"),
        ("env", "default", "sk-pasted", "expected the name of a variable"),
        ("file", "nowhere", "/a", "secrets.providers.nowhere.path is not set"),
        ("file", "gone", "/a", "Cannot read gone.json"),
        ("file", "many", "/a/b", "keys.json has no text under"),
    ],
)
def test_a_reference_that_cannot_be_followed_says_why(
    refusal, tmp_path, source, provider, identifier, expected
):
    (tmp_path / "keys.json").write_text('{"a": "sk-1"}')
    secrets = {
        "few": {"source": "env", "allowlist": ["OTHER"]},
        "gone": {"source": "file", "path": "gone.json"},
        "many": {"source": "file", "path": "keys.json"},
    }
    reference = {"source": source, "provider": provider, "id": identifier}
    message = refusal(with_key(reference, secrets), KEY="sk-1")
    assert message.startswith("openclaw.json: models.providers.mine.apiKey")
    assert expected in message
    assert "sk-" not in message
