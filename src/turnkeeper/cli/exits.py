"""How a command ends: one line that names the cause, and an exit code for its kind."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from turnkeeper.cli.terminal import plain
from turnkeeper.errors import (
    ConfigError,
    InvalidRequestError,
    StateDirInUseError,
    StorageError,
    TurnkeeperError,
    UnavailableError,
)

FAILED = 1
INTERRUPTED = 130  # What a shell reports for SIGINT,
PIPE_CLOSED = 141  # and for SIGPIPE.

# The first match counts. Past click's 2 for bad usage, the numbers are those of sysexits.h.
_CODES: dict[type[Exception], int] = {
    InvalidRequestError: 2,
    UnavailableError: 75,
    StateDirInUseError: 75,
    StorageError: 74,
    ConfigError: 78,
}
_EXPECTED = (
    TurnkeeperError,
    KeyboardInterrupt,
    BrokenPipeError,
    SystemExit,
    click.ClickException,
    click.Abort,
    click.exceptions.Exit,
)


def complain(error: Exception) -> None:
    click.echo(f"Error: {plain(str(error))}", err=True)


def exit_code(error: Exception) -> int:
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), FAILED)


@contextmanager
def explaining() -> Iterator[None]:
    """Turn the errors that we expect into exits. A bug keeps its traceback."""
    try:
        try:
            yield
        except BaseExceptionGroup as group:
            if group.split(_EXPECTED)[1]:
                raise
            raise _first(group) from None
    except TurnkeeperError as error:
        complain(error)
        sys.exit(exit_code(error))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        # Python flushes stdout as it exits, and would report the same pipe again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(PIPE_CLOSED)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
