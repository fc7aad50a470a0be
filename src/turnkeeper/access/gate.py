"""The one place that every request passes, over WebSocket, over HTTP and from the command line.

`methods.dispatch` calls `check_method` before it decodes a request's params, and `admit` after.
Neither waits, so a refusal is quick and requests keep their order. A handler then reaches
sessions only through `Call`, which asks `check_reach`, `refusal_to_start` and `narrowed`.

An end user's quotas on connections and requests are kept here, by `share`. Those on messages also
hold for routed senders, so the runtime keeps them, for the `customer` that the gate names.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import trio
from msgspec.structs import replace

from turnkeeper.access import scopes, token_policy
from turnkeeper.access.grant import ForbiddenError, Grant
from turnkeeper.access.share import Share
from turnkeeper.protocol.frames import ADMIN
from turnkeeper.runs.quota import Customer
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.sessions.listing import Query

P = TypeVar("P")

_SWEEP_SECONDS = 60


class Gate:
    """Each check raises `ForbiddenError` or `QuotaError` to refuse."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._settings = runtime, runtime.config.quotas
        self.quotas = runtime._supervisor.services.quotas
        self._shares: dict[str, Share] = {}
        self._sweep_at = 0.0

    def share(self, grant: Grant) -> Share | None:
        """An end user's share of this gateway. `None` for a caller who has no quotas."""
        if not (grant.token and self._settings.enabled):
            return None
        if (share := self._shares.get(name := grant.token.sender.id)) is None:
            self._forget_idle_shares()
            share = self._shares[name] = Share(self._settings.end_users)
        return share

    def customer(self, grant: Grant) -> Customer | None:
        """Whose quotas the caller's messages count against, if the caller is an end user."""
        if not (grant.token and self._settings.enabled):
            return None
        return Customer(grant.token.sender.id, self._settings.end_users, grant.token.sessions)

    def _forget_idle_shares(self) -> None:
        if (now := trio.current_time()) >= self._sweep_at:
            self._shares = {name: it for name, it in self._shares.items() if not it.is_idle}
            self._sweep_at = now + _SWEEP_SECONDS

    def check_method(self, grant: Grant, name: str, scope: str) -> None:
        """Check that the caller may call the method `name`, which needs `scope`."""
        if grant.token:
            token_policy.check_method(grant.token, name, self._runtime.clock.now_ms())
        grant.require(scope)
        if share := self.share(grant):
            share.check_requests()

    def admit(self, grant: Grant, name: str, params: P) -> P:
        """Check a request's params, and return them as its handler gets them."""
        if grant.token:
            return token_policy.restricted(grant.token, name, params)
        if ADMIN not in grant.scopes and scopes.needs_admin(params):
            grant.require(ADMIN)
        return params

    def settable(self, grant: Grant, name: str, params: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `params` that the caller may set, for a protocol whose clients send them all."""
        allowed = token_policy.END_USER_PARAMS[name] if grant.token else params
        return {field: value for field, value in params.items() if field in allowed}

    def check_reach(self, grant: Grant, key: str | None) -> None:
        """Check that the caller may use the session `key`. `None` stands for any session."""
        if grant.token and key is None:
            raise ForbiddenError("unauthorized: this token must name the run's session")
        if grant.token and key:
            token_policy.check_reach(grant.token, key)

    def refusal_to_start(self, grant: Grant, key: str) -> ForbiddenError | None:
        """What the caller gets for a change that would make the session `key`, if it may not."""
        return token_policy.refusal_to_start(grant.token, key) if grant.token else None

    def narrowed(self, grant: Grant, query: Query) -> Query:
        """`query`, limited to the sessions that the caller may list."""
        return replace(query, key_pattern=grant.token.sessions) if grant.token else query
