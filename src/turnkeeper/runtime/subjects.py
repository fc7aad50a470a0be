"""Which session and run the current task works for, so that log records can say."""

import logging
from contextvars import ContextVar
from pathlib import Path

_subject = ContextVar[tuple[str | None, str | None]]("turnkeeper.subject", default=(None, None))
_state_dir = ContextVar[Path | None]("turnkeeper.state_dir", default=None)


def work_in(state_dir: Path) -> None:
    """Say whose task this is, so that two runtimes in one process keep their logs apart."""
    _state_dir.set(state_dir)


def is_elsewhere(state_dir: Path) -> bool:
    """Whether this task works for the runtime of another state directory."""
    return _state_dir.get() not in (None, state_dir)


def work_for(session_key: str, run_id: str | None = None) -> None:
    """For the rest of this task, and in the tasks and threads that it starts."""
    _subject.set((session_key, run_id))


def add_subject(record: logging.LogRecord) -> bool:
    """A handler's filter. It adds `session_key` and `run_id`, unless the record names a session."""
    session_key, run_id = _subject.get()
    if session_key and not hasattr(record, "session_key"):
        record.session_key = session_key
        if run_id:
            record.run_id = run_id
    return True
