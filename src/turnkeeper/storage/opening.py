"""Choosing the backend. Nothing above this knows which it is."""

from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec

from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.disk import Disk
from turnkeeper.errors import ConfigError
from turnkeeper.storage.files.lifecycle import open_files, read_files
from turnkeeper.storage.interface import Storage


def open_storage(config: Config, clock: Clock, disk: Disk) -> AbstractAsyncContextManager[Storage]:
    if not config.storage.url:
        return open_files(config, clock, disk)
    require_postgres()
    from turnkeeper.storage.postgres.lifecycle import open_postgres

    return open_postgres(config.storage.url, config, clock, disk)


def read_storage(config: Config, clock: Clock, disk: Disk) -> AbstractAsyncContextManager[Storage]:
    """Only for reading rows, unfinished runs and transcripts. Safe beside live runtimes."""
    if not config.storage.url:
        return read_files(config, clock, disk)
    require_postgres()
    from turnkeeper.storage.postgres.lifecycle import read_postgres

    return read_postgres(config.storage.url, config, clock, disk)


def require_postgres() -> None:
    if not find_spec("psycopg"):
        raise ConfigError("A database needs the postgres extra: add --extra postgres to uv run.")
