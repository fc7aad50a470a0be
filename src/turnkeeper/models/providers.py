"""From settings and the environment to where a model is, and what is known of it."""

import base64
import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import msgspec
from msgspec.structs import asdict, replace

from turnkeeper.config.schema import Config, ModelConfig, Params, ProviderConfig
from turnkeeper.errors import ConfigError
from turnkeeper.models.model import ModelInfo
from turnkeeper.models.published import look_up
from turnkeeper.models.rules import Rules, rules_for

APIS = ("openai-completions", "openai-responses", "anthropic-messages", "ollama")
SILENCE_SECONDS = 300
_OLLAMA_PORT = 11434
_GEMINI_API = "google-generative-ai"
_SERVED_AS = {_GEMINI_API: "openai-completions", "azure-openai-responses": "openai-responses"}
"""OpenClaw's other names for APIs, and the API that reaches the same models."""


class BuiltIn(msgspec.Struct, frozen=True):
    """A provider that works with no block in the config. `rules` has what its models accept."""

    base_url: str
    """Empty if each customer has an address of their own."""
    hosts: str
    """A pattern for the hosts that are this provider's, whatever a config calls it."""
    default_model: str | None = None
    """Used when its key is all that is set."""
    api: str = "openai-completions"
    responses_for: str | None = None
    """A pattern for the models that use the Responses API, at the provider's own hosts."""
    key_variables: tuple[str, ...] = ()
    """By default, `<NAME>_API_KEY`."""
    url_variables: tuple[str, ...] = ()
    """By default, `<NAME>_BASE_URL`."""
    key_header: str = ""
    """Where the key goes, if not where the API has it."""
    paths: Mapping[str, str] = {}
    """Paths that people give as the base, and the one that is meant."""


_GEMINI_PATHS = dict.fromkeys(("", "/v1beta"), "/v1beta/openai")

