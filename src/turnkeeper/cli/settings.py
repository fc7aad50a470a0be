"""The settings of a command that looks at a state directory, without the program that runs it."""

from turnkeeper.config.load import load_config
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.storage.given_agents import with_given_agents


def load_settings(state_dir: str | None) -> Config:
    """Those in the files, with the agents that the program gave in code."""
    return with_given_agents(load_config(state_dir), Disk())
