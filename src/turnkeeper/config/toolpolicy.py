"""Reads `tools.allow` and `tools.deny`, turning OpenClaw's groups into plain patterns."""

from turnkeeper.config.reader import Reader
from turnkeeper.config.schema import ToolPolicy
from turnkeeper.config.tree import Node

_GROUPS = {
    "group:agents": "agents_list get_goal create_goal update_goal update_plan skill_workshop",
    "group:automation": "heartbeat_respond cron gateway",
    "group:fs": "read write edit apply_patch",
    "group:media": "image image_generate music_generate video_generate tts",
    "group:memory": "memory_* history_search",
    "group:messaging": "message",
    "group:nodes": "nodes",
    "group:runtime": "exec bash process code_execution",
    "group:sessions": "sessions_* subagents session_status history_search",
    "group:ui": "browser canvas",
    "group:web": "web_search x_search web_fetch",
}
_GROUPS["group:openclaw"] = " ".join(
    names for group, names in _GROUPS.items() if group not in ("group:fs", "group:runtime")
)
# OpenClaw keeps notes with its file tools, so a rule about those is also about our notes.
_NOTE_TOOLS = {"read": "memory_read", "write": "memory_append"}


def read_tool_policy(reader: Reader, node: Node) -> ToolPolicy:
    for key in ("byProvider", "toolsBySender"):
        for policy in node[key].members.values():
            _refuse_if_it_binds(reader, policy)
    allow = _patterns(reader, node["allow"])
    if allow:  # An empty list admits everything already.
        allow += _patterns(reader, node["alsoAllow"])
    deny = _patterns(reader, node["deny"])
    if any(pattern.startswith("group:") for pattern in deny):
        raise node["deny"].error(f"name the tools, or one of the groups {', '.join(_GROUPS)}")
    return reader.section(ToolPolicy, node, ["alsoAllow"], allow=allow, deny=deny)


def _patterns(reader: Reader, node: Node) -> tuple[str, ...]:
    names = (name.strip().lower() for name in reader.read(tuple[str, ...], node))
    patterns = [
        pattern
        for name in names
        for pattern in (_GROUPS[name].split() if name in _GROUPS else [name])
    ]
    return (*patterns, *(_NOTE_TOOLS[name] for name in patterns if name in _NOTE_TOOLS))


def _refuse_if_it_binds(reader: Reader, policy: Node) -> None:
    """A rule that only takes away tools which OpenClaw alone has is kept by doing nothing."""
    absent = {name for names in _GROUPS.values() for name in names.split()}
    absent -= {"memory_*", "history_search"}
    allow, deny = _patterns(reader, policy["allow"]), _patterns(reader, policy["deny"])
    if (allow and "*" not in allow) or not absent.issuperset(deny):
        raise policy.error(
            "tools cannot be limited by provider or sender; use tools.allow and tools.deny, "
            "or set this key to null in turnkeeper.json"
        )
