"""Which sessions an export or an erasure is of. All of this is pure.

A person's selection never holds a session that strangers or the operator share: no group, no main
session, and no token's pattern that does not name the person.
"""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from turnkeeper.config.schema import Config
from turnkeeper.sessions import keys
from turnkeeper.sessions.routing import Inbound, person_name, route_key


class Selection(NamedTuple):
    exact: frozenset[str] = frozenset()
    """Keys, in which a `*` is only a character. Each stands for its threads too."""
    patterns: frozenset[str] = frozenset()

    def has(self, key: str) -> bool:
        if key in self.exact or keys.thread_parent(key) in self.exact:
            return True
        return any(keys.matcher(pattern)(key) for pattern in self.patterns)

    @property
    def prefixes(self) -> set[str]:
        """Every selected key starts with one of these."""
        return {*self.exact, *(pattern.partition("*")[0] for pattern in self.patterns)}


def of_key_or_pattern(text: str, config: Config) -> Selection:
    """Raises `InvalidRequestError` if it is neither."""
    key = frozenset([keys.canonical_key(text, config)])
    return Selection(patterns=key) if "*" in text else Selection(exact=key)


def of_person(
    person: str, chats: Iterable[Inbound], token_patterns: Iterable[str], config: Config
) -> Selection:
    """Their linked session, what each chat had before it was linked, and their web sessions."""
    name = keys.user_name(person)
    exact = {f"agent:{agent_id}:{person_name(person)}" for agent_id in config.agents}
    if config.session.dm_scope != "main":
        routes = [replace(chat, agent_id=agent_id) for chat in chats for agent_id in config.agents]
        exact.update(route_key(route, config) for route in routes)
    patterns = {f"agent:{agent_id}:web:{name}:*" for agent_id in config.agents}
    for pattern in token_patterns:
        fixed_parts = keys.name_of(pattern).partition("*")[0].split(":")
        is_named = name in (fixed_parts[:-1] if "*" in pattern else fixed_parts)
        if is_named and not keys.is_main(pattern, config):
            patterns.add(pattern)
    return Selection(frozenset(exact), frozenset(patterns))


def configured_chats(person: str, config: Config) -> list[Inbound]:
    """The chats that `identityLinks` gives a person."""
    links = (link.partition(":") for link in config.session.identity_links.get(person, ()))
    return [Inbound(channel, peer) for channel, _, peer in links if channel and peer]
