"""The gateway's log: JSON in a file that is rotated, and for `turnkeeper gateway` lines on stderr.

A thread writes both, so a slow disk or a full pipe never holds up a turn.
"""

import json
import logging
import os
import queue
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import TextIOWrapper
from logging.handlers import QueueHandler, RotatingFileHandler
from pathlib import Path

from turnkeeper.runtime.subjects import add_subject, is_elsewhere
from turnkeeper.transcript.entries import iso_time

MAX_FILE_BYTES = 10 * 1024 * 1024
OLD_FILES = 3
MAX_WAITING_RECORDS = 10_000

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_FLUSH_SECONDS = 1


class Log(QueueHandler):
    """Writes to stderr only if it is given `for_terminal`, which makes a line safe to show."""

    def __init__(self, for_terminal: Callable[[str], str] | None) -> None:
        self._records: queue.Queue[logging.LogRecord | None] = queue.Queue(MAX_WAITING_RECORDS)
        super().__init__(self._records)
        self.addFilter(add_subject)  # It runs in the task that logs.
        self._for_terminal = for_terminal
        self._path: Path | None = None
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)

    def start(self, path: Path | None) -> None:
        """Call it once the state directory is ours. What was logged before then is not lost."""
        self._path = path
        self._thread.start()

    def finish(self) -> None:
        if self._thread.ident is None:
            if self._records.empty():
                return
            self.start(None)
        with suppress(queue.Full):
            self._records.put(None, timeout=_FLUSH_SECONDS)
        self._thread.join(_FLUSH_SECONDS)

    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._records.put_nowait(record)

    def _write(self) -> None:
        outlets = self._outlets()
        while record := self._records.get():
            for outlet in outlets:
                outlet.handle(record)
        for outlet in outlets:
            outlet.close()

    def _outlets(self) -> list[logging.Handler]:
        outlets: list[logging.Handler] = []
        if self._for_terminal:
            outlets.append(logging.StreamHandler(sys.stderr))
            outlets[-1].setFormatter(_Lines(self._for_terminal))
        if self._path:
            outlets.append(_PrivateFile(self._path, "a", MAX_FILE_BYTES, OLD_FILES, delay=True))
            outlets[-1].setFormatter(_Json())
        return outlets


class _Lines(logging.Formatter):
    def __init__(self, for_terminal: Callable[[str], str]) -> None:
        super().__init__()
        self._for_terminal = for_terminal

    def format(self, record: logging.LogRecord) -> str:
        """Later lines are indented, so that no text can pose as another record."""
        head = "{timestamp} [{level:9}] {event} [{logger}]".format_map(_fields(record))
        extras = (f"{name}={shlex.quote(str(value))}" for name, value in _extras(record).items())
        line = " ".join([head, *extras])
        return self._for_terminal(line).replace("\n", "\n    ")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(_extras(record) | _fields(record), default=repr)


class _PrivateFile(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        def privately(path: str, flags: int) -> int:
            return os.open(path, flags, 0o600)

        return open(self.baseFilename, "a", encoding="utf-8", opener=privately)


def _fields(record: logging.LogRecord) -> dict[str, str]:
    return {
        "event": record.getMessage(),
        "level": record.levelname.lower(),
        "logger": record.name,
        "timestamp": iso_time(int(record.created * 1000)),
    }


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD}


@contextmanager
def open_log(for_terminal: Callable[[str], str]) -> Iterator[Log]:
    """Take our own records from INFO up, and the warnings of libraries."""
    log, root = Log(for_terminal), logging.getLogger()
    logging.getLogger("turnkeeper").setLevel(logging.INFO)
    root.addHandler(log)
    try:
        yield log
    finally:
        root.removeHandler(log)
        log.finish()


class _ToProgram(logging.Handler):
    """Passes on the records that the program's handlers would have had, but for our lower level."""

    def handle(self, record: logging.LogRecord) -> bool:
        root, level = logging.getLogger(), logging.getLogger(record.name).level
        if record.levelno >= (level or root.level):
            root.handle(record)
        return True


@contextmanager
def open_embedded_log(state_dir: Path, path: Path) -> Iterator[None]:
    """Write our own records to `path`, and leave what the program's own logging shows as it is.

    That is from INFO up, unless the program has given the `turnkeeper` logger a level.
    """
    log, ours = Log(None), logging.getLogger("turnkeeper")
    log.addFilter(lambda record: not is_elsewhere(state_dir))
    with ExitStack() as undo:
        if ours.propagate and not ours.level:
            undo.callback(setattr, ours, "propagate", True)
            undo.callback(ours.setLevel, logging.NOTSET)
            undo.callback(ours.removeHandler, to_program := _ToProgram())
            ours.setLevel(min(logging.INFO, ours.getEffectiveLevel() or logging.DEBUG))
            ours.addHandler(to_program)
            ours.propagate = False
        log.start(path)
        undo.callback(log.finish)
        ours.addHandler(log)
        undo.callback(ours.removeHandler, log)
        yield
