"""Addresses, APIs, `params` and `compat`, from the config to the request."""

import pytest

import turnkeeper
from tests.mock_provider import Say
from tests.models.setting import FIND, ask, catalog_of, said_by
from turnkeeper.models.providers import endpoint_of
from turnkeeper.transcript.messages import ToolResultMessage

AZURE = {"AZURE_OPENAI_ENDPOINT": "https://shop.openai.azure.com/"}


@pytest.mark.parametrize(
    ("ref", "environ", "api"),
    [
        ("openai/gpt-5.5", {}, "openai-responses"),
        ("openai/gpt-5.5", {"OPENAI_BASE_URL": "http://127.0.0.1:9/v1"}, "openai-completions"),
        ("azure/gpt-6.2", AZURE, "openai-responses"),
        ("azure/support-prod", AZURE, "openai-completions"),
        ("google/gemini-3.6-flash", {}, "openai-completions"),
    ],
)
def test_the_api_follows_the_address(ref, environ, api):
    catalog, agent = catalog_of({}, environ)
    assert catalog.describe(agent, ref).api == api


def test_addresses_as_people_write_them_reach_the_right_path():
    google = "https://generativelanguage.googleapis.com/v1beta"
    blocks = {"gemini": {"baseUrl": google, "api": "google-generative-ai", "apiKey": "k"}}
    catalog, _ = catalog_of(blocks, AZURE | {"AZURE_OPENAI_API_KEY": "a", "GOOGLE_API_KEY": "g"})
    found = [endpoint_of(catalog._config, name) for name in ("gemini", "google", "azure")]
    assert [(each.path, each.api_key, each.key_header) for each in found] == [
        ("/v1beta/openai", "k", ""),
        ("/v1beta/openai", "g", ""),
        ("/openai/v1", "a", "api-key"),
    ]


def test_an_unknown_primary_does_not_stop_its_fallbacks():
    catalog, agent = catalog_of(primary="nosuch/big", fallbacks=["ollama/small"])
    assert [model.info.ref for model in catalog.chain(agent)] == ["ollama/small"]


async def test_auth_header_sends_the_key_as_a_bearer_token(connect, provider):
    await ask(connect("anthropic-messages", block={"authHeader": True}))
    headers = provider.headers[0]
    assert (headers["authorization"], "x-api-key" in headers) == ("Bearer test-key", False)


async def test_params_merge_by_key_and_stay_with_their_agent(tmp_path, provider):
    config = provider.config()
    extra = {"stream_options": None, "seed": {"of": [1]}}
    config["agents"]["defaults"] |= {
        "params": {"temperature": 0.1, "top_p": 0.9, "maxTokens": 70},
        "models": {"mock/mock": {"params": {"temperature": 0.2, "extra_body": extra}}},
    }
    own = {"temperature": 0.3, "thinking": "low"}
    config["agents"]["list"] = [{"id": "main"}, {"id": "poet", "params": own}]
    async with turnkeeper.open_runtime(tmp_path, config=config) as runtime:
        for key in "agent:main:a", "agent:poet:a":
            await (await runtime.session(key).send("hi")).reply()
    fields = ("temperature", "reasoning_effort", "top_p", "max_tokens", "seed", "stream_options")
    assert [[body.get(field) for field in fields] for body in provider.requests] == [
        [0.2, None, 0.9, 70, {"of": [1]}, None],
        [0.3, "low", 0.9, 70, {"of": [1]}, None],
    ]


@pytest.mark.parametrize(("retention", "marks", "hours"), [("none", 0, 0), ("long", 2, 2)])
async def test_cache_retention_sets_the_marks(connect, provider, retention, marks, hours):
    await ask(connect("anthropic-messages", params={"cacheRetention": retention}), system="Hi.")
    raw = provider.raw_requests[0]
    assert (raw.count(b"cache_control"), raw.count(b'"ttl":"1h"')) == (marks, hours)


@pytest.mark.parametrize(
    ("compat", "present", "absent"),
    [
        ({"supportsDeveloperRole": True}, '"role":"developer"', '"role":"system"'),
        ({"supportsReasoningEffort": False}, "", "reasoning_effort"),
        ({"supportsTemperature": False}, "", "temperature"),
        ({"supportsPromptCacheKey": True}, "prompt_cache_key", "ada"),
        ({"requiresStringContent": True}, '"content":""', '"content":null'),
        ({"requiresToolResultName": True}, '"content":"ok","name":"find"', None),
        ({"requiresAssistantAfterToolResult": True}, '"ok"},{"role":"assistant"', None),
        ({"requiresThinkingAsText": True}, '"content":"Hmm.', "reasoning_content"),
        ({"requiresMistralToolIds": True}, "", "call_1_0"),
        ({"strictMessageKeys": True}, '{"role":"user","content":"ok"}', "tool_calls"),
        ({"supportedReasoningEfforts": ["low", "medium"]}, '"reasoning_effort":"medium"', None),
        ({"reasoningEffortMap": {"high": "deep"}}, '"reasoning_effort":"deep"', None),
        ({"thinkingFormat": "openrouter"}, '"reasoning":{"effort":"high"}', "reasoning_effort"),
        ({"thinkingFormat": "zai"}, '"thinking":{"type":"enabled"}', "reasoning_effort"),
        ({"thinkingFormat": "together"}, '"reasoning":{"enabled":true}', "reasoning_effort"),
        ({"thinkingFormat": "qwen"}, '"enable_thinking":true', "chat_template_kwargs"),
        ({"thinkingFormat": "qwen-chat-template"}, '_kwargs":{"enable_thinking":true}', None),
        ({"cacheControlFormat": "anthropic"}, '"text":"and?","cache_control"', None),
    ],
)
async def test_each_compat_flag_changes_the_request(connect, provider, compat, present, absent):
    provider.script(Say(calls=[("find", {})], thinking="Hmm."))
    model = connect(compat=compat)
    call = said_by(model, *(await ask(model)).content)
    options = {"thinking_level": "high", "temperature": 0.5, "session_key": "ada"}
    result = ToolResultMessage("ok", "call_1_0", "find")
    await ask(model, "hi", call, result, "and?", system="Hi.", tools=[FIND], **options)
    sent = provider.raw_requests[1].decode()
    assert present in sent
    assert absent is None or absent not in sent
