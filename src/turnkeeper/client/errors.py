"""What can go wrong between a client and its gateway."""

from typing import Any

from turnkeeper.errors import InvalidRequestError, QuotaError, TurnkeeperError, UnavailableError
from turnkeeper.protocol.frames import Failure


class RefusedError(InvalidRequestError):
    """The gateway refused a request, or the connection. Asking again will not help."""

    def __init__(self, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.details = details or {}
        """A refused connection has a `code` here, such as `AUTH_TOKEN_MISMATCH`."""


class NoAnswerError(UnavailableError):
    """The gateway was unreachable, hung up or took too long. A request may have taken effect."""

    kind = "no_answer"


class ProtocolError(TurnkeeperError):
    """The other end does not speak the gateway's protocol."""

    kind = "protocol"


class FellBehindError(TurnkeeperError):
    """Events came faster than they were read, and the later ones are lost."""

    kind = "fell_behind"


def error_of(failure: Failure | None) -> TurnkeeperError:
    if failure is None:
        return ProtocolError("The gateway refused a request and gave no reason.")
    if failure.code != "UNAVAILABLE":
        return RefusedError(failure.message, failure.details)
    if quota := (failure.details or {}).get("quota"):
        return QuotaError(quota, failure.message, (failure.retry_after_ms or 0) / 1000)
    error = (TurnkeeperError if failure.retryable is False else UnavailableError)(failure.message)
    error.kind = (failure.details or {}).get("kind", error.kind)
    return error
