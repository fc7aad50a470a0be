"""Each API's spelling of requests and events. Dialects do no I/O."""

from importlib import import_module

from turnkeeper.models.dialects.dialect import Dialect

_PLACES = {
    "openai-completions": ("openai", "OpenAICompletions"),
    "openai-responses": ("responses", "OpenAIResponses"),
    "anthropic-messages": ("anthropic", "AnthropicMessages"),
    "ollama": ("ollama", "OllamaChat"),
}


def dialect_of(api: str) -> type[Dialect]:
    """The dialect of a provider's `api` setting. Most programs use one, so it is imported here."""
    module, name = _PLACES[api]
    dialect: type[Dialect] = getattr(import_module(f"{__name__}.{module}"), name)
    return dialect
