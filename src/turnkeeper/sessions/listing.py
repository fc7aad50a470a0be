"""Asking for some of the rows."""

from collections.abc import Collection, Sequence
from typing import Literal

import msgspec

from turnkeeper.sessions.rows import Row

FAILED = ("failed", "timeout")
"""The statuses of a row whose last run failed."""


class Facts(msgspec.Struct, frozen=True, rename="camel", gc=False):
    """The few fields that rows are sorted and found by."""

    session_id: str = ""
    updated_at: int | None = None
    pinned_at: int | None = None
    archived_at: int | None = None
    label: str | None = None
    title: str | None = None
    display_name: str | None = None
    subject: str | None = None
    spawned_by: str | None = None
    parent_session_key: str | None = None
    status: str | None = None
    paused_at: int | None = None

    def rank(self, key: str) -> "Rank":
        return (-(self.pinned_at or 0), -(self.updated_at or 0), key)


Rank = tuple[int, int, str]


class Query(msgspec.Struct, frozen=True, kw_only=True):
    """Which sessions to list, and which page. Pinned ones come first, then the latest updated."""

    agent_ids: Sequence[str] | None = None
    archived: bool = False
    """Only archived rows, in place of only the others."""
    updated_since: int | None = None
    label: str | None = None
    session_id: str | None = None
    spawned_by: str | None = None
    key_pattern: str | None = None
    """`*` stands for any text."""
    search: str | None = None
    """A part of the id; or words of the key, label, title, name and subject, in any order."""
    state: Literal["failed", "paused"] | None = None
    """Only the sessions whose last run failed, or those that a person has taken over."""
    keys: Collection[str] | None = None
    """Only the sessions with these full keys."""
    offset: int = 0
    limit: int | None = 100

    @property
    def filters_rows(self) -> bool:
        """Whether any condition needs a look at each row's fields."""
        given = (self.updated_since, self.label, self.session_id, self.spawned_by, self.search)
        return any(given) or self.state is not None or self.keys is not None

    def matches(self, key: str, row: Facts) -> bool:
        """Whether the session `key` meets the conditions on the fields of its `row`."""
        return (
            (self.keys is None or key in self.keys)
            and (self.state != "failed" or row.status in FAILED)
            and (self.state != "paused" or row.paused_at is not None)
            and (row.updated_at or 0) >= (self.updated_since or 0)
            and self.label in (None, "", row.label)
            and self.session_id in (None, "", row.session_id)
            and self.spawned_by in (None, "", row.spawned_by, row.parent_session_key)
            and (not self.search or _has_words(key, row, self.search))
        )


def searched_text(key: str, row: Facts | Row) -> str:
    """The text in which `Query.search` looks for words."""
    names = (key, row.label, row.title, row.display_name, row.subject)
    return "\n".join(filter(None, names)).casefold()


def _has_words(key: str, row: Facts, search: str) -> bool:
    text, wanted = searched_text(key, row), search.casefold()
    return wanted in row.session_id.casefold() or all(word in text for word in wanted.split())


class Listed(msgspec.Struct, frozen=True):
    key: str
    agent_id: str
    row: Row


class Listing(msgspec.Struct, frozen=True):
    sessions: Sequence[Listed]
    total: int
    """How many rows match, on all pages."""
