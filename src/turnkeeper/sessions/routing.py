"""From where a message came to the session that it belongs in.

A key is lower case and split at colons, while a channel's ids are any text. So ids are escaped, and
two different chats share a key only where `dmScope` or a link says that they should.
"""

import re
from collections.abc import Mapping
from typing import Literal, cast

import msgspec
from msgspec.structs import replace

from turnkeeper.config.schema import Config, SendPolicy, SessionConfig
from turnkeeper.errors import InvalidRequestError
from turnkeeper.sessions import keys
from turnkeeper.sessions.rows import Row

_CHANNELS_THAT_IGNORE_CASE = frozenset(
    {"discord", "imessage", "irc", "slack", "telegram", "twitch", "whatsapp"}
)
# What in an id could be taken for the structure of a key, or lost when the key is trimmed.
_STRUCTURE = re.compile(r"%|:(?=(?:thread|topic)(?::|$))|(?<=\.)\.|[\s\x00-\x1f\x7f-\x9f]", re.I)

ChatType = Literal["direct", "group", "channel", "room"]

SHARED_CHATS: tuple[ChatType, ...] = ("group", "channel", "room")
_KIND = re.compile(r"(user|group|channel|room):(.+)")
_CHANNELS_WITH_KINDS = ("discord", "matrix", "mattermost", "msteams", "signal", "slack", "telegram")
"""OpenClaw writes their recipients as `user:ID` or `channel:ID`."""


