"""Session keys: `agent:<agent>:<rest>`, in one canonical spelling."""

import fnmatch
import re
import string
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

from turnkeeper.config.schema import Config
from turnkeeper.errors import InvalidRequestError
from turnkeeper.patterns import lazy_pattern

MAX_KEY_CHARS = 512
MAX_USER_ID_CHARS = 256
PERSON = "person"
"""Stands where the channel would, in the key of a person whose chats are linked."""

_PLAIN = frozenset((string.ascii_lowercase + string.digits + "_-@.").encode())
# After `web:`, these would make a key read as a group, a thread or a routed chat.
_KEY_WORDS = ("direct", "dm", "group", "channel", "room", "thread", "topic", ".", "..")
_AGENT_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
_UNPRINTABLE = lazy_pattern(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_CLIMBS = lazy_pattern(r"(?:^|[:/\\])\.\.(?:$|[:/\\])")
# OpenClaw keeps the case of these two kinds of id, and so must we to find its rows.
_CASED_ID = re.compile(r"(signal:group|matrix:(?:channel|group|room)):(.+)", re.IGNORECASE)
_THREAD = re.compile(r"(.+):(thread|topic):(.+?)")
_SYNTHETIC = re.compile(
    r"(?:cron|hook|node|acp|subagent):|(?:.*:)?heartbeat$|explicit:model-run-[0-9a-f-]{36}$"
)
# A channel may be called `hook`, and a person `heartbeat`.
_ROUTED = re.compile(r"(?:[^:]+:){0,2}(?:direct|dm|group|channel|room):(?![^:]+:heartbeat$).")

KeyKind = Literal["direct", "group", "thread"]


def canonical_key(key: str, config: Config, agent_id: str | None = None) -> str:
    """Lower-case `key`, and give a bare one its agent. `main` is the agent's main session."""
    agent, rest = _agent_and_name(key.strip(), agent_id, config.default_agent_id)
    return main_key(agent, config) if rest == "main" else f"agent:{agent}:{rest}"


@lru_cache(maxsize=256)  # One request asks several times.
def _agent_and_name(key: str, agent_id: str | None, default_agent_id: str) -> tuple[str, str]:
    if not key or len(key) > MAX_KEY_CHARS:
        raise InvalidRequestError(f"A session key has 1 to {MAX_KEY_CHARS} characters.")
    if not key.isprintable() and _UNPRINTABLE.search(key):
        raise InvalidRequestError(f"Session key {key!r} has a control character in it.")
    if ".." in key and _CLIMBS.search(key):
        raise InvalidRequestError(f"Session key {key!r} has '..' in it; a key is not a path.")
    if key[:6].lower() == "agent:":
        agent, _, rest = key[6:].partition(":")
        if agent_id and agent_id.lower() != agent.lower():
            raise InvalidRequestError(f"Session key {key!r} is not of agent {agent_id!r}.")
    else:
        agent, rest = agent_id or default_agent_id, key
    if not rest or not _AGENT_ID.fullmatch(agent := agent.lower()):
        raise InvalidRequestError(f"Session key {key!r} is not of the form agent:<id>:<name>.")
    cased = _CASED_ID.fullmatch(rest)
    return agent, f"{cased[1].lower()}:{cased[2]}" if cased else rest.lower()


def user_name(user_id: str) -> str:
    """A user's id as a part of a key. Raises `InvalidRequestError` if it is too long.

    Keys ignore case and give `:` and `*` a meaning, so any other character than a small letter, a
    digit or one of `_-@.` is written as `%xx`. Two ids therefore never share a session.
    """
    plain = () if user_id in _KEY_WORDS else _PLAIN
    name = "".join(
        chr(b) if b in plain else f"%{b:02x}" for b in user_id.encode(errors="surrogatepass")
    )
    if len(name) > MAX_USER_ID_CHARS:
        raise InvalidRequestError(
            f"A user's id has at most {MAX_USER_ID_CHARS} characters in a key."
        )
    return name


def main_key(agent_id: str, config: Config) -> str:
    return f"agent:{agent_id}:{config.session.main_key.lower()}"


@lru_cache(maxsize=1024)
def matcher(pattern: str) -> Callable[[str], object]:
    """Tests keys against a pattern in which only `*` is special."""
    return re.compile(fnmatch.translate(re.sub(r"[?[]", r"[\g<0>]", pattern))).match


@lru_cache(maxsize=4096)
def agent_of(key: str) -> str:
    return key.split(":", 2)[1]


@lru_cache(maxsize=4096)
def name_of(key: str) -> str:
    """The key without its agent."""
    return key.split(":", 2)[-1] if key.startswith("agent:") else key


def is_main(key: str, config: Config) -> bool:
    return name_of(key) == config.session.main_key.lower()


def is_synthetic(key: str) -> bool:
    """Whether a program, and no person, is on the other side."""
    name = name_of(key)
    return _SYNTHETIC.match(name) is not None and not _ROUTED.match(name)


def is_group(key: str) -> bool:
    parts = name_of(key).split(":", 2)
    return len(parts) == 3 and parts[1] in ("group", "channel", "room")


def chat_type_of(key: str) -> str:
    return name_of(key).split(":")[1] if is_group(key) else "direct"


def kind_of(key: str) -> KeyKind:
    return "thread" if _THREAD.fullmatch(name_of(key)) else "group" if is_group(key) else "direct"


@lru_cache(maxsize=4096)
def channel_of(key: str) -> str | None:
    parts = name_of(key).split(":")
    named = is_group(key) or "direct" in parts[1:3] or "dm" in parts[1:3]
    return parts[0] if named and parts[0] != PERSON else None


def thread_parent(key: str) -> str | None:
    """The session that a thread branches from. A Telegram topic stands alone."""
    match = _THREAD.fullmatch(key)
    return match[1] if match and match[2] == "thread" and match[1].count(":") > 1 else None


def topic_of(key: str) -> str | None:
    match = _THREAD.fullmatch(key)
    return match[3] if match and match[2] == "topic" else None
