"""The bytes that a writer adds to a transcript, wherever that is kept."""

from collections.abc import Callable, Sequence

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.clock import Clock
from turnkeeper.config.schema import Config
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions.keys import agent_of
from turnkeeper.sessions.rows import Row
from turnkeeper.transcript.entries import MAX_LINE_BYTES, VERSION, Entry, Header, iso_time
from turnkeeper.transcript.tree import chained

OWNER = "turnkeeper:session"
"""The type of the `custom` entry that names a transcript's session key."""
RETIRED = "turnkeeper:retired"
"""The type of the `custom` entry that ends a transcript which has a successor."""


class Owner(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The data of an `OWNER` entry."""

    session_key: str
    previous: str | None = None
    """The name of the transcript that this one replaced. A row remembers only the latest ids."""
    copied_until: str | None = None
    """The last of the entries that were copied from another transcript."""


class Lines(msgspec.Struct, frozen=True):
    data: bytes
    entries: Sequence[Entry]


Opening = Callable[[], Lines]
"""Makes the first lines of a transcript that turns out to be empty."""


def new_transcript(
    config: Config,
    clock: Clock,
    key: str,
    row: Row,
    entries: Sequence[Entry] = (),
    parent: str | None = None,
    previous: str | None = None,
) -> Lines:
    """A header, an entry that names the session, and `entries` as one branch."""
    agent, now = config.agents.get(agent_of(key)), iso_time(clock.now_ms())
    workspace = str(agent.workspace if agent else config.state_dir)
    header = jsontext.encode(Header(VERSION, row.session_id, now, workspace, parent))
    copied = [entry for entry in entries if entry.custom_type not in (OWNER, RETIRED)]
    named = msgspec.to_builtins(Owner(key, previous, copied[-1].id if copied else None))
    owner = Entry("custom", clock.new_id(), None, now, custom_type=OWNER, data=named)
    chain = chained([owner, *copied])
    return Lines(b"\n".join([header, *(entry.line for entry in chain), b""]), chain)


def appended(start: Lines, entries: Sequence[Entry], leaf_id: str | None, now_ms: int) -> Lines:
    """`start`, then the entries: dated, and chained unless they name a parent."""
    timestamp = iso_time(now_ms)
    linked: list[Entry] = []
    lines: list[bytes] = []
    leaf_id = start.entries[-1].id if start.entries else leaf_id
    for entry in entries:
        parent_id = leaf_id if entry.parent_id is UNSET else entry.parent_id
        linked.append(replace(entry, parent_id=parent_id, timestamp=entry.timestamp or timestamp))
        leaf_id = entry.id
        lines.append(jsontext.encode(linked[-1]))  # Not `line`, which would stay in memory.
        if len(lines[-1]) > MAX_LINE_BYTES:
            raise InvalidRequestError(f"A transcript's entry has at most {MAX_LINE_BYTES:,} bytes.")
    data = start.data + b"\n".join([*lines, b""])
    return Lines(data, [*start.entries, *linked])


def start_of_append(size_bytes: int, ends_mid_line: bool, opening: Opening | None) -> Lines:
    if opening and not size_bytes:
        return opening()
    return Lines(b"\n" if ends_mid_line else b"", ())


def may_change_branch(entries: Sequence[Entry]) -> bool:
    return any(entry.parent_id is not UNSET or entry.type == "leaf" for entry in entries)