BUILT_IN = {
    "anthropic": BuiltIn(
        "https://api.anthropic.com",
        r"api\.anthropic\.com",
        "claude-sonnet-5-5",
        "anthropic-messages",
    ),
    "openai": BuiltIn(
        "https://api.openai.com/v1", r"(\w+\.)?api\.openai\.com", "gpt-5.5", responses_for=""
    ),
    "openrouter": BuiltIn("https://openrouter.ai/api/v1", r"openrouter\.ai", "openrouter/auto"),
    "google": BuiltIn(
        "https://generativelanguage.googleapis.com/v1beta/openai",
        r"generativelanguage\.googleapis\.com",
        "gemini-3.6-flash",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        paths=_GEMINI_PATHS,
    ),
    "deepseek": BuiltIn("https://api.deepseek.com", r"api\.deepseek\.com", "deepseek-v4-pro"),
    "moonshot": BuiltIn("https://api.moonshot.ai/v1", r"api\.moonshot\.(ai|cn)", "kimi-k2.6"),
    "mistral": BuiltIn("https://api.mistral.ai/v1", r"\w+\.mistral\.ai", "mistral-large-latest"),
    "groq": BuiltIn("https://api.groq.com/openai/v1", r"api\.groq\.com", "openai/gpt-oss-120b"),
    "xai": BuiltIn("https://api.x.ai/v1", r"api\.x\.ai", "grok-4.3"),
    "azure": BuiltIn(
        "",
        r".*\.(openai|cognitiveservices|services\.ai)\.azure\.com",
        responses_for=r"gpt-[5-9]|o\d",
        key_variables=("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
        url_variables=("AZURE_OPENAI_BASE_URL", "AZURE_OPENAI_ENDPOINT"),
        key_header="api-key",
        paths=dict.fromkeys(("", "/openai"), "/openai/v1"),
    ),
    "ollama": BuiltIn(
        f"http://127.0.0.1:{_OLLAMA_PORT}", "", api="ollama", url_variables=("OLLAMA_HOST",)
    ),
}
_UNKNOWN = BuiltIn("", "")

LOGINS = {
    "openai-codex": "set OPENAI_API_KEY and use openai/<model>",
    "codex": "set OPENAI_API_KEY and use openai/<model>",
    "claude-cli": "set ANTHROPIC_API_KEY and use anthropic/<model>",
    "anthropic-vertex": "set ANTHROPIC_API_KEY and use anthropic/<model>",
    **dict.fromkeys(
        ("github-copilot", "google-gemini-cli", "google-vertex", "amazon-bedrock"),
        "set OPENROUTER_API_KEY and use openrouter/<maker>/<model>",
    ),
}
"""OpenClaw's providers that sign in without an API key, and what to do instead."""


class Endpoint(msgspec.Struct, frozen=True):
    """Where one provider listens, and what it must be shown."""

    provider: str
    scheme: str
    host: str
    port: int
    path: str
    query: str
    api_key: str | None
    key_setting: str
    """Where the user sets the key, in words."""
    headers: Mapping[str, str]
    secrets: tuple[str, ...]
    """Everything that no message may repeat."""
    silence_seconds: float
    key_header: str = ""
    """Where the key goes, if not where the API has it."""

    def __repr__(self) -> str:  # It holds credentials.
        return f"<Endpoint of {self.provider}>"

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _default_port(self.scheme) else f"{host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        if address := _address(self.host):
            return address.is_loopback or address.is_unspecified
        return self.host == "localhost" or self.host.endswith(".localhost")

    @property
    def is_local(self) -> bool:
        """Whether it is on this machine or its network, as self-hosted servers are."""
        if address := _address(self.host):
            return not address.is_global
        return "." not in self.host or self.host.endswith((".localhost", ".local", ".internal"))


class Description(msgspec.Struct, frozen=True):
    """All that is known of a model without calling it."""

    info: ModelInfo
    settings: ModelConfig
    """Its `params` are the merged ones."""
    rules: Rules


def key_variables(provider: str) -> tuple[str, ...]:
    """The variables that may hold a provider's key, the usual one first."""
    usual = re.sub(r"\W", "_", provider).upper() + "_API_KEY"
    return BUILT_IN.get(provider, _UNKNOWN).key_variables or (usual,)


def key_in_environment(provider: str, environ: Mapping[str, str]) -> str:
    """The provider's key, or `""`."""
    return next(filter(None, (environ.get(v, "").strip() for v in key_variables(provider))), "")


def merged(*layers: Params) -> Params:
    """Each key's value from the last layer that sets it."""
    values = {k: value for each in layers for k, value in asdict(each).items() if value is not None}
    return Params(**values)


def describe(config: Config, provider: str, model_id: str, params: Params) -> Description:
    """A model by the config first, then by the tables. `params` are the agent's."""
    block = _block(config, provider)
    model = next((m for m in block.models if m.id == model_id), ModelConfig(model_id))
    model = replace(model, params=merged(block.params, model.params, params))
    try:
        url = _base_url(config, provider)
    except ConfigError:
        url = urlsplit("")  # `endpoint_of` reports it, if the model is ever called.
    owner = _owner(url)
    api = model.api or block.api
    if not api:
        usual = BUILT_IN.get(provider, _UNKNOWN).api
        pattern = BUILT_IN[owner].responses_for if owner else None
        api = "openai-responses" if pattern is not None and re.match(pattern, model_id) else usual
    family = _family(provider, url, api)
    api = _SERVED_AS.get(api, api)
    rules = rules_for(family, api, model_id, model.compat)
    if model.reasoning is not None:
        rules = replace(rules, reasoning=model.reasoning)
    if model.input is not None and not rules.requires_string_content:
        rules = replace(rules, supports_images="image" in model.input)
    if model.input and {"pdf", "document", "file"} & {*model.input}:
        rules = replace(rules, pdf_part=rules.pdf_part or "file")
    elif not rules.supports_images or (rules.may_ignore_pdfs and model.input is None):
        rules = replace(rules, pdf_part=None)  # A model reads a PDF's pages as pictures.
    is_long = model.params.cache_retention == "long"
    published = look_up(provider, model_id, block.base_url, caches_for_an_hour=is_long)
    info = ModelInfo(
        provider,
        model_id,
        api=api,
        context_window=model.context_window or published.context_window,
        max_output_tokens=model.params.max_tokens or model.max_tokens or rules.max_output_tokens,
        supports_tools=rules.supports_tools,
        supports_images=rules.supports_images,
        reasoning=rules.reasoning,
        prices=model.cost or published.prices,
        window_is_configured=model.context_window is not None,
    )
    return Description(info, model, rules)


def endpoint_of(config: Config, provider: str) -> Endpoint:
    """Raises `ConfigError`, which says what to set."""
    block, built_in = _block(config, provider), BUILT_IN.get(provider)
    if block.problem:
        raise ConfigError(block.problem)
    setting, variable = f"models.providers.{provider}", key_variables(provider)[0]
    key_setting = f"{setting}.apiKey" if block.api_key else f"{variable} or {setting}.apiKey"
    environ, url = config.environ, _base_url(config, provider)
    key = (
        _api_key(block.api_key, environ) if block.api_key else key_in_environment(provider, environ)
    )
    known = BUILT_IN.get(_family(provider, url, block.api), _UNKNOWN)

    if block.auth not in (None, "api-key", "token") or key.startswith("sk-ant-oat"):
        raise ConfigError(
            f"The provider {provider} is set to sign in with a subscription or a cloud account, "
            f"which Turnkeeper does not support. Put an API key in {key_setting}, and remove "
            f"{setting}.auth if it is set."
        )
    if built_in and _owner(url) and not key and not block.headers:
        raise ConfigError(f"The provider {provider} has no API key. Set {variable}.")

    headers = {name.lower(): value.strip() for name, value in block.headers.items()}
    password = unquote(url.password or "")
    if url.username:
        login = base64.b64encode(f"{unquote(url.username)}:{password}".encode()).decode()
        headers.setdefault("authorization", f"Basic {login}")
    if not _is_header_text(key):
        raise ConfigError(f"The key in {key_setting} has a line break or a non-ASCII character.")
    for name, value in headers.items():
        if not (re.fullmatch(r"[a-z0-9_.-]+", name) and _is_header_text(value)):
            raise ConfigError(f"{setting}.headers: {name!r} is not a valid HTTP header.")

    others = [*headers.values(), *dict(parse_qsl(url.query)).values()]
    secrets = {key, password, *(word for text in others for word in text.split() if len(word) > 7)}
    usual_port = _default_port(url.scheme)
    return Endpoint(
        provider,
        url.scheme,
        (url.hostname or "").encode("idna").decode(),
        url.port or usual_port,
        known.paths.get(url.path, url.path),
        url.query,
        key or None,
        key_setting,
        headers,
        tuple(sorted(secrets - {""}, key=len, reverse=True)),
        block.timeout_seconds or SILENCE_SECONDS,
        "authorization" if block.auth_header else known.key_header,
    )


def _owner(url: SplitResult) -> str | None:
    """The built-in provider whose host this is."""
    host = url.hostname or "?"
    return next((name for name, known in BUILT_IN.items() if re.fullmatch(known.hosts, host)), None)


def _family(provider: str, url: SplitResult, api: str | None) -> str:
    """Whose rules apply. Any server may stand behind the name `openai`, but not the others."""
    if api == _GEMINI_API:
        return "google"
    is_named = provider in BUILT_IN and provider not in ("openai", "ollama")
    return _owner(url) or (provider if is_named else "other")


def _block(config: Config, provider: str) -> ProviderConfig:
    return config.models.providers.get(provider) or ProviderConfig()


def _api_key(written: str, environ: Mapping[str, str]) -> str:
    """OpenClaw lets `apiKey` be the name of a variable."""
    if re.fullmatch(r"[A-Z][A-Z0-9_]*_(KEY|TOKEN)", written):
        return environ.get(written, "").strip()
    return written.strip()


def _base_url(config: Config, provider: str) -> SplitResult:
    setting = f"models.providers.{provider}.baseUrl"
    text = _block(config, provider).base_url or ""
    if not text and (built_in := BUILT_IN.get(provider)):
        text = built_in.base_url
        for variable in reversed(built_in.url_variables or (f"{provider.upper()}_BASE_URL",)):
            if written := config.environ.get(variable, "").strip():
                setting, text = variable, written
        if setting == "OLLAMA_HOST" and "://" not in text:  # Ollama takes `host` or `host:port`.
            port = "" if re.search(r":\d+$", text) else f":{_OLLAMA_PORT}"
            text = f"http://{'127.0.0.1' if text.startswith(':') else ''}{text}{port}"
    try:
        url = urlsplit(text.strip().rstrip("/"))
        if (
            url.scheme in ("http", "https")
            and url.port != 0
            and (url.hostname or "").encode("idna")
        ):
            return url
    except ValueError:
        pass
    # The text is not repeated, because it may hold a password.
    raise ConfigError(f"{setting} must be a URL such as https://api.example.com/v1.")


def _is_header_text(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _default_port(scheme: str) -> int:
    return 443 if scheme == "https" else 80


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
