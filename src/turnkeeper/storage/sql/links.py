"""Which direct chats are one person's, in SQL, with a copy in memory because routing cannot wait.

Each change takes the next number from one row, so changes commit in the order of their numbers.
Another runtime then reads only the links that are new, unless some were removed.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions.routing import Inbound
from turnkeeper.storage.sql.connection import Sql, Transact, for_each_row, query

_NEXT_VERSION = """INSERT INTO link_versions VALUES (1, 1, ?) ON CONFLICT (id) DO UPDATE
SET changes = link_versions.changes + 1, removals = link_versions.removals + excluded.removals
RETURNING changes"""


class _Version(NamedTuple):
    changes: int = 0
    removals: int = 0


class Links:
    """`Storage.links`. Each change is durable on return. For addresses, see `address_of`."""

    def __init__(self, transact: Transact) -> None:
        self._transact = transact
        self._version = _Version()
        self.people: dict[str, str] = {}
        """By address, as of the last `refresh` or change."""

    async def refresh(self) -> None:
        """Read what has changed, here or in another runtime."""
        known = self._version
        version, links = await self._transact(partial(_since, known))
        if version > self._version:
            self.people = self.people if version.removals == known.removals else {}
            self.people.update(links)
            self._version = version

    async def add(self, person: str, chats: Mapping[str, Inbound]) -> None:
        """Link all of `chats`, which are by address, or none.

        Raises:
            InvalidRequestError: One is another person's.
        """

        def add(sql: Sql) -> None:
            (number,) = sql.execute(_NEXT_VERSION, (0,)).fetchall()[0]
            statement = "SELECT address, person FROM links WHERE address IN ({})"
            for address, owner in for_each_row(sql, statement, [(each,) for each in chats]):
                if owner != person:
                    raise InvalidRequestError(f"{address} is linked to {owner!r}. Unlink it first.")
            rows = [(at, person, number, jsontext.encode(chat)) for at, chat in chats.items()]
            for_each_row(sql, "INSERT INTO links VALUES {} ON CONFLICT DO NOTHING", rows)

        await self._transact(add)
        await self.refresh()

    async def remove(self, addresses: Sequence[str]) -> int:
        """Returns how many of them were linked."""

        def remove(sql: Sql) -> int:
            sql.execute(_NEXT_VERSION, (1,)).fetchall()
            statement = "DELETE FROM links WHERE address IN ({}) RETURNING address"
            return len(for_each_row(sql, statement, [(each,) for each in addresses]))

        count = await self._transact(remove)
        await self.refresh()
        return count

    async def chats_of(self, person: str) -> dict[str, Inbound]:
        """By address."""
        statement = "SELECT address, chat FROM links WHERE person = ? ORDER BY address"
        found = await query(self._transact, statement, person)
        return {address: msgspec.json.decode(chat, type=Inbound) for address, chat in found}


def _since(known: _Version, sql: Sql) -> tuple[_Version, list[tuple[str, str]]]:
    found = sql.execute("SELECT changes, removals FROM link_versions").fetchone()
    if (version := _Version(*found or ())) == known:
        return version, []
    after = known.changes if version.removals == known.removals else 0
    statement = "SELECT address, person FROM links WHERE number > ?"
    return version, sql.execute(statement, (after,)).fetchall()
