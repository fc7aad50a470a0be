"""Where a message that the assistant starts should go, and which session that chat has.

A job or heartbeat of the main session speaks to the operator. Under the default `dmScope` every
direct chat has a session of its own, so the main session's last route is not where the operator
last wrote; and where everyone shares the main session, it may be a stranger's.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from turnkeeper.config.schema import Config
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions import keys
from turnkeeper.sessions.listing import Query
from turnkeeper.sessions.routing import (
    SHARED_CHATS,
    Inbound,
    last_route,
    parse_recipient,
    route_key,
)
from turnkeeper.sessions.rows import Row
from turnkeeper.storage.format.patches import session_row
from turnkeeper.storage.interface import Storage

_ANY_CHANNEL = ("last", "owner")


async def route_for(
    storage: Storage,
    config: Config,
    key: str,
    channel: str | None = None,
    to: str | None = None,
    account: str | None = None,
    thread: str | int | None = None,
) -> Inbound | None:
    """The route of a reply on behalf of session `key`; `None` if there is none.

    What is not given is taken from the last route, unless that leads to another channel or chat.
    """
    channel = (channel or "last").strip().lower()
    last = last_route(await storage.read_row(key))
    if keys.is_main(key, config) and config.commands.owner_allow_from:
        last = await _operators_route(storage, config, key, channel) or (last if to else None)
    elif channel == "owner":
        return None
    if last and channel in (*_ANY_CHANNEL, last.channel):
        channel, account = last.channel, account or last.account
    else:
        last = None
    if to and channel not in _ANY_CHANNEL:
        route = parse_recipient(channel, to)
        if last and last.peer == route.peer:
            route = replace(route, chat_type=last.chat_type)
    elif last:
        route = last
    else:
        return None
    return replace(route, account=account, thread=str(thread) if thread else route.thread)


def is_operators(route: Inbound, config: Config) -> bool:
    """Whether this is a direct chat with someone whom the config names as the operator."""
    names = (route.peer, f"{route.channel}:{route.peer}")
    named = any(str(owner) in names for owner in config.commands.owner_allow_from)
    return named and route.chat_type == "direct"


async def session_of(storage: Storage, config: Config, route: Inbound, speaker: str) -> str:
    """The key of the session in which this chat's answer to session `speaker` will arrive.

    A job names a recipient, but neither the kind of chat nor the agent that an adapter gives its
    messages to. So a session that exists is preferred, and first one of the job's own agent.
    """
    own, agent_id = last_route(await storage.read_row(speaker)), keys.agent_of(speaker)
    if own == route and not keys.is_main(speaker, config):
        return speaker
    kinds, people = dict.fromkeys([*SHARED_CHATS, route.chat_type]), storage.links.people
    candidates = [
        route_key(replace(route, chat_type=kind, agent_id=agent), config, people)
        for agent in dict.fromkeys([agent_id, *config.agents])
        for kind in kinds
    ]
    rows = await storage.read_rows(candidates)
    if key := next((key for key in candidates if session_row(rows.get(key))), None):
        return key
    is_group = route.peer.endswith("@g.us") or (route.channel, route.peer[0]) == ("telegram", "-")
    kind = "group" if is_group else route.chat_type
    return route_key(replace(route, chat_type=kind, agent_id=agent_id), config, people)


async def _operators_route(
    storage: Storage, config: Config, key: str, channel: str
) -> Inbound | None:
    """The operator's latest direct chat with this agent, on `channel` if that names one."""
    rows = [
        await storage.read_row(key),
        *await _operators_rows(storage, config, keys.agent_of(key)),
    ]
    chats = [
        (row.last_interaction_at or row.updated_at or 0, route)
        for row in rows
        if row and (route := last_route(row)) and is_operators(route, config)
        if channel in (*_ANY_CHANNEL, route.channel)
    ]
    if chats:
        return max(chats, key=lambda chat: chat[0])[1]
    # A shared main session remembers only its last sender, so the operator's address has to do.
    if channel == "owner" or config.session.dm_scope == "main":
        named = (Inbound(name, peer) for name, peer in _operators(config) if name)
        return next((each for each in named if channel in (*_ANY_CHANNEL, each.channel)), None)
    return None


async def _operators_rows(storage: Storage, config: Config, agent_id: str) -> list[Row | None]:
    """Rows that may be the operator's. Keys are searched only where one cannot be worked out."""
    scope, rows = config.session.dm_scope, list[Row | None]()
    if scope == "main":
        return rows
    for channel, peer in _operators(config):
        try:
            key = route_key(
                Inbound(channel or "any", peer, agent_id=agent_id), config, storage.links.people
            )
        except InvalidRequestError:
            continue
        if channel and scope != "per-account-channel-peer":
            rows.append(await storage.read_row(key))
            continue
        linked = (
            name.lower()
            for name, links in config.session.identity_links.items()
            if any(link.endswith(f":{peer}") for link in links)
        )
        for name in {key.rpartition("direct:")[2], peer.lower(), *linked}:
            query = Query(agent_ids=[agent_id], key_pattern=f"*:direct:{name}")
            rows += [listed.row for listed in (await storage.select(query)).sessions]
    return rows


def _operators(config: Config) -> Iterator[tuple[str | None, str]]:
    """Each one's channel, if it is written, and id."""
    for owner in map(str, config.commands.owner_allow_from):
        if named := re.fullmatch(r"([a-z][\w-]*):(.+)", owner):
            yield named[1], named[2]
        elif owner != "*":
            yield None, owner
