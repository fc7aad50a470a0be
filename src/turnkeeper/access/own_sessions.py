"""Which sessions are a caller's own, for the routes where a client names only a chat. All pure.

An end user's are those of their token's pattern, with the chat's name in place of `*`. So no name
that a client can choose leads to another user's session.
"""

import re

from turnkeeper.access.grant import Grant
from turnkeeper.config.schema import Config
from turnkeeper.sessions import keys
from turnkeeper.storage.sql.tokens import Token
from turnkeeper.transcript.messages import Sender


def token_of_user(user_id: str, config: Config) -> Token:
    """The rights of a user whom the host program has identified: the sessions `web:<id>:*`."""
    name = keys.user_name(user_id)
    sessions = f"agent:{config.default_agent_id}:web:{name}:*"
    return Token(f"user:{name}", sessions, Sender(user_id), 0, None)


def pattern(grant: Grant, agent_id: str) -> str:
    """The caller's sessions. The operator's are all of the agent's."""
    return grant.token.sessions if grant.token else f"agent:{agent_id}:*"


def chat_pattern(grant: Grant, config: Config) -> str:
    """The sessions of the caller's chats under `/api/chat`."""
    return grant.token.sessions if grant.token else f"agent:{config.default_agent_id}:chat:*"


def key_of(sessions: str, name: str) -> str:
    """The key of the chat `name` among `sessions`. A pattern with no `*` has only one."""
    return sessions.replace("*", name)


def name_in(sessions: str, key: str) -> str:
    """The name that `key_of` turns into `key`; `""` if there is none."""
    first, *rest = map(re.escape, sessions.split("*"))
    match = re.fullmatch(first + "(.+)" + r"\1".join(rest), key) if rest else None
    return match[1] if match else "" if rest else "main"


def agent_ids(grant: Grant, config: Config) -> list[str]:
    """The agents that the caller can talk to, their default one first."""
    if grant.token:
        return [id_ for id_ in config.agents if id_ == keys.agent_of(grant.token.sessions)]
    return sorted(config.agents, key=lambda id_: id_ != config.default_agent_id)
