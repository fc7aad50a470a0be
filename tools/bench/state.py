"""The state directory that a target starts on: its config, and sessions with a past."""

import os
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import msgspec

from tools.bench.client import TOKEN, key_of
from tools.bench.script import Script, words

STORE = "agents/main/sessions/sessions.json"
WIDE_WINDOW = 2_000_000

_OFF = {"enabled": False}
_TOKENS = {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0}
_BY_MODEL = {
    "role": "assistant",
    "api": "openai-completions",
    "provider": "mock",
    "model": "chat",
    "stopReason": "stop",
    "usage": _TOKENS | {"totalTokens": 0, "cost": _TOKENS | {"total": 0}},
}


def write_config(
    state: Path, target: str, url: str, window: int = WIDE_WINDOW, **compaction: object
) -> None:
    """The same for all, with everything off that a peer would do and Turnkeeper would not."""
    limits = {"maxTokens": 1024, "compat": {"supportsUsageInStreaming": True}}
    windows = {"chat": window, "summary": WIDE_WINDOW, "slow-summary": WIDE_WINDOW}
    models = [{"id": m, "name": m, "contextWindow": size} | limits for m, size in windows.items()]
    provider = {"api": "openai-completions", "baseUrl": url, "apiKey": "none", "models": models}
    agent = {
        "model": {"primary": "mock/chat"},
        "compaction": {"model": "mock/summary", "memoryFlush": _OFF} | compaction,
        "heartbeat": {"every": "0m"},
        "maxConcurrent": 1024,
        "workspace": str(state / "workspace"),
    }
    config: dict[str, Any] = {
        "agents": {"defaults": agent},
        "gateway": {"mode": "local", "auth": {"mode": "token", "token": TOKEN}},
        "models": {"mode": "replace", "providers": {"mock": provider}},
        "session": {
            "maintenance": {"mode": "warn", "maxEntries": 10_000_000},
            "reset": {"mode": "idle", "idleMinutes": 1_000_000},
        },
    }
    if target.startswith("openclaw"):
        agent |= {"contextInjection": "never", "skills": [], "skipBootstrap": True}
        config["gateway"] |= {"bind": "loopback", "controlUi": _OFF, "reload": {"mode": "off"}}
        config["session"]["maintenance"]["mode"] = "enforce"  # Its warnings cost it more.
        config |= dict.fromkeys(("browser", "cron", "diagnostics", "plugins"), _OFF) | {
            "discovery": {"mdns": {"mode": "off"}},
            "logging": {"level": "warn", "consoleLevel": "warn", "file": str(state / "log")},
            "tools": {"profile": "minimal"},
            "update": {"auto": _OFF, "checkOnStart": False},
        }
    if target == "openclaw-7":
        config["audit"] = config["models"]["pricing"] = _OFF
    if target == "openclaw-9":
        config["telemetry"] = config["logging"]["audit"] = config["models"]["catalogRefresh"] = _OFF
        agent["utilityModel"] = ""
    (state / "workspace").mkdir(parents=True, exist_ok=True)
    (state / "openclaw.json").write_bytes(msgspec.json.encode(config))


class Past(NamedTuple):
    """A session to seed."""

    session: str
    messages: int = 2
    extra_words: int = 0
    """In each message. A word is about seven bytes."""
    row_bytes: int = 0
    age_days: int = 0

    def text(self, number: int) -> str:
        script = Script(f"old.{number // 2}")
        said = script.reply if number % 2 else script.message
        return " ".join([said, *words(str(number), self.extra_words)])


def rows(count: int, row_bytes: int = 0) -> list[Past]:
    return [Past(f"row-{number}", row_bytes=row_bytes) for number in range(count)]


def expired_rows(count: int) -> list[Past]:
    return [Past(f"cron:job-{number}", age_days=90) for number in range(count)]


def transcript_of(session: str, megabytes: int) -> Past:
    return Past(session, messages=megabytes * 400, extra_words=290)


def seed(state: Path, pasts: Iterable[Past]) -> None:
    store, table = state / STORE, {}
    store.parent.mkdir(parents=True, exist_ok=True)
    for past in pasts:
        session_id, at = str(uuid4()), int(time.time() - past.age_days * 86_400) * 1000
        path = store.with_name(f"{session_id}.jsonl")
        with open(path, "wb") as file:
            for entry in _entries(past, session_id, at, state):
                file.write(msgspec.json.encode(entry) + b"\n")
        row = {"sessionId": session_id, "sessionFile": str(path), "chatType": "direct"}
        times = {"updatedAt": at, "sessionStartedAt": at, "lastInteractionAt": at}
        # It is the list of skills that makes real rows large.
        prompt = " ".join(words(session_id, past.row_bytes // 7))
        skills = {"skillsSnapshot": {"prompt": prompt, "skills": []}} if prompt else {}
        table[key_of(past.session)] = row | times | skills
    store.write_bytes(msgspec.json.format(msgspec.json.encode(table)))
    os.sync()  # Or the target's first syncs would pay for these writes.


def _entries(past: Past, session_id: str, at: int, state: Path) -> Iterator[dict[str, object]]:
    when = {"timestamp": f"{datetime.fromtimestamp(at / 1000, UTC):%FT%T}.000Z"}
    yield {"type": "session", "version": 3, "id": session_id, "cwd": f"{state}/workspace"} | when
    parent = None
    for number in range(past.messages):
        content = [{"type": "text", "text": past.text(number)}]
        message = {"role": "user", "content": content, "timestamp": at - past.messages + number}
        message |= _BY_MODEL if number % 2 else {}
        entry_id = f"{number:08x}"
        yield {"type": "message", "id": entry_id, "parentId": parent, **when, "message": message}
        parent = entry_id
