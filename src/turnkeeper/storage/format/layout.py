"""Where things are in a state directory. No row or key can name a file outside it."""

import hashlib
import re
from pathlib import Path
from urllib.parse import quote

from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import iso_time

_SESSION_ID = re.compile(r"[a-z0-9][a-z0-9._-]{0,127}", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\0]{1,200}\.jsonl")
_MAX_TOPIC_CHARS = 64


class Layout:
    def __init__(self, state_dir: Path) -> None:
        self.state_dir = str(state_dir)
        self.agents = f"{state_dir}/agents"
        self.own = f"{state_dir}/turnkeeper"
        """What OpenClaw knows nothing of."""
        self.journal = f"{self.own}/journal.sqlite"
        self.search_index = f"{self.own}/recall/all.sqlite"
        self.spare_locks = f"{self.own}/locks"
        self.runtime_lock = f"{self.own}/runtime.lock"

    def sessions(self, agent_id: str) -> str:
        return f"{self.agents}/{agent_id}/sessions"

    def store(self, agent_id: str) -> str:
        return f"{self.sessions(agent_id)}/sessions.json"

    def openclaw_database(self, agent_id: str) -> str:
        return f"{self.agents}/{agent_id}/agent/openclaw-agent.sqlite"

    def transcript(self, key: str, row: Row) -> str:
        return f"{self.sessions(keys.agent_of(key))}/{transcript_name(key, row)}"

    def private_notes(self, key: str) -> str:
        return f"{self.own}/notes/{_digest(key)}"


def transcript_name(key: str, row: Row) -> str:
    """Only the last part of `sessionFile` counts, so a moved directory keeps its history."""
    named = (row.session_file or "").rpartition("/")[2].rpartition("\\")[2]
    if _FILE_NAME.fullmatch(named):
        return named
    stem = row.session_id if _SESSION_ID.fullmatch(row.session_id) else _digest(row.session_id)
    if topic := keys.topic_of(key):
        stem += f"-topic-{quote(topic, safe='')[:_MAX_TOPIC_CHARS]}"
    return f"{stem}.jsonl"


def archive_path(path: str, reason: str, now_ms: int) -> str:
    return f"{path}.{reason}.{iso_time(now_ms).replace(':', '-')}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
