"""Where things are in an OpenClaw state directory, of any release. All of this blocks."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from turnkeeper.admin.openclaw.settings import workspaces_of
from turnkeeper.config.agents import with_agent_list
from turnkeeper.config.files import absolute_path, read_settings
from turnkeeper.config.load import config_file
from turnkeeper.config.tree import Node
from turnkeeper.errors import InvalidRequestError
from turnkeeper.storage.format.layout import Layout

_FOLDER_NAMES = (".openclaw", ".clawdbot", ".moltbot")


class Source:
    """The directory that is imported. Until `read_config`, it is taken to have no settings."""

    def __init__(self, path: Path, environ: Mapping[str, str]) -> None:
        self.path, self._environ = path, environ
        self.config_path = config_file(path)
        if not any(
            each.exists() for each in (path / "agents", path / "sessions", self.config_path)
        ):
            raise InvalidRequestError(f"{path} has no agents folder and no openclaw.json.")
        self.shared_database = path / "state/openclaw.sqlite"
        self.root = Node({}, str(self.config_path))
        self.default_id = "main"
        self.workspaces = {"main": path / "workspace"}

    def read_config(self) -> None:
        """Raises `ConfigError`, and then keeps the defaults."""
        root = with_agent_list(read_settings(self.config_path))
        written, self.default_id = workspaces_of(root, self.path, self._environ)
        self.workspaces = {agent_id: self._inside(path) for agent_id, path in written.items()}
        # Before the program was called OpenClaw, the default workspace was ~/clawd.
        usual, older = self.workspaces[self.default_id], self.path.parent / "clawd"
        if usual == self.path / "workspace" and not usual.exists() and older.is_dir():
            self.workspaces[self.default_id] = older
        self.root = root

    def agent_ids(self) -> list[str]:
        """Those in the config and those that only have a folder, the default agent first."""
        folders = (path.name for path in self.path.glob("agents/*") if path.is_dir())
        return list(dict.fromkeys([self.default_id, *sorted({*self.workspaces, *folders})]))

    def stores(self, agent_id: str) -> list[Path]:
        """The agent's `sessions.json` files. One may be missing from a folder of transcripts."""
        found = [self._named_store(agent_id) or Path(Layout(self.path).store(agent_id))]
        if agent_id == self.default_id:  # Where it was before there were several agents.
            found.append(self.path / "sessions/sessions.json")
        return [path for path in dict.fromkeys(found) if path.parent.is_dir()]

    def databases(self, agent_id: str) -> Iterator[Path]:
        """The agent's SQLite files. `session.store` moves them to that store's folder."""
        if (usual := Path(Layout(self.path).openclaw_database(agent_id))).exists():
            yield usual
        if store := self._named_store(agent_id):
            yield from (path for path in sorted(store.parent.glob("*.sqlite")) if path != usual)

    def _named_store(self, agent_id: str) -> Path | None:
        written = self.root.at("session", "store").value
        if not isinstance(written, str):
            return None
        if "{agentId}" not in written and agent_id != self.default_id:
            return None
        named = absolute_path(written.replace("{agentId}", agent_id), self._environ, self.path)
        store = self._inside(named.parent) / named.name
        return store if store.exists() or any(store.parent.glob("*.sqlite")) else None

    def _inside(self, path: Path) -> Path:
        """The same path in this directory: one that was copied or moved names its old place."""
        for name in _FOLDER_NAMES:
            if name in path.parts and not path.is_relative_to(self.path):
                inside = self.path.joinpath(*path.parts[path.parts.index(name) + 1 :])
                return inside if inside.exists() else path
        return path
