"""The quotas on messages, for end users' tokens and for routed senders.

- A message is checked before it is accepted, so a refused one has changed nothing, and an accepted
  one is never refused later. The turn that crosses `tokensPerDay` is finished.
- A message that was accepted before passes every quota, so a retry always finds its run.
- Sessions and tokens are counted in storage. The rest is counted in this runtime.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from turnkeeper.config.schema import Quota
from turnkeeper.errors import QuotaError
from turnkeeper.runs import quota
from turnkeeper.runs.quota import Bucket, Customer
from turnkeeper.runs.record import Outcome
from turnkeeper.runs.usage import UsageQuery
from turnkeeper.sessions.keys import agent_of
from turnkeeper.storage.interface import Storage
from turnkeeper.tasks import Answer

logger = logging.getLogger(__name__)

_FIRST_SWEEP = 1024


class Ticket:
    """One admitted message. It counts as a turn until its `ended` is given."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.ended: Answer[Outcome] | None = None
        """Its run's outcome. `None` until the message is accepted."""


class _Tally:
    """What one customer is using."""

    def __init__(self, limits: Quota) -> None:
        per_minute, per_day = limits.messages_per_minute, limits.file_megabytes_per_day
        self.files = Bucket(per_day, per_day / 86_400) if per_day else None
        self.messages = Bucket(per_minute, per_minute / 60) if per_minute else None
        self.tickets: list[Ticket] = []

    def busy_sessions(self) -> set[str]:
        self.tickets = [each for each in self.tickets if not (each.ended and each.ended.given)]
        return {each.key for each in self.tickets}

    def is_idle(self, now: float) -> bool:
        is_refilling = any(each and each.full_at > now for each in (self.messages, self.files))
        return not (is_refilling or self.busy_sessions())


class Quotas:
    """Each check raises `QuotaError` to refuse."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._tallies: dict[tuple[str, bool], _Tally] = {}
        self._sweep_at = _FIRST_SWEEP
        self._reported: set[tuple[str, str]] = set()
        self._reported_until = -math.inf

    async def check_spending(self, customer: Customer) -> None:
        """Check that the customer has model tokens left today."""
        if limit := customer.quota.tokens_per_day:
            today = await self._storage.usage.report(UsageQuery(sender=customer.name, days=1))
            if today.total.tokens >= limit:
                raise quota.spent_for_today(self._storage.clock.now_ms())

    async def check_room(self, customer: Customer, key: str) -> None:
        """Check that the session `key` exists, or that the customer may have another.

        Call it in a step of that session's actor.
        """
        limit, storage = customer.max_sessions, self._storage
        if limit and customer.sessions and not storage.row(key):
            # Before the wait: a message that is admitted during it counts this one.
            admitted = self._tally(customer).busy_sessions()
            stored = await storage.keys_matching(agent_of(key), customer.sessions)
            if len({*admitted, *stored} - {key}) >= limit:
                raise quota.too_many_sessions(limit)

    @contextmanager
    def admitting(self, customer: Customer, key: str, megabytes: float = 0) -> Iterator[Ticket]:
        """Count a message, its files and its turn. The block may set the turn's `ended`."""
        tally, now = self._tally(customer), trio.current_time()
        if tally.messages and (wait_seconds := tally.messages.wait_for(1, now)) > 0.001:
            raise quota.too_fast(wait_seconds)
        if len(tally.busy_sessions() - {key}) >= customer.quota.turns_at_once > 0:
            raise quota.too_many_at_once("turnsAtOnce", "conversations going")
        if megabytes and tally.files:
            if wait_seconds := tally.files.wait_for(megabytes, now):
                raise quota.too_many_files(wait_seconds)
            tally.files.take(megabytes, now)
        if tally.messages:
            tally.messages.take(1, now)
        tally.tickets.append(ticket := Ticket(key))
        try:
            yield ticket
        finally:
            if ticket.ended is None:
                tally.tickets.remove(ticket)

    def report(self, name: str, error: QuotaError) -> None:
        """Tell the operator who was refused. A flood makes one line a minute for each quota."""
        now = trio.current_time()
        if now >= self._reported_until:
            self._reported, self._reported_until = set(), now + 60
        if (name, error.quota) not in self._reported:
            self._reported.add((name, error.quota))
            logger.warning("Sender %r has reached the quota %s.", name[:200], error.quota)

    def _tally(self, customer: Customer) -> _Tally:
        name = (customer.name, customer.sessions is None)
        if (tally := self._tallies.get(name)) is None:
            if len(self._tallies) >= self._sweep_at:
                now = trio.current_time()
                self._tallies = {n: it for n, it in self._tallies.items() if not it.is_idle(now)}
                self._sweep_at = max(2 * len(self._tallies), _FIRST_SWEEP)
            tally = self._tallies[name] = _Tally(customer.quota)
        return tally
