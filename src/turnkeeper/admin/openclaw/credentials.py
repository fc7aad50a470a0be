"""The API keys in OpenClaw's auth profiles. All of this blocks, and none writes.

Turnkeeper has one key for each provider, so the one that OpenClaw would try first is chosen.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from turnkeeper.admin.openclaw.database import UNREADABLE, open_snapshot
from turnkeeper.admin.openclaw.source import Source
from turnkeeper.config.files import read_json5
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError

_KEY = re.compile(r"[!#-&(-\[\]-~]+")
"""Printable ASCII with no space, quote or backslash, which `.env` holds as it is."""


class _Reference(msgspec.Struct):
    source: str = ""
    id: str = ""


class _Profile(msgspec.Struct, rename="camel"):
    type: str = ""
    provider: str = ""
    key: str | None = None
    key_ref: _Reference | None = None


class _Profiles(msgspec.Struct, rename="camel"):
    profiles: dict[str, _Profile] = {}
    order: dict[str, list[str]] = {}
    last_good: dict[str, str] = {}


class Key(NamedTuple):
    profile: str
    secret: str

    def __repr__(self) -> str:  # It holds a credential.
        return f"<Key of {self.profile}>"


class Credentials(NamedTuple):
    keys: dict[str, Key]
    """By provider."""
    left: list[str]
    """The profiles that do not come: logins, and a provider's further keys."""
    problems: list[str]


def find_credentials(source: Source, disk: Disk, environ: Mapping[str, str]) -> Credentials:
    """`environ` is where a profile that refers to a variable finds its key."""
    found = Credentials({}, [], [])
    for store, secrets in _stores(source, disk, found.problems):
        places = {"env": environ, "store": secrets}
        for name, profile in sorted(
            store.profiles.items(), key=lambda item: _rank(source, store, *item)
        ):
            reference = profile.key_ref or _Reference()
            secret = (profile.key or places.get(reference.source, {}).get(reference.id, "")).strip()
            provider = (profile.provider or name.partition(":")[0]).lower()
            is_key = profile.type == "api_key" and _KEY.fullmatch(secret)
            if not is_key or found.keys.setdefault(provider, Key(name, secret)).secret != secret:
                found.left.append(name)
    return found


def _rank(source: Source, store: _Profiles, name: str, profile: _Profile) -> int:
    """A profile's place among those that the config or the store prefers."""
    provider = profile.provider
    written = source.root.at("auth", "order", provider).value
    preferred = [
        source.root.at("models", "providers", provider, "apiKey").value,
        *store.order.get(provider, ()),
        *(node.value for node in (written if isinstance(written, list) else ())),
        store.last_good.get(provider),
    ]
    return preferred.index(name) if name in preferred else 1000


def _stores(
    source: Source, disk: Disk, problems: list[str]
) -> Iterator[tuple[_Profiles, Mapping[str, str]]]:
    """The default agent's profiles, the shared ones, then other agents'; with stored secrets."""
    first, *others = source.agent_ids()
    databases = [*source.databases(first), source.shared_database]
    databases += [path for agent_id in others for path in source.databases(agent_id)]
    folders = [source.path / f"agents/{agent_id}/agent" for agent_id in (first, *others)]
    files = [each / "auth-profiles.json" for each in (*folders, source.path / "agent")]
    written: list[_Profiles] = []
    secrets: dict[str, str] = {}
    for path in (path for path in (*databases, *files) if path.exists()):
        try:
            if path in files:
                written.append(msgspec.convert(read_json5(path), _Profiles))
                continue
            with open_snapshot(disk, path) as snapshot:
                shared = "WHERE state_key = 'authProfiles.store'"
                rows = snapshot.select("store_json", "auth_profile_store")
                rows += snapshot.select("value_json", "config_machine_state", shared)
                written += [msgspec.json.decode(text, type=_Profiles) for (text,) in rows]
                in_use = "WHERE scope_kind = 'team' AND deleted_at_ms IS NULL"
                secrets.update(snapshot.select("name, value", "secret_store_entries", in_use))
        except (ConfigError, *UNREADABLE) as error:
            problems.append(f"The auth profiles in {path} could not be read: {error}")
    return ((store, secrets) for store in written)
