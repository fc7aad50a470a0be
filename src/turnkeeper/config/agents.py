"""Reads `agents`: each entry of the list, laid over the defaults."""

import re
from collections.abc import Container
from pathlib import Path

from msgspec.structs import replace

from turnkeeper.config.reader import Reader
from turnkeeper.config.schema import ActiveHours, AgentConfig, CompactionConfig, ModelChoice
from turnkeeper.config.toolpolicy import read_tool_policy
from turnkeeper.config.tree import Node, as_model_choice, merge

_MAX_AUDIT_RETRIES = 3


def agent_list(agents: Node) -> Node:
    """The agents as a list. OpenClaw 2026.9 writes `entries`, an object whose keys are the ids."""
    entries = agents["entries"]
    if not entries.is_set:
        return agents["list"]
    if agents["list"].is_set:
        raise entries.error("write the agents either here or in agents.list, not in both")
    return entries.holding(
        [entry.updated(id=entry.holding(name)) for name, entry in entries.members.items()]
    )


def with_agent_list(root: Node) -> Node:
    """One file's settings with its agents under `agents.list`, so that files can be merged."""
    agents = root["agents"]
    if not agents["entries"].is_set:
        return root
    return root.updated(agents=agents.without("entries").updated(list=agent_list(agents)))


def read_agents(reader: Reader, node: Node, state_dir: Path) -> tuple[dict[str, AgentConfig], str]:
    """The agents by id, and the id of the default one."""
    reader.note_leftovers(node, ["defaults", "list"], ["ownership"])
    defaults = node["defaults"].without("maxConcurrent")
    home = reader.optional(Path, defaults["workspace"])
    # A wrong default is an error even while every agent overrides it.
    main = _read_agent(reader, defaults, "main", home or state_dir / "workspace")
    entries: dict[str, Node] = {}
    for entry in node["list"].elements:
        if entries.setdefault(_read_id(reader, entry["id"]), entry) is not entry:
            raise entry["id"].error("an earlier agent has the same id")
    if not entries:
        return {"main": main}, "main"

    marked = [name for name, entry in entries.items() if reader.optional(bool, entry["default"])]
    marked += _named(reader, defaults["systemAgent"]["agentId"], entries)
    default_id = (marked or list(entries))[0]
    # Heartbeats cost money, so the defaults alone give one to the default agent only.
    beating = [name for name, entry in entries.items() if entry["heartbeat"].is_set]
    beating = beating or _named(reader, defaults["heartbeat"]["agentId"], entries) or [default_id]
    agents = {}
    for name, entry in entries.items():
        inherited = defaults if name in beating else defaults.without("heartbeat")
        if as_model_choice(entry["model"])["primary"].is_set:
            inherited = inherited.without("model")  # Its own model brings its own fallbacks.
        if name == default_id:
            workspace = main.workspace
        else:
            workspace = home / name if home else state_dir / f"workspace-{name}"
        workspace = reader.optional(Path, entry["workspace"], workspace)
        settings = _with_params_on_top(merge(inherited, entry), entry["params"])
        agents[name] = _read_agent(reader, settings, name, workspace)
    return agents, default_id


def _with_params_on_top(agent: Node, params: Node) -> Node:
    """An agent's own `params` win over each model's, while those of the defaults do not."""
    if not params.is_set:
        return agent
    models = {
        ref: model.updated(params=merge(model["params"], params))
        for ref, model in agent["models"].members.items()
    }
    return agent.updated(models=agent["models"].holding(models))


def _named(reader: Reader, node: Node, agent_ids: Container[str]) -> list[str]:
    """The agent that this setting names, if it is set and there is such an agent."""
    return [name] if node.is_set and (name := _read_id(reader, node)) in agent_ids else []


def _read_id(reader: Reader, node: Node) -> str:
    """The id as OpenClaw spells it in keys and folder names."""
    written: str = reader.read(str, node).strip().lower()
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", written):
        return written
    name = re.sub(r"[^a-z0-9_-]+", "-", written).strip("-")[:64]
    if not name or "/" in written or "\\" in written:
        raise node.error("an agent's id names its folder, so use the letters a-z, digits, - and _")
    return name


def _read_agent(reader: Reader, node: Node, agent_id: str, workspace: Path) -> AgentConfig:
    agent = reader.section(
        AgentConfig,
        node,
        ["default"],
        id=agent_id,
        workspace=workspace,
        model=reader.section(ModelChoice, as_model_choice(node["model"])),
        compaction=_read_compaction(reader, node["compaction"]),
        tools=read_tool_policy(reader, node["tools"]),
    )
    if agent.user_timezone is not None:
        _check_time_zone(agent.user_timezone, node["userTimezone"])
    _check_active_hours(agent.heartbeat.active_hours, node["heartbeat"]["activeHours"])
    return replace(agent, heartbeat=replace(agent.heartbeat, every=agent.heartbeat.every or None))


def _read_compaction(reader: Reader, node: Node) -> CompactionConfig:
    compaction = reader.section(CompactionConfig, node)
    retries = min(compaction.quality_guard.max_retries, _MAX_AUDIT_RETRIES)
    return replace(
        compaction,
        mode="safeguard" if compaction.provider else compaction.mode,
        quality_guard=replace(compaction.quality_guard, max_retries=retries),
    )


def _check_active_hours(hours: ActiveHours, node: Node) -> None:
    for key, time in (("start", hours.start), ("end", hours.end)):
        if not re.fullmatch(r"([01][0-9]|2[0-3]):[0-5][0-9]|24:00", time):
            raise node[key].error('expected a time from "00:00" to "24:00", such as "08:30"')
    if hours.start in (hours.end, "24:00"):
        raise node.error('this span is empty; the whole day is from "00:00" to "24:00"')
    if hours.timezone not in ("user", "local"):
        _check_time_zone(hours.timezone, node["timezone"])


def _check_time_zone(name: str, node: Node) -> None:
    import zoneinfo  # Most configs name no zone.

    try:
        zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise node.error('expected a time zone such as "Europe/Paris"') from None
