"""Checking a caller's secret, with a lockout for an address that keeps guessing."""

import hashlib
import hmac
from collections.abc import Collection
from typing import NamedTuple

import trio

from turnkeeper.access.grant import SCOPES, Grant, end_user
from turnkeeper.access.origin import RemotePeer, lockout_key, origin_is_allowed
from turnkeeper.access.own_sessions import token_of_user
from turnkeeper.protocol.discovery import Credential
from turnkeeper.protocol.reading import DetailedError
from turnkeeper.runtime.runtime import Runtime
from turnkeeper.storage.sql.tokens import PREFIX, Token

MAX_COUNTED_ADDRESSES = 10_000


class UnauthenticatedError(DetailedError):
    """The caller was not let in. `details["code"]` says why."""


class _Failures(NamedTuple):
    """One address's failed logins."""

    times: tuple[float, ...] = ()
    locked_until: float = 0


class Authenticator:
    """Each check raises `UnauthenticatedError` to refuse."""

    def __init__(self, runtime: Runtime, credential: Credential | None) -> None:
        """With no `credential`, nobody is let in as the operator."""
        self.kind = credential.kind if credential else "token"
        self._runtime = runtime
        self._digest = _digest(credential.secret) if credential else b""
        self._origins = runtime.config.gateway.control_ui.allowed_origins
        self._limit = runtime.config.gateway.auth.rate_limit
        self._failures: dict[str, _Failures] = {}

    async def log_in(
        self, peer: RemotePeer, secret: str, token: str, scopes: Collection[str] = SCOPES
    ) -> Grant:
        """An end user's grant if `token` is theirs. Otherwise `scopes`, for the right `secret`."""
        if found := await self._find_token(token):
            return end_user(found, self._runtime.config.gateway.end_users, is_stored=True)
        self.check_secret(peer, secret)
        return Grant([scope for scope in SCOPES if scope in scopes])

    def identified(self, user_id: str) -> Grant:
        """The grant of an end user for whom the host program vouches."""
        config = self._runtime.config
        return end_user(token_of_user(user_id, config), config.gateway.end_users, is_stored=False)

    def check_origin(self, peer: RemotePeer) -> None:
        if not origin_is_allowed(peer, self._origins):
            raise UnauthenticatedError(
                "origin not allowed (list it in gateway.controlUi.allowedOrigins)",
                code="CONTROL_UI_ORIGIN_NOT_ALLOWED",
            )

    def check_secret(self, peer: RemotePeer, secret: str) -> None:
        key, now = lockout_key(peer, self._limit.exempt_loopback), trio.current_time()
        failures = self._failures.get(key) if key else None
        if failures and now < failures.locked_until:
            wait_ms = round((failures.locked_until - now) * 1000)
            raise UnauthenticatedError(
                f"unauthorized: too many failed logins (try again in {wait_ms / 1000:.0f} s)",
                code="AUTH_RATE_LIMITED",
                retryAfterMs=wait_ms,
            )
        if not secret:
            raise self._refusal("missing", "update_auth_configuration")
        if not hmac.compare_digest(_digest(secret), self._digest):
            if key:
                self._count_failure(key, now)
            is_end_users = secret.startswith(PREFIX)
            hint = " (an end user's token may have expired or been revoked)" if is_end_users else ""
            raise self._refusal("mismatch", "update_auth_credentials", hint)

    async def _find_token(self, secret: str) -> Token | None:
        if not secret.startswith(PREFIX):
            return None
        token = await self._runtime.storage.tokens.find(secret)
        return token if token and token.is_valid(self._runtime.clock.now_ms()) else None

    def _count_failure(self, key: str, now: float) -> None:
        limit, earlier = self._limit, self._failures.pop(key, _Failures()).times
        times = (*(time for time in earlier if now - time < limit.window_ms / 1000), now)
        locked = _Failures((), now + limit.lockout_ms / 1000)
        self._failures[key] = locked if len(times) >= limit.max_attempts else _Failures(times)
        if len(self._failures) > MAX_COUNTED_ADDRESSES:
            del self._failures[next(iter(self._failures))]

    def _refusal(self, problem: str, advice: str, hint: str = "") -> UnauthenticatedError:
        return UnauthenticatedError(
            f"unauthorized: gateway {self.kind} {problem}{hint}",
            code=f"AUTH_{self.kind}_{problem}".upper(),
            authReason=f"{self.kind}_{problem}",
            canRetryWithDeviceToken=False,
            recommendedNextStep=advice,
        )


def _digest(secret: str) -> bytes:
    """Digests are all of one length, so that comparing them does not tell the secret's."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).digest()
