"""Asking for some of the rows."""

from collections.abc import Sequence

import msgspec

from turnkeeper.sessions.rows import Row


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

    def rank(self, key: str) -> "Rank":
        return (-(self.pinned_at or 0), -(self.updated_at or 0), key)


Rank = tuple[int, int, str]


class Query(msgspec.Struct, frozen=True, kw_only=True):
    """Rows come pinned first, then most recently updated first."""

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
    """A part of the key, label, title, name, subject or id, in any case."""
    offset: int = 0
    limit: int | None = 100

    @property
    def filters_rows(self) -> bool:
        """Whether any condition needs a look at each row's fields."""
        return any((self.updated_since, self.label, self.session_id, self.spawned_by, self.search))

    def matches(self, key: str, row: Facts) -> bool:
        """Whether the session `key` meets the conditions on the fields of its `row`."""
        searched = (key, row.label, row.title, row.display_name, row.subject, row.session_id)
        return (
            (row.updated_at or 0) >= (self.updated_since or 0)
            and self.label in (None, row.label)
            and self.session_id in (None, row.session_id)
            and self.spawned_by in (None, row.spawned_by, row.parent_session_key)
            and (self.search or "").casefold() in "\n".join(filter(None, searched)).casefold()
        )


class Listed(msgspec.Struct, frozen=True):
    key: str
    agent_id: str
    row: Row


class Listing(msgspec.Struct, frozen=True):
    sessions: Sequence[Listed]
    total: int
    """How many rows match, on all pages."""
