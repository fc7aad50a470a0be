"""Sessions folders that are written by hand, as OpenClaw or an editor would leave them."""

import json
import os

from turnkeeper.transcript.entries import epoch_ms, iso_time

NOW = epoch_ms("2027-01-02T12:00:00Z")
DAY = 86_400_000


def ago(days):
    return round(NOW - days * DAY)


def archived(name, reason, days):
    return f"{name}.{reason}.{iso_time(ago(days)).replace(':', '-')}"


def write_file(folder, name, *, days=0, text="hello", owner=None, parent=None):
    header = {"type": "session", "version": 3, "id": name.partition(".")[0]}
    lines = [header | ({"parentSession": f"/elsewhere/{parent}"} if parent else {})]
    if owner:
        data = {"sessionKey": owner}
        lines.append(
            {"type": "custom", "id": "o", "customType": "turnkeeper:session", "data": data}
        )
    if text:
        lines.append({"type": "message", "id": "m", "message": {"role": "user", "content": text}})
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    os.utime(path, (ago(days) / 1000,) * 2)
    return path


def add_row(folder, key, session_id, *, days=0, text="hello", parent=None, **fields):
    """A row and its transcript. A `key` with no prefix is of the agent that owns the folder."""
    path = write_file(folder, f"{session_id}.jsonl", days=days, text=text, parent=parent)
    key = key if key.startswith("agent:") else f"agent:{folder.parent.name}:{key}"
    put_rows(folder, {key: {"sessionId": session_id, "updatedAt": ago(days), **fields}})
    return path


def put_rows(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    store = folder / "sessions.json"
    earlier = json.loads(store.read_bytes()) if store.exists() else {}
    store.write_text(json.dumps(earlier | rows, indent=2))


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def holding(folder, text):
    """The files that have `text` in them, in any case."""
    return [
        name for name, data in snapshot(folder).items() if text.lower().encode() in data.lower()
    ]


def limits(**settings):
    return {"session": {"maintenance": settings}}
