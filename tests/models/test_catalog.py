import subprocess
import sys

import pytest

from tests.mock_provider import Fail
from tests.models.setting import Flaky, ask, catalog_of
from turnkeeper.errors import ConfigError, ModelError
from turnkeeper.models import local
from turnkeeper.models.fallback import call_with_fallback
from turnkeeper.models.providers import endpoint_of

URL = "http://127.0.0.1:9/v1"
TWO = {
    "one": {"baseUrl": URL, "models": [{"id": "both"}, {"id": "maker/small"}]},
    "two": {"baseUrl": URL, "models": [{"id": "both", "contextWindow": 9000}]},
}


def refs(models):
    return [model.info.ref for model in models]


def test_a_ref_an_alias_and_a_bare_id_name_the_same_model():
    catalog, agent = catalog_of(TWO, aliases={"Quick": "one/maker/small"})
    names = ["one/maker/small", "ONE/maker/small", " quick", "maker/small"]
    assert len({catalog.resolve(name, agent) for name in names}) == 1


@pytest.mark.parametrize(
    ("name", "block", "advice"),
    [
        ("both", {}, "could be one/both or two/both"),
        ("nothing", {}, "Write it as provider/model"),
        ("", {}, "Write it as provider/model"),
        ("acme/llama", {}, "set models.providers.acme.baseUrl"),
        ("groq/llama", {}, "Set GROQ_API_KEY"),
        ("azure/prod", {}, "models.providers.azure.baseUrl"),
        ("openai/gpt-5", {}, "Set OPENAI_API_KEY"),
        ("anthropic/claude-opus-5", {}, "Set ANTHROPIC_API_KEY"),
        ("openai-codex/gpt-5", {}, "login that Turnkeeper does not support. Instead, set OPENAI"),
        ("p/m", {"baseUrl": URL, "api": "bedrock-converse-stream"}, "one of openai-completions"),
        ("p/m", {"baseUrl": URL, "auth": "oauth"}, "Put an API key in"),
        ("p/m", {"baseUrl": URL, "apiKey": "sk-ant-oat01-SECRET"}, "subscription"),
        ("p/m", {"baseUrl": URL, "apiKey": "SECRET\r\nhost: x"}, "line break"),
        ("p/m", {"baseUrl": URL, "headers": {"x": "SECRET\nb"}}, "not a valid HTTP header"),
        ("p/m", {"baseUrl": "me:SECRET@example.test"}, "models.providers.p.baseUrl must be a URL"),
        ("p/m", {"baseUrl": "http://example.test:99999"}, "must be a URL"),
        ("p/m", {"baseUrl": URL, "problem": "P_KEY is not set"}, "P_KEY is not set"),
    ],
)
def test_a_model_that_cannot_be_used_says_what_to_set(name, block, advice):
    catalog, agent = catalog_of({**TWO, "p": block})
    with pytest.raises(ConfigError, match=advice) as caught:
        catalog.resolve(name, agent)
    assert "SECRET" not in str(caught.value)
    assert refs(catalog.chain(agent)) == ["one/both"]


def test_an_unusable_fallback_is_skipped_with_one_log_line(caplog):
    catalog, agent = catalog_of(TWO, fallbacks=["openai/gpt-5", "two/both", "one/both"])
    assert refs(catalog.chain(agent)) == refs(catalog.chain(agent)) == ["one/both", "two/both"]
    assert ["OPENAI_API_KEY" in line for line in caplog.messages] == [True]


def test_a_sessions_own_choice_has_no_fallback():
    catalog, agent = catalog_of(TWO, fallbacks=["one/maker/small"])
    assert refs(catalog.chain(agent, "two/both")) == ["two/both"]


def test_the_default_is_the_programs_then_the_configs_then_a_keys_then_the_local_model(monkeypatch):
    monkeypatch.setattr(local, "is_installed", lambda: True)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "only the config's environment counts")
    key, own = {"OPENAI_API_KEY": "k"}, {"own/a": Flaky("a")}
    setups = [
        catalog_of(TWO, key, own=own),
        catalog_of(TWO, key),
        catalog_of({}, key),
        catalog_of(),
    ]
    chosen = [catalog.describe(agent).ref for catalog, agent in setups]
    assert chosen == ["own/a", "one/both", "openai/gpt-5.5", local.INFO.ref]
    notices = [catalog.default_notice(agent) for catalog, agent in setups]
    assert notices[0] is None
    assert "openai/gpt-5.5" in notices[2]
    assert "only for trying things out" in notices[3]


