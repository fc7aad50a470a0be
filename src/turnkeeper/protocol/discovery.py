"""How a program on the same machine finds the gateway of a state directory, and its secret."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from turnkeeper.config.schema import Config
from turnkeeper.errors import ConfigError


class Credential(msgspec.Struct, frozen=True):
    kind: Literal["token", "password"]
    """The field of `connect`'s `auth` that holds the secret."""
    secret: str

    def __repr__(self) -> str:
        return f"<Credential {self.kind}>"


class Address(msgspec.Struct, frozen=True):
    url: str
    credential: Credential | None
    """`None` when the gateway took its secret from an environment that this process lacks."""


class Announcement(msgspec.Struct, frozen=True):
    """What a gateway keeps in `gateway.json` while it serves."""

    pid: int
    url: str


def announcement_path(config: Config) -> Path:
    return config.state_dir / "turnkeeper/gateway.json"


def token_path(config: Config) -> Path:
    return config.state_dir / "turnkeeper/gateway.token"


def log_path(config: Config) -> Path:
    return config.state_dir / "turnkeeper/gateway.log"


def find_gateway(config: Config) -> Address | None:
    """The state directory's gateway, or `None` if its process is not running."""
    try:
        found = msgspec.json.decode(announcement_path(config).read_bytes(), type=Announcement)
        os.kill(found.pid, 0)
    except (OSError, OverflowError, msgspec.DecodeError):
        return None
    return Address(found.url, find_credential(config))


def find_credential(config: Config) -> Credential | None:
    """The secret that is configured, else the one that a gateway generated."""
    auth = config.gateway.auth
    if auth.mode == "password":
        return Credential("password", auth.password) if auth.password else None
    token = auth.token or _generated_token(token_path(config))
    return Credential("token", token) if token else None


def _generated_token(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig").strip()
    except FileNotFoundError:
        return ""
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"The gateway's token cannot be read from {path}: {error}") from None
