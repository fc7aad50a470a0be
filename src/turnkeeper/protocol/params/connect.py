"""The first request of a connection."""

from typing import Any

import msgspec

from turnkeeper.protocol.params import Name, Params, Positive


class ClientInfo(Params, frozen=True):
    id: Name
    version: Name
    platform: Name
    mode: Name
    display_name: str | None = None
    device_family: str | None = None
    model_identifier: str | None = None
    instance_id: str | None = None


class Auth(msgspec.Struct, frozen=True):
    """Open: the tokens of paired devices are accepted, and grant nothing."""

    token: str = ""
    password: str = ""

    def __repr__(self) -> str:  # It holds credentials.
        return "<Auth>"


class Connect(Params, frozen=True):
    min_protocol: Positive
    max_protocol: Positive
    client: ClientInfo
    role: str = "operator"
    scopes: tuple[str, ...] = ()
    caps: tuple[str, ...] = ()
    auth: Auth = Auth()
    # These have no effect.
    device: dict[str, Any] | None = None
    commands: tuple[str, ...] = ()
    permissions: dict[str, bool] | None = None
    path_env: str | None = None
    locale: str | None = None
    user_agent: str | None = None
