"""From the agents and keys that a person types to those of a state directory."""

from turnkeeper.config.schema import Config
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions.keys import agent_of, canonical_key


def agent_id(config: Config, typed: str | None) -> str:
    chosen = config.default_agent_id if typed is None else typed.strip().lower()
    if chosen not in config.agents:
        known = ", ".join(config.agents)
        raise InvalidRequestError(f"There is no agent {typed!r}; there is {known}.")
    return chosen


def session_key(config: Config, typed: str, agent: str | None) -> str:
    key = canonical_key(typed, config, agent)
    agent_id(config, agent_of(key))
    return key
