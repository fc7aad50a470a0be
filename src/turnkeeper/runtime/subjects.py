"""Which session and run the current task works for, so that log records can say."""

import logging
from contextvars import ContextVar

_subject = ContextVar[tuple[str | None, str | None]]("turnkeeper.subject", default=(None, None))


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
