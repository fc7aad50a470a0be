"""What an OpenClaw installation has that will not run here. Names only. All of this blocks."""

from collections.abc import Iterable
from pathlib import Path

from turnkeeper.config.tree import Node

_NOT_CHANNELS = ("defaults", "modelByChannel")


def not_running_here(root: Node, source: Path, workspaces: Iterable[Path]) -> dict[str, list[str]]:
    skills = [
        file.parent.name
        for home in (source, *workspaces)
        for file in home.glob("skills/*/SKILL.md")
    ]
    logins = [
        str(path.relative_to(source))
        for pattern in ("credentials/*", "agents/*/agent/auth*.json", "agents/*/agent/*.sqlite")
        for path in source.glob(pattern)
    ]
    found = {
        "channels": [name for name in _names(root, "channels") if name not in _NOT_CHANNELS],
        "tools": [
            "OpenClaw's own (shell, files, browser, web, messaging)",
            *(f"MCP server {name}" for name in _names(root, "mcp", "servers")),
        ],
        "skills": [*skills, *_names(root, "skills", "entries")],
        "plugins": _names(root, "plugins", "entries"),
        "logins": [*_names(root, "auth", "profiles"), *sorted(logins)],
    }
    return {kind: list(dict.fromkeys(names)) for kind, names in found.items() if names}


def _names(node: Node, *path: str) -> list[str]:
    """Sections that we do not read may have any shape."""
    if not isinstance(node.value, dict):
        return []
    return _names(node[path[0]], *path[1:]) if path else list(node.members)
