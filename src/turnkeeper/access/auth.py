"""Who may connect, and what each connection may do."""

import hashlib
import hmac
from collections.abc import Collection
from typing import NamedTuple

import trio

from turnkeeper.access.origin import Visitor, lockout_key, origin_is_allowed
from turnkeeper.config.schema import GatewayConfig, RateLimit
from turnkeeper.errors import InvalidRequestError
from turnkeeper.protocol.discovery import Credential
from turnkeeper.protocol.frames import ADMIN, READ, WRITE
from turnkeeper.protocol.params.connect import Connect
from turnkeeper.protocol.reading import DetailedError
from turnkeeper.storage.sql.tokens import PREFIX, Token

MAX_COUNTED_ADDRESSES = 10_000

_SCOPES = (READ, WRITE, ADMIN)


class Grant(NamedTuple):
    """What one connection may do."""

    scopes: Collection[str]
    token: Token | None = None
    """An end user's, which narrows all of it. See `guests`."""

    def allows(self, scope: str) -> bool:
        return any(each in self.scopes for each in _SCOPES[_SCOPES.index(scope) :])

    def require(self, scope: str) -> None:
        if not self.allows(scope):
            raise InvalidRequestError(f"missing scope: {scope}")


class _Failures(NamedTuple):
    times: tuple[float, ...] = ()
    locked_until: float = 0


class Doorman:
    def __init__(self, credential: Credential, config: GatewayConfig) -> None:
        self.kind = credential.kind
        self._digest = _digest(credential.secret)
        self._origins = config.control_ui.allowed_origins
        self._limit: RateLimit = config.auth.rate_limit
        self._failures: dict[str, _Failures] = {}

    def admit(self, visitor: Visitor, params: Connect, token: Token | None = None) -> Grant:
        """Raises `InvalidRequestError`. Whoever has the secret gets the scopes they ask for."""
        if params.role not in ("operator", "node"):
            raise InvalidRequestError("invalid role")
        if not origin_is_allowed(visitor, self._origins):
            raise DetailedError(
                "origin not allowed (list it in gateway.controlUi.allowedOrigins)",
                code="CONTROL_UI_ORIGIN_NOT_ALLOWED",
            )
        if token:
            return Grant((READ, WRITE), token)
        self.check_secret(visitor, getattr(params.auth, self.kind))
        asked = params.scopes if params.role == "operator" else ()
        return Grant([scope for scope in _SCOPES if scope in asked])

    def check_secret(self, visitor: Visitor, secret: str) -> None:
        key, now = lockout_key(visitor, self._limit.exempt_loopback), trio.current_time()
        failures = self._failures.get(key) if key else None
        if failures and now < failures.locked_until:
            wait_ms = round((failures.locked_until - now) * 1000)
            raise DetailedError(
                f"unauthorized: too many failed logins (try again in {wait_ms / 1000:.0f} s)",
                code="AUTH_RATE_LIMITED",
                retryAfterMs=wait_ms,
            )
        if not secret:
            raise self._refusal("missing", "update_auth_configuration")
        if not hmac.compare_digest(_digest(secret), self._digest):
            if key:
                self._count(key, now)
            is_end_users = secret.startswith(PREFIX)
            hint = " (an end user's token may have expired or been revoked)" if is_end_users else ""
            raise self._refusal("mismatch", "update_auth_credentials", hint)

    def _count(self, key: str, now: float) -> None:
        limit, earlier = self._limit, self._failures.pop(key, _Failures()).times
        times = (*(time for time in earlier if now - time < limit.window_ms / 1000), now)
        locked = _Failures((), now + limit.lockout_ms / 1000)
        self._failures[key] = locked if len(times) >= limit.max_attempts else _Failures(times)
        if len(self._failures) > MAX_COUNTED_ADDRESSES:
            del self._failures[next(iter(self._failures))]

    def _refusal(self, problem: str, advice: str, hint: str = "") -> DetailedError:
        return DetailedError(
            f"unauthorized: gateway {self.kind} {problem}{hint}",
            code=f"AUTH_{self.kind}_{problem}".upper(),
            authReason=f"{self.kind}_{problem}",
            canRetryWithDeviceToken=False,
            recommendedNextStep=advice,
        )


def _digest(secret: str) -> bytes:
    """Digests are all of one length, so that comparing them does not tell the secret's."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).digest()
