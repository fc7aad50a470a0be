"""Whether each model that the config names can be used. No provider is called."""

from collections.abc import Iterator
from typing import NamedTuple

from turnkeeper.admin.findings import Finding
from turnkeeper.config.schema import AgentConfig, Config
from turnkeeper.errors import ConfigError
from turnkeeper.models.catalog import Catalog


class _Use(NamedTuple):
    """One place in the config that names a model."""

    name: str
    role: str
    is_needed: bool = True
    """False for a model that is only on offer, for a session to choose."""


async def unusable_models(config: Config) -> list[Finding]:
    """Resolve every configured model as a runtime would, and report those that fail.

    Returns:
        One finding for each model: a problem if an agent needs it, and otherwise a note.
    """
    catalog = Catalog(config)
    failed: dict[tuple[str, str], list[tuple[AgentConfig, _Use]]] = {}
    for agent in config.agents.values():
        for use in _uses(config, agent):
            try:
                catalog.resolve(use.name, agent)
            except ConfigError as error:
                failed.setdefault((use.name, str(error)), []).append((agent, use))
    await catalog.aclose()
    findings = []
    for (name, why), uses in failed.items():
        needs = tuple(f"{use.role} of agent {agent.id}" for agent, use in uses if use.is_needed)
        message = f"The model {name} cannot be used. {why}"
        findings.append(Finding("model", "problem" if needs else "note", message, needs))
    return findings


def _uses(config: Config, agent: AgentConfig) -> Iterator[_Use]:
    listed = [
        f"{provider}/{model.id}"
        for provider, block in config.models.providers.items()
        for model in block.models
    ]
    by_role = {
        "primary model": agent.model.primary or next(iter(listed), None),
        "compaction model": agent.compaction.model,
        "memory flush model": agent.compaction.memory_flush.model,
        "heartbeat model": agent.heartbeat.model,
    }
    yield from (_Use(name, role) for role, name in by_role.items() if name)
    yield from (_Use(name, "fallback") for name in agent.model.fallbacks)
    yield from (_Use(name, "choice", is_needed=False) for name in (*agent.models, *listed))
