"""The agents that a program gave in code, noted so that commands which lack the code see them.

Only what a listing needs is noted: settings given in code may hold secrets. All of this blocks.
"""

import logging
import os
from pathlib import Path

import msgspec
from msgspec.structs import replace

from turnkeeper.config.schema import AgentConfig, Config, ModelChoice
from turnkeeper.disk import Disk
from turnkeeper.errors import TurnkeeperError
from turnkeeper.storage.backups import replace_file
from turnkeeper.storage.format.layout import Layout

logger = logging.getLogger(__name__)


class _Agent(msgspec.Struct, frozen=True, omit_defaults=True):
    workspace: str
    model: str | None = None
    default: bool = False


def note_given_agents(config: Config, disk: Disk) -> None:
    """Replace the note with the agents of `config`. A failure is only logged."""
    agents = {
        name: _Agent(str(agent.workspace), agent.model.primary, name == config.default_agent_id)
        for name, agent in config.agents.items()
    }
    _write(config, disk, agents)


def forget_given_agent(config: Config, disk: Disk, agent_id: str) -> None:
    """Take a deleted agent out of the note."""
    if (agents := _read(config, disk)).pop(agent_id, None):
        _write(config, disk, agents)


def with_given_agents(config: Config, disk: Disk) -> Config:
    """`config` from the files, with the agents that its directory's program last gave in code."""
    agents, default_id = dict(config.agents), config.default_agent_id
    for name, noted in _read(config, disk).items():
        if name not in agents:
            like: AgentConfig = config.agents[config.default_agent_id]
            model = ModelChoice(noted.model) if noted.model else like.model
            agents[name] = AgentConfig(name, Path(noted.workspace), model=model, tools=like.tools)
        default_id = name if noted.default and list(config.agents) == ["main"] else default_id
    return replace(config, agents=agents, default_agent_id=default_id)


def _path(config: Config) -> str:
    return f"{Layout(config.state_dir).own}/agents.json"


def _read(config: Config, disk: Disk) -> dict[str, _Agent]:
    try:
        found = disk.read(_path(config), "read-link")
        return msgspec.json.decode(found[0], type=dict[str, _Agent]) if found else {}
    except (OSError, TurnkeeperError, msgspec.DecodeError) as error:
        logger.warning("%s is passed over: %s", _path(config), error)
        return {}


def _write(config: Config, disk: Disk, agents: dict[str, _Agent]) -> None:
    try:
        if agents != _read(config, disk):
            disk.make_folder(os.path.dirname(_path(config)))
            own = f"{_path(config)}.{disk.pid}"  # A web server's workers all write it at once.
            replace_file(disk, own, msgspec.json.encode(agents))
            disk.rename(own, _path(config))
    except (OSError, TurnkeeperError) as error:
        logger.warning("Commands will not see the agents that were given in code: %s", error)
