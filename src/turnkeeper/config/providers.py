"""Reads `models.providers`. A missing key stops a start only if an agent needs that provider."""

from collections.abc import Iterable

from msgspec.structs import replace

from turnkeeper.config.reader import Reader
from turnkeeper.config.schema import (
    AgentConfig,
    ModelConfig,
    ModelsConfig,
    Positive,
    ProviderConfig,
)
from turnkeeper.config.tree import Node, merge
from turnkeeper.config.variables import UnresolvedError

_INHERITED_BY_MODELS = ("contextWindow", "contextTokens", "maxTokens")


def read_models(reader: Reader, node: Node, agents: Iterable[AgentConfig]) -> ModelsConfig:
    in_use = {name for agent in agents for name in _providers_of(agent)}
    providers = {}
    for name, block in node["providers"].members.items():
        if not block.is_set:
            continue
        models: tuple[ModelConfig, ...] = ()
        try:
            models = tuple(_read_model(reader, block, model) for model in block["models"].elements)
            _check_route(block)
            providers[name] = reader.section(
                ProviderConfig, block, _INHERITED_BY_MODELS, models=models
            )
        except UnresolvedError as error:
            if name.lower() in in_use:
                raise
            # Its address stays as written, lest a built-in one of the same name take its place.
            address = str(block["baseUrl"].value or "") or None
            providers[name] = ProviderConfig(address, models=models, problem=str(error))
    return reader.section(ModelsConfig, node, providers=providers)


def _check_route(node: Node) -> None:
    """Ignoring one of these would send conversations somewhere that the user did not choose."""
    if node["request"]["proxy"]["url"].is_set:
        raise UnresolvedError(node["request"]["proxy"], "a proxy per provider is not supported")
    for model in node["models"].elements:
        if model["baseUrl"].value not in (None, node["baseUrl"].value):
            raise UnresolvedError(model["baseUrl"], "give this model a provider of its own")


def _read_model(reader: Reader, provider: Node, node: Node) -> ModelConfig:
    node = merge(provider.holding({key: provider[key] for key in _INHERITED_BY_MODELS}), node)
    model = reader.section(ModelConfig, node, ["contextTokens"])
    cap = reader.optional(Positive, node["contextTokens"])
    return replace(model, context_window=min(cap, model.context_window or cap)) if cap else model


def _providers_of(agent: AgentConfig) -> set[str]:
    aliases = {
        options.alias.lower(): name for name, options in agent.models.items() if options.alias
    }
    names = [agent.model.primary, *agent.model.fallbacks, agent.compaction.model]
    if agent.compaction.memory_flush.enabled:
        names.append(agent.compaction.memory_flush.model)
    if agent.heartbeat.every:
        names.append(agent.heartbeat.model)
    return {aliases.get(name.lower(), name).partition("/")[0].lower() for name in names if name}
