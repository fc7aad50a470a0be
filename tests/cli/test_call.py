import json

import pytest


def test_any_method_can_be_called(shell):
    with shell.gateway():
        params = json.dumps({"message": "hi", "sessionKey": "main", "idempotencyKey": "k"})
        final = shell.json("gateway", "call", "agent", "--params", params, "--expect-final")
        assert final["result"]["payloads"][0]["text"] == "re: hi"
        assert "unknown method: nope" in shell("gateway", "call", "nope", code=2).stderr


def test_with_no_gateway_it_says_how_to_start_one(shell):
    assert "turnkeeper gateway" in shell("gateway", "call", "health", code=75).stderr


@pytest.mark.parametrize("params", ["{", "[]", "[" * 100_000])
def test_params_are_one_json_object(shell, params):
    assert "--params" in shell("gateway", "call", "health", "--params", params, code=2).stderr


def test_a_url_is_never_sent_the_state_directorys_token(shell):
    with shell.gateway() as url:
        call = ("gateway", "call", "health", "--url", url)
        assert "--token" in shell(*call, code=2).stderr
        token = (shell.state / "turnkeeper/gateway.token").read_text().strip()
        assert shell.json(*call, "--token", token)["ok"]