async def test_with_nothing_at_all_the_error_says_what_to_install_or_set(monkeypatch):
    monkeypatch.setattr(local, "is_installed", lambda: False)
    catalog, agent = catalog_of()
    assert (catalog.describe(agent), catalog.default_notice(agent), catalog.infos()) == (
        None,
        None,
        [],
    )
    with pytest.raises(ConfigError, match=r"OPENAI_API_KEY.*extra `local`"):
        await catalog.prepare(agent)


@pytest.mark.parametrize(
    ("name", "window"),
    [
        ("two/both", 9000),
        ("one/both", 128_000),
        ("anthropic/claude-haiku-4-5", 200_000),
        ("anthropic/claude-opus-4-20250514", 200_000),
        ("openrouter/anthropic/claude-opus-4.8", 1_000_000),
    ],
)
def test_a_window_is_described_without_a_key(name, window):
    catalog, agent = catalog_of(TWO)
    assert catalog.describe(agent, name).context_window == window


def test_every_named_model_is_listed_once():
    catalog, agent = catalog_of(TWO, fallbacks=["two/both", "no/such"], aliases={"o": "ollama/q"})
    listed = [info.ref for info in catalog.infos()]
    assert listed == ["one/both", "one/maker/small", "two/both", "ollama/q"]
    assert catalog.describe(agent, "no/such") is None


@pytest.mark.parametrize(
    ("ref", "path", "header", "value"),
    [
        ("openai/gpt-5", "/v1/chat/completions", "authorization", "Bearer key"),
        ("openrouter/maker/model", "/v1/chat/completions", "authorization", "Bearer key"),
        ("anthropic/claude-opus-5", "/v1/messages", "x-api-key", "key"),
        ("ollama/qwen3:8b", "/api/chat", "authorization", "Bearer key"),
    ],
)
async def test_built_in_providers_need_only_variables(provider, ref, path, header, value):
    name, _, model_id = ref.partition("/")
    environ = {
        f"{name.upper()}_API_KEY": "key\n",
        f"{name.upper()}_BASE_URL": f"{provider.base_url}/",
        "OLLAMA_HOST": f"127.0.0.1:{provider.port}",
    }
    catalog, agent = catalog_of({}, environ, primary=ref)
    assert (await ask(catalog.chain(agent)[0])).text == "re: hi"
    await catalog.aclose()
    assert (provider.paths, provider.requests[0]["model"]) == ([path], model_id)
    assert provider.headers[0][header] == value


@pytest.mark.parametrize(
    ("host", "authority"),
    [("", "127.0.0.1:11434"), ("box", "box:11434"), (":80", "127.0.0.1"), ("[::1]", "[::1]:11434")],
)
def test_ollamas_host_is_read_as_ollama_reads_it(host, authority):
    catalog, _ = catalog_of({}, {"OLLAMA_HOST": host})
    assert endpoint_of(catalog._config, "ollama").authority == authority


async def test_a_window_that_was_reported_or_corrected_shows_in_descriptions(provider):
    provider.documents["/v1/models"] = {"data": [{"id": "x"}, {"id": "m", "max_model_len": 8192}]}
    catalog, agent = catalog_of({"p": {"baseUrl": provider.base_url}}, primary="p/m")
    await catalog.prepare(agent)
    assert catalog.describe(agent).context_window == 8192
    provider.script(Fail(400, "prompt is too long: 5000 tokens > 4096 maximum"))
    with pytest.raises(ModelError):
        await call_with_fallback(catalog.chain(agent), ask)
    await catalog.aclose()
    assert [info.context_window for info in catalog.infos()] == [4096]


def test_slow_libraries_are_not_imported_for_a_direct_model():
    program = """
import sys
from tests.models.setting import catalog_of
catalog, agent = catalog_of({}, {"OPENAI_API_KEY": "k", "OPENAI_BASE_URL": "http://127.0.0.1:9"})
catalog.chain(agent)
print(*{"httpx2", "tenacity", "ctranslate2", "huggingface_hub"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""
