"""What an OpenClaw installation has that will not run here. Names only. All of this blocks."""

from turnkeeper.admin.openclaw.credentials import Credentials
from turnkeeper.admin.openclaw.source import Source

_NOT_CHANNELS = ("defaults", "modelByChannel")
_FOLDERS = (
    "browser",
    "canvas",
    "devices",
    "extensions",
    "hooks",
    "media",
    "memory",
    "sandboxes",
    "turnkeeper",
)
"""Those of a state directory that can hold something of the user's, and are not copied."""


def not_running_here(source: Source, credentials: Credentials) -> dict[str, list[str]]:
    """The names of such things, by kind."""

    def names(*path: str) -> list[str]:
        value = source.root.at(*path).value
        return list(value) if isinstance(value, dict) else []

    skills = [
        file.parent.name
        for home in (source.path, *source.workspaces.values())
        for file in home.glob("skills/*/SKILL.md")
    ]
    brought = {key.profile for key in credentials.keys.values()}
    logins = [name for name in names("auth", "profiles") if name not in brought]
    logins += credentials.left
    for pattern in ("credentials/*", "agents/*/agent/auth.json"):
        logins += sorted(str(path.relative_to(source.path)) for path in source.path.glob(pattern))
    found = {
        "channels": [name for name in names("channels") if name not in _NOT_CHANNELS],
        "tools": [
            "OpenClaw's own (shell, files, browser, web, messaging)",
            *(f"MCP server {name}" for name in names("mcp", "servers")),
        ],
        "skills": [*skills, *names("skills", "entries")],
        "plugins": names("plugins", "entries"),
        "logins": logins,
        "folders": [name for name in _FOLDERS if any(source.path.glob(f"{name}/*"))],
    }
    return {kind: list(dict.fromkeys(names)) for kind, names in found.items() if names}
