"""Each API's spelling of requests and events. Dialects do no I/O."""

from turnkeeper.models.dialects.anthropic import AnthropicMessages
from turnkeeper.models.dialects.dialect import Dialect
from turnkeeper.models.dialects.ollama import OllamaChat
from turnkeeper.models.dialects.openai import OpenAICompletions

DIALECTS: dict[str, type[Dialect]] = {
    "openai-completions": OpenAICompletions,
    "anthropic-messages": AnthropicMessages,
    "ollama": OllamaChat,
}
