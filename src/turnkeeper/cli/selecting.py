"""From the agents, stores and keys that a person types to those of a state directory."""

from collections.abc import Callable
from pathlib import Path

import click

from turnkeeper.cli.options import agent_option
from turnkeeper.config.schema import Config
from turnkeeper.runtime.background.maintenance.sweep import chosen_agents
from turnkeeper.sessions.keys import agent_of, canonical_key


def store_options(command: Callable[..., None]) -> Callable[..., None]:
    path = click.Path(dir_okay=False, resolve_path=True, path_type=Path)
    command = click.option("--store", type=path, help="This sessions.json.")(command)
    command = click.option("--all-agents", is_flag=True, help="Every agent.")(command)
    return agent_option(command)


def agent_ids(config: Config, agent: str | None, all_agents: bool, store: Path | None) -> list[str]:
    if sum([agent is not None, all_agents, store is not None]) > 1:
        raise click.UsageError("Give only one of --agent, --all-agents and --store.")
    chosen = config.default_agent_id if agent is None else agent
    return chosen_agents(config, None if all_agents else [chosen])


def session_key(config: Config, typed: str, agent: str | None) -> str:
    key = canonical_key(typed, config, agent)
    chosen_agents(config, [agent_of(key)])
    return key
