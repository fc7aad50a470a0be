"""Mending a store's rows: salvage, keys in old forms, and paths into another directory."""

import re
from collections.abc import Mapping, Sequence

from turnkeeper import jsontext
from turnkeeper.config.schema import Config
from turnkeeper.sessions.inventory import References, StoredFile
from turnkeeper.sessions.keys import canonical_key
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.files.salvage import pieces
from turnkeeper.storage.files.store import Store
from turnkeeper.storage.format.kinds import SESSION_FILE, last_part, quoted_text
from turnkeeper.storage.format.layout import transcript_name
from turnkeeper.storage.format.patches import RowPatch, read_facts, read_row

_SESSION_ID = re.compile(rb'"sessionId"\s*:\s*"([\w.-]+)"')
_NOT_AN_AGENTS = ("global", "unknown")


def whole_rows(data: bytes) -> dict[str, bytes]:
    """What can be read of a store that does not parse."""
    return {
        piece.key: bytes(jsontext.decode(b'{"":%b}' % piece.row, jsontext.RAW_OBJECT)[""])
        for piece in pieces(data)
        if piece.key and piece.row
    }


def rebuilt_rows(
    data: bytes, rows: Mapping[str, bytes], files: Sequence[StoredFile], agent_id: str, folder: str
) -> dict[str, bytes]:
    """A row for each transcript that the damage left without one, or clean-up would remove it."""
    named, references = set[str](), References(files)
    for key, row in zip(rows, map(read_row, rows.values()), strict=True):
        named.add(name := transcript_name(key, row))
        if not row.parent_session_key:  # A fork's parent needs a row of its own.
            references.add([name])
    owners = {file.transcript: file.owner for file in files if file.owner}
    torn = {
        found[1].decode(): piece.key
        for piece in pieces(data)
        if not piece.row and (found := _SESSION_ID.search(piece.data))
    }
    rotated = {
        file.parent for file in files if file.owner and owners.get(file.parent or "") == file.owner
    }
    rebuilt: dict[str, bytes] = {}
    for file in sorted(files, key=lambda file: file.since, reverse=True):
        if file.kind != "transcript" or file.name in named or file in references:
            continue
        session_id = file.session_id or file.name.removesuffix(".jsonl")
        owner = torn.get(session_id) or owners.get(file.name)
        if file.name in rotated or not file.size:
            continue
        if not owner or owner in rows or owner in rebuilt:
            owner = f"agent:{agent_id}:recovered:{file.name.removesuffix('.jsonl').lower()}"
        row = Row(session_id, f"{folder}/{file.name}", updated_at=file.since)
        rebuilt[owner] = jsontext.encode(row)
    return rebuilt


def modern_key(key: str, data: bytes, agent_id: str, config: Config) -> str:
    """Raises `InvalidRequestError` for a key that has no place in this agent's store."""
    if key in _NOT_AN_AGENTS:
        return key
    if key.startswith(("group:", "channel:")):
        row = read_row(data)
        channel = row.last_channel or row.provider
        key = f"{channel}:{key}" if channel else key
    return canonical_key(key, config, agent_id)


def repointed(data: bytes, folder: str, paths: re.Pattern[bytes] = SESSION_FILE) -> bytes:
    """The row with its transcript and checkpoints in `folder`. OpenClaw follows whole paths."""

    def into_folder(found: re.Match[bytes]) -> bytes:
        name = last_part(quoted_text(found[2]))
        return found[1] + jsontext.encode(f"{folder}/{name}") if name else found[0]

    return paths.sub(into_folder, data)


def put_row(store: Store, key: str, data: bytes | None) -> None:
    """Change a store that no runtime has open. `Store.flush` then writes its file."""
    if key in store.table.rows:
        store.apply(0, RowPatch(key, read_facts(store.table.rows[key]).session_id or None, None))
    if data is not None:
        store.apply(0, RowPatch(key, None, jsontext.decode(data, jsontext.RAW_OBJECT)))
