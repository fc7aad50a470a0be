import pytest

KEYLESS = {"models": {"providers": {"paid": {"apiKey": "${PAID_KEY}"}}}}
MISSING = "models.providers.paid.apiKey: the environment variable PAID_KEY is not set."


def test_the_missing_key_of_an_unused_provider_is_kept_for_when_it_is_used(load):
    assert load(KEYLESS).models.providers["paid"].problem.endswith(MISSING)


def test_a_provider_with_a_problem_keeps_its_models_and_gets_no_other_address(load):
    config = load("{models: {providers: {openai: {baseUrl: '${GONE}', models: [{id: 'm'}]}}}}")
    provider = config.models.providers["openai"]
    assert (provider.base_url, provider.models[0].id) == ("${GONE}", "m")


@pytest.mark.parametrize(
    "defaults",
    [
        {"model": "paid/m"},
        {"model": {"primary": "free/m", "fallbacks": ["paid/m"]}},
        {"model": "big", "models": {"paid/m": {"alias": "Big"}}},
        {"compaction": {"model": "paid/m"}},
        {"compaction": {"memoryFlush": {"model": "paid/m"}}},
        {"heartbeat": {"every": "1h", "model": "paid/m"}},
    ],
)
def test_the_missing_key_of_a_provider_in_use_stops_the_start(refusal, defaults):
    assert refusal(KEYLESS | {"agents": {"defaults": defaults}}) == f"openclaw.json: {MISSING}"


def test_models_inherit_their_providers_limits_and_context_tokens_caps_the_window(load):
    models = [{"id": "a"}, {"id": "b", "maxTokens": 5}, {"id": "c", "contextTokens": 4000}]
    provider = {"contextWindow": 8000, "maxTokens": 9, "models": models}
    loaded = load({"models": {"providers": {"p": provider}}}).models.providers["p"].models
    assert [(m.context_window, m.max_tokens) for m in loaded] == [(8000, 9), (8000, 5), (4000, 9)]


@pytest.mark.parametrize(
    ("provider", "path"),
    [
        ({"models": [{"id": "m", "baseUrl": "http://127.0.0.1:2"}]}, "models[0].baseUrl"),
        ({"request": {"proxy": {"url": "http://127.0.0.1:2"}}}, "request.proxy"),
    ],
)
def test_a_route_that_would_not_be_taken_is_refused(refusal, provider, path):
    message = refusal(
        {"models": {"providers": {"p": provider}}, "agents": {"defaults": {"model": "p/m"}}}
    )
    assert message.startswith(f"openclaw.json: models.providers.p.{path}: ")
