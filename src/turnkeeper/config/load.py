"""Finds the config files and combines them with the environment into one `Config`."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from turnkeeper.config.agents import agent_list, read_agents, with_agent_list
from turnkeeper.config.files import absolute_path, read_settings
from turnkeeper.config.gateway import read_gateway
from turnkeeper.config.mcp import read_mcp
from turnkeeper.config.providers import read_models
from turnkeeper.config.reader import Reader
from turnkeeper.config.schema import (
    DEFAULT_MAX_CONCURRENT,
    CommandsConfig,
    Config,
    Positive,
    WriteLockConfig,
)
from turnkeeper.config.session import override_write_lock, read_session
from turnkeeper.config.toolpolicy import read_tool_policy
from turnkeeper.config.tree import Node, build, merge
from turnkeeper.config.variables import combine_environment

logger = logging.getLogger(__name__)

_CONFIG_NAMES = ("openclaw.json", "clawdbot.json", "moltbot.json")
"""OpenClaw's config file under each name that the program has had, newest first."""


def resolve_state_dir(state_dir: str | os.PathLike[str] | None, environ: Mapping[str, str]) -> Path:
    """`state_dir`, else `OPENCLAW_STATE_DIR`, else `~/.turnkeeper`, as an absolute path."""
    chosen = state_dir or environ.get("OPENCLAW_STATE_DIR", "").strip() or "~/.turnkeeper"
    return absolute_path(chosen, environ)


def config_file(state_dir: Path) -> Path:
    """The directory's `openclaw.json`, unless it has that file only under an older name."""
    paths = [state_dir / name for name in _CONFIG_NAMES]
    return next(filter(os.path.lexists, paths), paths[0])


def load_config(
    state_dir: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    environ: Mapping[str, str] | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Config:
    """Read `openclaw.json`, then `turnkeeper.json`, then `overrides`, then the environment.

    Writes nothing. Raises `ConfigError`, naming the file and the key.
    """
    process = os.environ if environ is None else environ
    state_dir = resolve_state_dir(state_dir, process)
    named = path or process.get("OPENCLAW_CONFIG_PATH", "").strip()
    path = absolute_path(named, process) if named else config_file(state_dir)

    files = dict.fromkeys([path, path.with_name("turnkeeper.json")] if path.name else [path])
    layers = [
        read_settings(file) for file in files if os.path.lexists(file) or (named and file == path)
    ]
    root = Node({}, str(path))
    for layer in [*layers, build(overrides or {}, "config overrides")]:
        if not isinstance(layer.value, dict):
            raise layer.error("expected an object")
        root = merge(root, with_agent_list(layer))

    variables = combine_environment(process, state_dir / ".env", root["env"])
    reader = Reader(variables, path.parent, root["secrets"])
    try:
        config = _read_config(reader, root, state_dir, path)
    finally:  # A misspelt key is often the cause of the error.
        for warning in reader.warnings:
            logger.warning("%s", warning)
    if config.ignored:
        logger.info("OpenClaw settings that have no effect here: %s", ", ".join(config.ignored))
    in_code = agent_list(build(overrides or {}, "config overrides")["agents"])
    return replace(config, agents_from_code=in_code.is_set)


def write_lock_config(environ: Mapping[str, str]) -> WriteLockConfig:
    """The lock's timings for a process that has no config."""
    return override_write_lock(WriteLockConfig(), environ)


def _read_config(reader: Reader, root: Node, state_dir: Path, path: Path) -> Config:
    agents, default_agent_id = read_agents(reader, root["agents"], state_dir)
    config = reader.section(
        Config,
        root,
        ["env", "secrets", "$schema", "meta", "wizard"],
        state_dir=state_dir,
        path=path,
        environ=dict(reader.environ),
        agents=agents,
        default_agent_id=default_agent_id,
        max_concurrent=reader.optional(
            Positive, root["agents"]["defaults"]["maxConcurrent"], DEFAULT_MAX_CONCURRENT
        ),
        models=read_models(reader, root["models"], agents.values()),
        session=read_session(reader, root["session"], state_dir, agents),
        gateway=read_gateway(reader, root["gateway"]),
        tools=read_tool_policy(reader, root["tools"]),
        mcp=read_mcp(reader, root["mcp"]),
        commands=_read_commands(reader, root["commands"]),
    )
    return replace(config, ignored=tuple(sorted(reader.ignored)))


def _read_commands(reader: Reader, node: Node) -> CommandsConfig:
    commands = reader.section(CommandsConfig, node, ["text"])
    if not commands.owner_allow_from:
        owners = [
            str(sender)
            if channel == "*"
            else f"{channel}:{str(sender).removeprefix(f'{channel}:')}"
            for channel, senders in commands.allow_from.items()
            for sender in senders
            if sender != "*"
        ]
        commands = replace(commands, owner_allow_from=tuple(owners))
    # With `text: false`, no sender's text is a command.
    return (
        commands if reader.optional(bool, node["text"], True) else replace(commands, allow_from={})
    )
