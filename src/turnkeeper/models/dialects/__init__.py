"""Each API's spelling of requests and events. Dialects do no I/O."""

from turnkeeper.models.dialects.anthropic import AnthropicMessages
from turnkeeper.models.dialects.dialect import Dialect
from turnkeeper.models.dialects.ollama import OllamaChat
from turnkeeper.models.dialects.openai import OpenAICompletions
from turnkeeper.models.dialects.responses import OpenAIResponses

DIALECTS: dict[str, type[Dialect]] = {
    "openai-completions": OpenAICompletions,
    "openai-responses": OpenAIResponses,
    "anthropic-messages": AnthropicMessages,
    "ollama": OllamaChat,
}
