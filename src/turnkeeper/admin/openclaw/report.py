"""What an import has to say."""

from typing import NamedTuple

import msgspec


class Imported(msgspec.Struct, rename="camel"):
    """The result of an import. It holds names and counts, and never a secret."""

    source: str
    state_dir: str
    sessions: int = 0
    already_here: int = 0
    """Sessions that an earlier import brought. They stay as they are here."""
    files: int = 0
    cron_jobs: int = 0
    lost: list[str] = []
    """Conversations that were found and could not be brought, each with the reason."""
    not_running: dict[str, list[str]] = {}
    notes: list[str] = []
    problems: list[str] = []
    """What the user has to see to."""


class Progress(NamedTuple):
    """How far one part of an import has got."""

    what: str
    """Such as `sessions of agent main`."""
    done: int
    total: int
