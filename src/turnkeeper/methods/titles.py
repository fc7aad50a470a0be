"""The title of a session that has not been given one: the start of its first message."""

from turnkeeper.protocol.messages import one_line
from turnkeeper.runtime.handles.session import Session
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.messages import UserMessage

MAX_REMEMBERED = 50_000

_TITLE_CHARS = 60
_FIRST_MESSAGES = 10


class Titles:
    """A title is read once for each transcript, and again after an edit or a navigation."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[object, str]] = {}

    async def of(self, session: Session, row: Row) -> str:
        """`""` if no person has written in the session yet."""
        version, title = self._known.get(session.key, (None, ""))
        if version != _version(row, title):
            was_running = bool(session.active_runs())
            title = await _first_words(session)
            if was_running:  # Its first message may be about to be stored or replaced.
                return title
            self._known[session.key] = (_version(row, title), title)
            if len(self._known) > MAX_REMEMBERED:
                del self._known[next(iter(self._known))]
        return title


def _version(row: Row, title: str) -> object:
    """What changes in a row when its first message may have. Going back restarts a session."""
    return row.session_id, row.session_started_at, None if title else row.updated_at


async def _first_words(session: Session) -> str:
    total = (await session.history(1, 0, attachments=False)).total or 0
    start = await session.history(
        _FIRST_MESSAGES, max(total - _FIRST_MESSAGES, 0), attachments=False
    )
    texts = (message.text for message in start.messages if isinstance(message, UserMessage))
    return one_line(next(texts, ""), _TITLE_CHARS)