class Inbound(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Where a message came from, and so where its reply goes. Ids are kept exactly as given."""

    channel: str
    peer: str
    """The person in a direct chat; otherwise the group, channel or room."""
    chat_type: Literal["direct", "group", "channel", "room"] = "direct"
    account: str | None = None
    """Which of the bot's accounts on that channel."""
    thread: str | None = None
    agent_id: str | None = None


def route_key(inbound: Inbound, config: Config, people: Mapping[str, str] | None = None) -> str:
    """The key of `inbound`'s session. Two different chats never get the same one by accident.

    `people` names the person who is linked to each `address_of` a direct chat.
    """
    try:
        msgspec.convert(msgspec.to_builtins(inbound), Inbound)
    except (msgspec.ValidationError, TypeError) as error:
        raise InvalidRequestError(f"A route's ids are text, so use str(id). {error}") from None
    channel = _channel_name(inbound.channel)
    if not channel or not inbound.peer.strip():
        raise InvalidRequestError("A route needs a channel and a peer.")
    if inbound.chat_type == "direct":
        person = people and people.get(address_of(inbound, config))
        if person and config.session.dm_scope != "main":
            rest = person_name(person)
        else:
            rest = _direct_name(inbound, channel, config.session)
        cased = False
    else:
        cased = channel == "matrix" or (channel, inbound.chat_type) == ("signal", "group")
        rest = f"{channel}:{inbound.chat_type}:{_id(inbound.peer, channel, cased)}"
    if inbound.thread:
        is_topic = channel == "telegram" and inbound.chat_type != "direct"
        rest += f":{'topic' if is_topic else 'thread'}:{_id(inbound.thread, channel, cased)}"
    agent_id = inbound.agent_id or config.default_agent_id
    return keys.canonical_key(f"agent:{agent_id}:{rest}", config, agent_id)


def address_of(chat: Inbound, config: Config) -> str:
    """What tells one direct chat from all others, in whichever agent and thread."""
    channel = _channel_name(chat.channel)
    by_account = config.session.dm_scope == "per-account-channel-peer"
    account = f"{_name(chat.account or 'default')}:" if by_account else ""
    return f"{channel}:{account}direct:{_id(chat.peer, channel, cased=False)}"


def person_name(person: str) -> str:
    """The key, without its agent, of the session that a person's linked chats share."""
    return f"{keys.PERSON}:direct:{keys.user_name(person)}"


def routed_row(row: Row, key: str, inbound: Inbound | None) -> Row:
    """`row`, noting where the latest message came from."""
    if inbound is None:
        return row if row.chat_type else replace(row, chat_type=keys.chat_type_of(key))
    channel, thread = inbound.channel.strip().lower(), inbound.thread
    place = {"channel": channel, "to": inbound.peer, "accountId": inbound.account}
    return replace(
        row,
        chat_type=inbound.chat_type,
        last_channel=channel,
        last_account_id=inbound.account,
        last_to=inbound.peer,
        last_thread_id=thread,
        delivery_context={name: it for name, it in {**place, "threadId": thread}.items() if it},
    )


def last_route(row: Row | None) -> Inbound | None:
    """Where the session's latest message from a person came from."""
    if not (row and row.last_channel and row.last_to):
        return None
    route = parse_recipient(row.last_channel, row.last_to)
    return replace(
        route,
        chat_type=row.chat_type if row.chat_type in SHARED_CHATS else route.chat_type,
        account=row.last_account_id,
        thread=str(row.last_thread_id) if row.last_thread_id else route.thread,
    )


def parse_recipient(channel: str, to: str) -> Inbound:
    """A recipient as an adapter knows it. OpenClaw writes `telegram:7` and `channel:C01`."""
    route = Inbound(channel, to.removeprefix(f"{channel}:") or to)
    if channel in _CHANNELS_WITH_KINDS and (kind := _KIND.fullmatch(route.peer)):
        route = Inbound(channel, kind[2], cast(ChatType, kind[1].replace("user", "direct")))
    if channel == "telegram" and ":topic:" in route.peer:
        group, _, topic = route.peer.partition(":topic:")
        route = Inbound(channel, group, "group", thread=topic)
    return route


def may_send(key: str, row: Row | None, policy: SendPolicy) -> bool:
    """The session's own `sendPolicy`, else the rules, of which a denial wins."""
    if row and row.send_policy:
        return row.send_policy != "deny"
    if not policy.rules:
        return policy.default == "allow"
    channel = keys.channel_of(key) or (row.last_channel if row else None)
    chat_type = keys.chat_type_of(key)
    lower = key.lower()
    actions = {
        rule.action
        for rule in policy.rules
        if (match := rule.match)
        and (not match.channel or match.channel.lower() == channel)
        and (not match.chat_type or match.chat_type.lower().replace("dm", "direct") == chat_type)
        and lower.startswith((match.raw_key_prefix or "").lower())
        and any(
            k.startswith((match.key_prefix or "").lower()) for k in (lower, keys.name_of(lower))
        )
    }
    return "deny" not in actions and ("allow" in actions or policy.default == "allow")


def _direct_name(inbound: Inbound, channel: str, config: SessionConfig) -> str:
    if config.dm_scope == "main":
        return config.main_key
    peer = _linked_peer(inbound.peer, channel, config)
    match config.dm_scope:
        case "per-peer":
            return f"direct:{peer}"
        case "per-channel-peer":
            return f"{channel}:direct:{peer}"
        case "per-account-channel-peer":
            return f"{channel}:{_name(inbound.account or 'default')}:direct:{peer}"


def _linked_peer(peer: str, channel: str, config: SessionConfig) -> str:
    """The name that `identityLinks` gives this person, else their own id."""
    own = _id(peer, channel, cased=False)
    for name, links in config.identity_links.items():
        for link in links:
            prefix, _, rest = link.partition(":")
            if _id(rest if prefix.lower() == channel else link, channel, cased=False) == own:
                return _id(name.lower(), channel, cased=False)
    if own in map(str.lower, config.identity_links):  # A stranger whose id is someone's name.
        return _escaped(own[0]) + own[1:]
    return own


def _channel_name(channel: str) -> str:
    """No channel's chats may get a linked person's key."""
    name = _name(channel)
    return _escaped(name[0]) + name[1:] if name == keys.PERSON else name


def _name(text: str) -> str:
    return _STRUCTURE.sub(lambda match: _escaped(match[0]), text.strip().lower()).replace(
        ":", "%3a"
    )


def _id(text: str, channel: str, cased: bool) -> str:
    """Keys are lower-cased, so where case matters and would be lost, capitals are escaped."""
    text = _STRUCTURE.sub(lambda match: _escaped(match[0]), text)
    if cased:
        return text
    if channel in _CHANNELS_THAT_IGNORE_CASE:
        return text.lower()
    return "".join(char if char == char.lower() else _escaped(char) for char in text)


def _escaped(char: str) -> str:
    return "".join(f"%{byte:02x}" for byte in char.encode())
