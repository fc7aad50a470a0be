import pytest

from turnkeeper.config.schema import GatewayAuth, RateLimit

TOKEN = {"OPENCLAW_GATEWAY_TOKEN": "env-token"}
PASSWORD = {"OPENCLAW_GATEWAY_PASSWORD": "env-password"}


@pytest.mark.parametrize(
    ("auth", "variables", "expected"),
    [
        ({"mode": "token"}, TOKEN | PASSWORD, GatewayAuth("token", "env-token")),
        ({"token": "mine"}, TOKEN, GatewayAuth(None, "mine")),
        ({"token": "${GONE}"}, TOKEN, GatewayAuth(None, "env-token")),
        ({"token": " "}, {}, GatewayAuth()),
        ({}, TOKEN | PASSWORD, GatewayAuth("password", None, "env-password")),
        ({"mode": "token", "token": "a", "password": "${GONE}"}, {}, GatewayAuth("token", "a")),
    ],
)
def test_a_credential_comes_from_the_config_else_the_environment(load, auth, variables, expected):
    assert load({"gateway": {"auth": auth}}, **variables).gateway.auth == expected


def test_a_missing_token_variable_is_never_the_token(refusal):
    assert "gateway.auth.token: the env" in refusal("{gateway: {auth: {token: '${GONE}'}}}")


@pytest.mark.parametrize("written", ["9001", "127.0.0.1:9001", "[::1]:9001"])
def test_the_port_variable_beats_the_config(load, written):
    assert load("{gateway: {port: 1}}", OPENCLAW_GATEWAY_PORT=written).gateway.port == 9001


def test_a_wrong_port_variable_is_named(refusal):
    assert refusal(OPENCLAW_GATEWAY_PORT="70000").startswith("OPENCLAW_GATEWAY_PORT: expected")


def test_looser_settings_get_the_safe_behaviour(load, caplog):
    gateway = load("{gateway: {bind: 'auto', auth: {mode: 'none'}}}").gateway
    assert (gateway.bind, gateway.auth) == ("loopback", GatewayAuth())
    assert "always asks for a token" in caplog.text


@pytest.mark.parametrize(
    ("gateway", "path"),
    [
        ("{auth: {mode: 'trusted-proxy'}}", "auth.mode"),
        ("{tls: {enabled: true}}", "tls.enabled"),
        ("{bind: 'tailnet'}", "bind"),
        ("{bind: 'custom'}", "bind"),
        ("{trustedProxies: ['proxy.example']}", "trustedProxies"),
    ],
)
def test_a_protection_that_cannot_be_given_is_an_error(refusal, gateway, path):
    assert refusal(f"{{gateway: {gateway}}}").startswith(f"openclaw.json: gateway.{path}: ")


def test_turnkeeper_json_can_waive_a_protection(load):
    config = load(
        "{gateway: {bind: 'lan', tls: {enabled: true}, auth: {rateLimit: {maxAttempts: 3}}}}",
        "{gateway: {tls: {enabled: false}, auth: {rateLimit: null}}}",
    )
    assert config.gateway.bind == "lan"


def test_a_rate_limit_keeps_the_defaults_that_it_does_not_set(load):
    config = load("{gateway: {bind: 'lan', auth: {rateLimit: {maxAttempts: 3}}}}")
    assert config.gateway.auth.rate_limit == RateLimit(max_attempts=3)
    assert config.ignored == ()
