"""A strict stand-in for every provider at once, and a config that has models on each."""

import json
import re
from contextlib import ExitStack, contextmanager

from msgspec.structs import replace

from tests.mock_provider import MockProvider
from tests.vendors.checks import VENDORS
from turnkeeper.models.providers import BUILT_IN

MODELS = (
    "openai/gpt-6.2",
    "openai/gpt-4.1",
    "chat/gpt-5.6",
    "chat/gpt-5.5",
    "azure/support-prod",
    "anthropic/claude-haiku-4-5",
    "anthropic/claude-sonnet-4-6",
    "anthropic/claude-sonnet-5-5",
    "anthropic/claude-opus-5-5",
    "google/gemini-3.8-pro",
    "deepseek/deepseek-v4-pro",
    "moonshot/kimi-k2.6",
    "moonshot/kimi-k3",
    "mistral/mistral-large-latest",
    "groq/openai/gpt-oss-120b",
    "groq/qwen/qwen3-32b",
    "xai/grok-4.5",
    "openrouter/anthropic/claude-sonnet-5.5",
    "openrouter/auto",
    "ollama/qwen3",
)


class StandIns:
    def __init__(self, servers):
        self.servers = servers

    def providers(self):
        """`models.providers`, with only addresses, keys, and what no model's name can tell."""
        blocks = {name: {"baseUrl": s.base_url, "apiKey": "k"} for name, s in self.servers.items()}
        blocks["openai"]["baseUrl"] = re.sub(
            r"127\.0\.0\.1", "localhost", blocks["openai"]["baseUrl"]
        )
        blocks["chat"] = blocks["openai"] | {"api": "openai-completions"}
        blocks["ollama"]["models"] = [{"id": "qwen3", "contextWindow": 100_000}]
        blocks["azure"]["models"] = [{"id": "support-prod", "reasoning": False}]
        return blocks

    def server_of(self, ref):
        return self.servers[ref.partition("/")[0].replace("chat", "openai")]

    def respond_with(self, respond):
        for server in self.servers.values():
            server.respond = respond

    def assert_nothing_was_refused(self):
        refused = [each for server in self.servers.values() for each in server.refused]
        assert not refused, json.dumps(refused[0])[:6000]


@contextmanager
def open_stand_ins(monkeypatch, sdk_types=None):
    """`localhost` stands for OpenAI's own host, on which its rules depend."""
    monkeypatch.setitem(BUILT_IN, "openai", replace(BUILT_IN["openai"], hosts="localhost"))
    with ExitStack() as stack:
        servers = {name: MockProvider(vendor=name, sdk_types=sdk_types) for name in VENDORS}
        yield StandIns({name: stack.enter_context(server) for name, server in servers.items()})
