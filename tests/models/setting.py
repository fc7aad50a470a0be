"""Short ways to set up a catalog and to call a model."""

from pathlib import Path

import msgspec
import pytest
import trio

from turnkeeper.config.schema import AgentConfig, Config, ModelChoice, ModelOptions, ModelsConfig
from turnkeeper.errors import ModelError
from turnkeeper.models.catalog import Catalog
from turnkeeper.models.model import Completion, ModelInfo, ModelRequest, ToolSpec
from turnkeeper.transcript.messages import AssistantMessage, Text, UserMessage

FIND = ToolSpec("find", "Find an order.", {"type": "object", "properties": {}})


def catalog_of(providers=None, environ=None, *, primary=None, fallbacks=(), aliases=None, own=None):
    agent = AgentConfig(
        "main",
        Path("workspace"),
        model=ModelChoice(primary, tuple(fallbacks)),
        models={ref: ModelOptions(alias) for alias, ref in (aliases or {}).items()},
    )
    config = Config(
        Path("state"),
        Path("state/openclaw.json"),
        {"main": agent},
        models=msgspec.convert({"providers": providers or {}}, ModelsConfig),
        environ=environ or {},
    )
    return Catalog(config, own or {}), agent


async def ask(model, *messages, system="", on_text=lambda text: None, **options):
    messages = [UserMessage(m) if isinstance(m, str) else m for m in messages or ["hi"]]
    return await model.complete(ModelRequest(system, messages, **options), on_text)


async def failure(model, *messages, **options):
    with pytest.raises(ModelError) as caught:
        await ask(model, *messages, **options)
    return caught.value


def said_by(model, *blocks, **fields):
    info = model.info
    return AssistantMessage(blocks, api=info.api, provider=info.provider, model=info.id, **fields)


class Flaky:
    """Raises its errors in order, and then answers with its name."""

    def __init__(self, name, *errors):
        self.info = ModelInfo("own", name, context_window=8000)
        self.errors = list(errors)
        self.called_at = []

    async def complete(self, request, on_text):
        self.called_at.append(trio.current_time())
        await trio.lowlevel.checkpoint()
        if self.errors:
            raise self.errors.pop(0)
        return Completion((Text(self.info.id),))
