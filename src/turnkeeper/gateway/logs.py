"""The log of `turnkeeper gateway`: lines on stderr, and JSON in a file that is rotated.

A thread writes both, so a slow disk or a full pipe never holds up a turn.
"""

import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from io import TextIOWrapper
from logging.handlers import QueueHandler, RotatingFileHandler
from pathlib import Path
from typing import Any

from turnkeeper.runtime.subjects import add_subject
from turnkeeper.transcript.entries import iso_time

MAX_FILE_BYTES = 10 * 1024 * 1024
OLD_FILES = 3
MAX_WAITING_RECORDS = 10_000

_HEAD_START_SECONDS = 0.5  # structlog takes a quarter of start-up to import, so it comes after.
_FLUSH_SECONDS = 1


class Log(QueueHandler):
    def __init__(self, for_terminal: Callable[[str], str]) -> None:
        self._records: queue.Queue[logging.LogRecord | None] = queue.Queue(MAX_WAITING_RECORDS)
        super().__init__(self._records)
        self.addFilter(add_subject)  # It runs in the task that logs.
        self._for_terminal = for_terminal
        self._ending = threading.Event()
        self._path: Path | None = None
        self._thread = threading.Thread(target=self._write, name="log", daemon=True)

    def start(self, path: Path | None) -> None:
        """Call it once the state directory is ours. What was logged before then is not lost."""
        self._path = path
        self._thread.start()

    def finish(self) -> None:
        self._ending.set()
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
        self._ending.wait(_HEAD_START_SECONDS)
        outlets = self._outlets()
        while record := self._records.get():
            for outlet in outlets:
                outlet.handle(record)
        for outlet in outlets:
            outlet.close()

    def _outlets(self) -> list[logging.Handler]:
        from structlog import dev, processors, stdlib

        def formatted(handler: logging.Handler, *last: Any) -> logging.Handler:
            first = [stdlib.add_log_level, stdlib.add_logger_name, stdlib.ExtraAdder(), _add_time]
            steps = [*first, stdlib.ProcessorFormatter.remove_processors_meta, *last]
            handler.setFormatter(stdlib.ProcessorFormatter(processors=steps))  # type: ignore[arg-type]
            return handler

        console = dev.ConsoleRenderer(colors=False, pad_event_to=0)

        def as_line(logger: object, name: str, event: MutableMapping[str, Any]) -> str:
            """Later lines are indented, so that no text can pose as another record."""
            return self._for_terminal(console(logger, name, event)).replace("\n", "\n    ")

        outlets = [formatted(logging.StreamHandler(sys.stderr), as_line)]
        if self._path:
            file = _PrivateFile(self._path, "a", MAX_FILE_BYTES, OLD_FILES, delay=True)
            outlets.append(formatted(file, processors.JSONRenderer()))
        return outlets


class _PrivateFile(RotatingFileHandler):
    def _open(self) -> TextIOWrapper:
        def privately(path: str, flags: int) -> int:
            return os.open(path, flags, 0o600)

        return open(self.baseFilename, "a", encoding="utf-8", opener=privately)


def _add_time(logger: object, name: str, event: MutableMapping[str, Any]) -> object:
    """When it was logged, which is not when it is written."""
    event["timestamp"] = iso_time(int(event["_record"].created * 1000))
    event.pop("message", None)  # The queue's copy of the text.
    return event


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
