"""From settings and the environment to where a model is, and what is known of it."""

import base64
import ipaddress
import re
from collections.abc import Mapping
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import msgspec

from turnkeeper.config.schema import Config, ModelConfig, ProviderConfig
from turnkeeper.errors import ConfigError
from turnkeeper.models.known import traits_of
from turnkeeper.models.model import ModelInfo

APIS = ("openai-completions", "anthropic-messages", "ollama")
SILENCE_SECONDS = 300
_OLLAMA_PORT = 11434


class BuiltIn(msgspec.Struct, frozen=True):
    """A provider that works with no block in the config."""

    api: str
    base_url: str
    url_variable: str
    default_model: str | None = None
    """Used when its key is all that is set. Only a provider that needs a key has one."""


BUILT_IN = {
    "anthropic": BuiltIn(
        "anthropic-messages", "https://api.anthropic.com", "ANTHROPIC_BASE_URL", "claude-sonnet-5-5"
    ),
    "openai": BuiltIn(
        "openai-completions", "https://api.openai.com/v1", "OPENAI_BASE_URL", "gpt-5.5"
    ),
    "openrouter": BuiltIn(
        "openai-completions",
        "https://openrouter.ai/api/v1",
        "OPENROUTER_BASE_URL",
        "openrouter/auto",
    ),
    "ollama": BuiltIn("ollama", f"http://127.0.0.1:{_OLLAMA_PORT}", "OLLAMA_HOST"),
}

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


def key_variable(provider: str) -> str:
    return re.sub(r"\W", "_", provider).upper() + "_API_KEY"


def listed_model(config: Config, provider: str, model_id: str) -> ModelConfig | None:
    return next((m for m in _block(config, provider).models if m.id == model_id), None)


def model_info(config: Config, provider: str, model_id: str) -> ModelInfo:
    """The config first, then the catalogue."""
    traits, listed = traits_of(model_id), listed_model(config, provider, model_id)
    model = listed or ModelConfig(model_id)
    usual_api = BUILT_IN[provider].api if provider in BUILT_IN else APIS[0]
    return ModelInfo(
        provider,
        model_id,
        api=model.api or _block(config, provider).api or usual_api,
        context_window=model.context_window or traits.context_window,
        max_output_tokens=model.max_tokens or traits.max_output_tokens,
        supports_tools=model.compat.supports_tools,
        supports_images=traits.supports_images if model.input is None else "image" in model.input,
        reasoning=traits.reasoning if model.reasoning is None else model.reasoning,
        prices=model.cost,
    )


def endpoint_of(config: Config, provider: str) -> Endpoint:
    """Raises `ConfigError`, which says what to set."""
    block, built_in = _block(config, provider), BUILT_IN.get(provider)
    if block.problem:
        raise ConfigError(block.problem)
    setting, variable = f"models.providers.{provider}", key_variable(provider)
    key_setting = f"{setting}.apiKey" if block.api_key else f"{variable} or {setting}.apiKey"
    key = _api_key(block.api_key or variable, config.environ)
    url = _base_url(config, provider)

    if block.auth not in (None, "api-key", "token") or key.startswith("sk-ant-oat"):
        raise ConfigError(
            f"The provider {provider} is set to sign in with a subscription or a cloud account, "
            f"which Turnkeeper does not support. Put an API key in {key_setting}, and remove "
            f"{setting}.auth if it is set."
        )
    is_hosted = built_in and built_in.default_model and url.geturl() == built_in.base_url
    if is_hosted and not key and not block.headers:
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
        url.path.rstrip("/"),
        url.query,
        key or None,
        key_setting,
        headers,
        tuple(sorted(secrets - {""}, key=len, reverse=True)),
        block.timeout_seconds or SILENCE_SECONDS,
    )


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
        setting = built_in.url_variable
        text = config.environ.get(setting, "").strip() or built_in.base_url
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
