"""How the time and memory of `turnkeeper import` grow with an OpenClaw 2026.9 directory.

    uv run python tools/import_cost.py 2500 5000 10000

Each session has 20 messages of 400 characters, and every tenth has a reset among them.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

_TABLES = """
CREATE TABLE session_nodes (session_key PRIMARY KEY, current_session_id, entry_json);
CREATE TABLE session_windows (session_id PRIMARY KEY, session_key, created_at);
CREATE TABLE transcript_events (session_id, seq, event_json, PRIMARY KEY (session_id, seq));
"""
_STAMP = "2027-01-01T00:00:00.000Z"


def write_source(folder: Path, sessions: int) -> None:
    (path := folder / "agents/main/agent/openclaw-agent.sqlite").parent.mkdir(parents=True)
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_TABLES)
        for number in range(sessions):
            key, id_ = f"agent:main:web:{number}", f"session-{number}"
            row = json.dumps({"sessionId": id_, "updatedAt": number, "label": str(number)})
            database.execute("INSERT INTO session_nodes VALUES (?, ?, ?)", (key, id_, row))
            database.execute("INSERT INTO session_windows VALUES (?, ?, 0)", (id_, key))
            events = enumerate(transcript(id_, has_reset=number % 10 == 0))
            database.executemany(
                "INSERT INTO transcript_events VALUES (?, ?, ?)",
                [(id_, seq, json.dumps(event)) for seq, event in events],
            )


def transcript(session_id: str, has_reset: bool) -> list[dict[str, object]]:
    content = [{"type": "text", "text": "word " * 80}]
    entries: list[dict[str, object]] = [
        {"type": "message", "message": {"role": role, "content": content}}
        for role in ("user", "assistant") * 10
    ]
    if has_reset:
        entries.insert(10, {"type": "reset"})
    for at, entry in enumerate(entries):
        entry |= {"id": str(at), "parentId": str(at - 1) if at else None, "timestamp": _STAMP}
    return [{"type": "session", "version": 4, "id": session_id}, *entries]


def main() -> None:
    print("sessions  seconds  CPU seconds  peak MB")
    for sessions in map(int, sys.argv[1:] or ["10000"]):
        with tempfile.TemporaryDirectory() as folder:
            write_source(source := Path(folder, "theirs"), sessions)
            arguments = ["import", str(source), "--state-dir", f"{folder}/ours", "--json"]
            started, command = time.monotonic(), [sys.executable, "-m", "turnkeeper", *arguments]
            with subprocess.Popen(command, stdout=subprocess.PIPE, env={"HOME": folder}) as process:
                assert process.stdout
                if json.load(process.stdout)["sessions"] != sessions:
                    sys.exit("Not every session came.")
                used = os.wait4(process.pid, 0)[2]
            seconds, cpu = time.monotonic() - started, used.ru_utime + used.ru_stime
            megabytes = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            print(f"{sessions:8}  {seconds:7.1f}  {cpu:11.1f}  {megabytes:7.0f}", flush=True)


if __name__ == "__main__":
    main()
