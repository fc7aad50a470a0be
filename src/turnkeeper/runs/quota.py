"""How much one person may ask for, and what they are told past that. All of this is pure.

Each refusal's message is written for the person, and is shown to them as it is.
"""

import math
from typing import NamedTuple

from turnkeeper.config.schema import EndUserQuota, Quota
from turnkeeper.errors import InvalidRequestError, QuotaError
from turnkeeper.runs.record import Request
from turnkeeper.runs.usage import sender_name
from turnkeeper.transcript.messages import UserMessage

_DAY_MS = 86_400_000
_CHARS_PER_TOKEN = 4  # The most that an estimate allows, so longer text need not be measured.


class Customer(NamedTuple):
    """Someone whom quotas apply to."""

    name: str
    """As the usage ledger knows them."""
    quota: Quota
    sessions: str | None = None
    """The pattern of an end user's keys. A routed sender does not choose keys."""

    @property
    def max_sessions(self) -> int:
        return self.quota.sessions if isinstance(self.quota, EndUserQuota) else 0


class Bucket:
    """An allowance of `size` that refills steadily. Times are in seconds."""

    def __init__(self, size: float, per_second: float) -> None:
        self._size, self._per_second = size, per_second
        self.full_at = -math.inf

    def wait_for(self, amount: float, now: float) -> float:
        """How long it is until `amount` is there."""
        return max(max(self.full_at - now, 0) - (self._size - amount) / self._per_second, 0)

    def take(self, amount: float, now: float) -> float:
        """Take `amount`, even into debt. Returns how long the debt lasts."""
        self.full_at = max(self.full_at, now) + amount / self._per_second
        return self.wait_for(0, now)


def routed_customer(request: Request, quota: Quota) -> Customer | None:
    """The person behind a routed message. The operator's and jobs' messages have none."""
    is_routed = request.route and request.origin == "person"
    return Customer(sender_name(request), quota) if is_routed else None


def check_size(request: Request, quota: Quota) -> None:
    """Raise `InvalidRequestError` for a message of more than `quota.message_tokens`."""
    limit = quota.message_tokens
    if limit and (
        len(request.text) > limit * _CHARS_PER_TOKEN or UserMessage(request.blocks).tokens > limit
    ):
        raise InvalidRequestError(
            f"That message is too long. One message has at most {limit:,} tokens, files included."
        )


def file_megabytes(request: Request) -> float:
    """The size of a message's pictures and documents, which are held in base64."""
    return sum(len(each.data) for each in (*request.images, *request.files)) * 0.75 / 1e6


def too_many_files(wait_seconds: float) -> QuotaError:
    why = f"You have sent too many files today. Please wait {math.ceil(wait_seconds / 60)} min."
    return QuotaError("fileMegabytesPerDay", why, wait_seconds)


def too_fast(wait_seconds: float) -> QuotaError:
    return QuotaError(
        "messagesPerMinute",
        f"You are sending messages too quickly. Please wait {math.ceil(wait_seconds)} s.",
        wait_seconds,
    )


def too_many_at_once(quota: str, what: str) -> QuotaError:
    return QuotaError(quota, f"You have too many {what} at once. Please try again in a moment.", 1)


def too_many_sessions(limit: int) -> QuotaError:
    why = f"You have reached the limit of {limit:,} conversations. Delete one to start another."
    return QuotaError("sessions", why, 60)


def spent_for_today(now_ms: int) -> QuotaError:
    wait_seconds = (_DAY_MS - now_ms % _DAY_MS) / 1000
    why = f"You have reached today's limit. Please come back in {math.ceil(wait_seconds / 3600)} h."
    return QuotaError("tokensPerDay", why, wait_seconds)
