"""Reads `session`. A limit that makes no sense is refused here, before it can delete anything."""

from collections.abc import Collection, Mapping
from pathlib import Path

from msgspec.structs import replace

from turnkeeper.config.files import absolute_path
from turnkeeper.config.reader import Reader, convert
from turnkeeper.config.schema import MaintenanceConfig, Positive, SessionConfig, WriteLockConfig
from turnkeeper.config.tree import Node

_STORE = "agents/{agentId}/sessions/sessions.json"


def read_session(
    reader: Reader, node: Node, state_dir: Path, agent_ids: Collection[str]
) -> SessionConfig:
    if reader.optional(str, node["scope"], "per-sender") != "per-sender":
        raise node["scope"].error(
            'only "per-sender" is supported; dmScope "main" puts all direct messages in one session'
        )
    triggers = reader.read(tuple[str, ...], node["resetTriggers"])
    if triggers and not {"/new", "/reset"}.issubset(triggers):
        raise node["resetTriggers"].error("/new and /reset cannot be turned off")
    _check_store(reader, node["store"], state_dir, agent_ids)
    session = reader.section(
        SessionConfig,
        node,
        ["scope", "store"],
        main_key=reader.optional(str, node["mainKey"], "").strip().lower() or "main",
        maintenance=_read_maintenance(reader, node["maintenance"]),
    )
    return replace(session, write_lock=override_write_lock(session.write_lock, reader.environ))


def override_write_lock(config: WriteLockConfig, environ: Mapping[str, str]) -> WriteLockConfig:
    overrides = {}
    for field in WriteLockConfig.__struct_fields__:
        name = f"OPENCLAW_SESSION_WRITE_LOCK_{field.upper()}"
        if value := environ.get(name, "").strip():
            overrides[field] = convert(Positive, Node(value, name), from_text=True)
    return replace(config, **overrides)


def _check_store(reader: Reader, node: Node, state_dir: Path, agent_ids: Collection[str]) -> None:
    if not node.is_set:
        return
    # OpenClaw's own default, spelled out, still means "the usual place" in a copied directory.
    usual = [state_dir / _STORE, absolute_path(f"~/.openclaw/{_STORE}", reader.environ)]

    def stores(template: Path) -> list[str]:
        return [str(template).replace("{agentId}", agent_id) for agent_id in agent_ids]

    if stores(reader.read(Path, node)) not in map(stores, usual):
        raise node.error(
            f"sessions are kept in {usual[0]} only; move them there, "
            "and set this key to null in turnkeeper.json"
        )


def _read_maintenance(reader: Reader, node: Node) -> MaintenanceConfig:
    if node["pruneDays"].is_set and "pruneAfter" not in node.members:
        node = node.updated(pruneAfter=node["pruneDays"])
    maintenance = reader.section(MaintenanceConfig, node, ["pruneDays"])
    budget, target = maintenance.max_disk_bytes, maintenance.high_water_bytes
    for key, size in (("maxDiskBytes", budget), ("highWaterBytes", target)):
        if size == 0:
            raise node[key].error("expected a size above zero; leave the key out for no limit")
    if budget and target and target > budget:
        raise node["highWaterBytes"].error("must not be above maxDiskBytes")
    return maintenance
