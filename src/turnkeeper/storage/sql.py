"""SQL that every backend speaks, for the tables that are Turnkeeper's own."""

from collections.abc import Sequence
from typing import Any, Protocol


class Rows(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchone(self) -> Any: ...

    def fetchall(self) -> list[Any]: ...


class Sql(Protocol):
    """A transaction. It blocks, so it is only handed to functions that run off the loop.

    Write what SQLite and PostgreSQL both accept, with `?` for parameters. Types are `TEXT`,
    `BIGINT` and `BYTEA`; `SERIAL_KEY` stands for an integer key that only ever grows.
    """

    def execute(self, statement: str, parameters: Sequence[Any] = ..., /) -> Rows: ...
