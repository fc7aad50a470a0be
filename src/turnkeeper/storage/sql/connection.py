"""SQL that every backend speaks, for the tables that are Turnkeeper's own."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import chain
from typing import Any, Protocol, TypeVar

from turnkeeper.jsontext import well_formed

T = TypeVar("T")

_ROWS_A_STATEMENT = 128


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    @property
    def description(self) -> Any: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    """A transaction. It blocks, so it is only handed to functions that run off the loop.

    Write what SQLite and PostgreSQL both accept, with `?` for parameters. Types are `TEXT`,
    `BIGINT` and `BYTEA`; `SERIAL_KEY` stands for an integer key that only ever grows.
    """

    def execute(self, statement: str, parameters: Sequence[Any] = ..., /) -> Cursor: ...


class Transact(Protocol):
    """Runs `statements` in a transaction, off the loop, and is durable on return.

    If `statements` raises, its writes are undone and only its caller gets the error. It may be
    called more than once, so it must have no effect outside the database.
    """

    def __call__(self, statements: Callable[[Sql], T], /) -> Awaitable[T]: ...


async def query(transact: Transact, statement: str, *parameters: object) -> list[Any]:
    """Run one statement, and return its rows."""
    return await transact(lambda sql: sql.execute(statement, parameters).fetchall())


async def write(transact: Transact, statement: str, *parameters: object) -> int:
    """Run one statement, and return how many rows it changed."""
    return await transact(lambda sql: sql.execute(statement, parameters).rowcount)


def storable(text: str) -> str:
    """`text` without NUL, which PostgreSQL refuses, or lone surrogates, which both refuse."""
    return well_formed(text).replace("\0", "\ufffd")


def for_each_row(sql: Sql, statement: str, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Run `statement` with its `{}` standing for `(?, ?), (?, ?), ...`: few calls for many rows."""
    results: list[Any] = []
    for start in range(0, len(rows), _ROWS_A_STATEMENT):
        some = rows[start : start + _ROWS_A_STATEMENT]
        marks = ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
        done = sql.execute(statement.replace("{}", marks), [*chain.from_iterable(some)])
        results += done.fetchall() if done.description else ()
    return results
