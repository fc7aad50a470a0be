"""A customer as one thing: joining their chats, and finding, exporting and erasing all of them."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
import trio
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.runtime.actor import lifecycle
from turnkeeper.runtime.handles.erasure import erase_tree
from turnkeeper.runtime.handles.export import Export, Format, Held
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.sessions import keys, selection
from turnkeeper.sessions.routing import Inbound, address_of, route_key
from turnkeeper.sessions.selection import Selection
from turnkeeper.storage.erasure import clean_logs
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.interface import Survey
from turnkeeper.storage.sql.tokens import Token

REFRESH_SECONDS = 1
_REFRESHES_ALONE = 30
"""With no other node in sight, one in this many is made: a command may have come and gone."""


class AllErased(msgspec.Struct, frozen=True, rename="camel"):
    """What `Runtime.erase` removed, and what it left."""

    sessions: tuple[str, ...]
    removed_files: int
    revoked_tokens: int
    unlinked_chats: int
    forks: tuple[str, ...]
    """Other sessions that began from one of these. They may hold a copy, and are not erased."""
    unattributed: tuple[str, ...]
    """Archives that OpenClaw left with no sign of whose they are. They stay."""


class _Found(NamedTuple):
    held: Held
    selection: Selection
    surveys: dict[str, Survey]


class Customers:
    """Its public methods are the runtime's."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._config, self._storage = supervisor.services.config, supervisor.services.storage

    async def link(self, person: str, *chats: Inbound) -> None:
        """Have these direct chats share one session from now on. That is durable on return.

        A person's first link carries on from the context of the chat that was used last. Call it
        only once the person has proved that each chat is theirs.

        Args:
            person: Your own id for them. Later calls add chats to the same person.
            chats: Where they write from.

        Raises:
            InvalidRequestError: A chat is not a direct one, or is linked to someone else.
        """
        _check_name(person, "A person's id")
        keys.user_name(person)
        by_address = self._by_address(chats)
        is_new = not await self._storage.links.chats_of(person)
        await self._storage.links.add(person, by_address)
        for agent_id in list(self._config.agents) if is_new else ():
            await self._carry_on([replace(each, agent_id=agent_id) for each in by_address.values()])

    async def unlink(self, *chats: Inbound) -> int:
        """Give each chat its own session again. Returns how many were linked.

        The person keeps the shared session, and the chat no longer reaches it.

        Args:
            chats: Direct chats, as they were given to `link`.
        """
        return await self._storage.links.remove(list(self._by_address(chats)))

    async def holdings(self, what: str) -> Held:
        """Return what `export` would give and `erase` would remove.

        Args:
            what: A session's key, a pattern such as `web:u17:*`, or a person's id. Write
                `person:ID` where a session has the same name.

        Raises:
            InvalidRequestError: Nothing is held under that name, or it is ambiguous.
        """
        return (await self._find(what)).held

    async def export(self, what: str, form: Format = "json") -> str:
        """Return all that is held, as one document.

        It has every transcript with the branches that were left, archives, private notes,
        sub-agents' sessions, runs, waits, deliveries and usage, and tokens without their secrets.

        Args:
            what: As for `holdings`.
            form: `json` or `markdown`.

        Raises:
            InvalidRequestError: Nothing is held under that name, or it is ambiguous.
        """
        export, pages = await self._open_export(what, form), list[str]()
        while not export.is_done:
            pages.append(await export.next_page())
        return "".join(pages)

    async def erase(self, what: str) -> AllErased:
        """Remove for good all that `export` would give. The ledger keeps amounts with no name.

        If this is cut short, calling it again finishes the work.

        Args:
            what: As for `holdings`.

        Returns:
            What was removed, and what was left.

        Raises:
            InvalidRequestError: Nothing is held under that name, or it is ambiguous.
        """
        storage, (held, chosen, _) = self._storage, await self._find(what)
        erased = [await erase_tree(self._supervisor, key) for key in held.sessions]
        # Tokens and links go late, because they are how a second attempt finds the sessions.
        for token in held.tokens:
            await storage.tokens.revoke(token.id)
        if held.chats:
            await self.unlink(*held.chats)
        await self._forget_names(await self._sender_names(held))
        # Some may have been written to meanwhile. An erasure also scrubs what was just deleted.
        again = [
            key
            for agent_id in list(self._config.agents)
            for prefix in sorted(chosen.prefixes)
            for key in await storage.keys_matching(agent_id, f"{prefix}*")
            if chosen.has(key)
        ]
        if not again and (held.tokens or held.chats or held.person):
            again = [keys.canonical_key(f"nobody:{storage.clock.new_id()}", self._config)]
        erased += [await erase_tree(self._supervisor, key) for key in dict.fromkeys(again)]
        return AllErased(
            held.sessions,
            sum(each.removed_files for each in erased),
            len(held.tokens),
            len(held.chats),
            tuple(sorted({fork for each in erased for fork in each.forks} - {*held.sessions})),
            tuple(erased[-1].unattributed) if erased else (),
        )

    async def follow_peers(self) -> None:
        """Learn of the links that other nodes make, until cancelled."""
        while True:
            for _ in range(_REFRESHES_ALONE):
                had_peers = self._storage.ownership.has_peers
                await trio.sleep(REFRESH_SECONDS)
                if had_peers or self._storage.ownership.has_peers:
                    break
            with suppress(TurnkeeperError):  # The lease says in the log that the database is away.
                await self._storage.links.refresh()

    async def _open_export(self, what: str, form: Format) -> Export:
        if form not in ("json", "markdown"):
            raise InvalidRequestError("An export's format is json or markdown.")
        held, _, surveys = await self._find(what)
        return Export(self._storage, held, surveys, form)

    def _by_address(self, chats: Sequence[Inbound]) -> dict[str, Inbound]:
        for chat in chats:
            if not (isinstance(chat, Inbound) and chat.chat_type == "direct"):
                raise InvalidRequestError("Only direct chats can be linked, each as an Inbound.")
            route_key(chat, self._config)
        if not chats:
            raise InvalidRequestError("Name at least one chat.")
        bare = (Inbound(chat.channel, chat.peer, account=chat.account) for chat in chats)
        return {address_of(chat, self._config): chat for chat in bare}

    async def _carry_on(self, chats: Sequence[Inbound]) -> None:
        """Start the chats' shared session from the newest of their own, unless it exists."""
        config, storage = self._config, self._storage
        shared = route_key(chats[0], config, storage.links.people)
        rows = [(await storage.read_row(key), key) for key in (route_key(c, config) for c in chats)]
        used = [(row.updated_at or 0, key) for row, key in rows if row and key != shared]
        if used:
            fork = partial(lifecycle.create, changes={}, parent_key=max(used)[1], fork=True)
            await self._supervisor.ask(shared, fork)

    async def _find(self, what: str) -> _Found:
        storage, config = self._storage, self._config
        _check_name(what, "A key, a pattern or a person's id")
        await storage.refresh()
        await storage.usage.save()
        surveys = {agent_id: storage.survey(agent_id) for agent_id in config.agents}
        tokens, prefix = await storage.tokens.every(), f"{keys.PERSON}:"
        found: list[_Found] = []
        is_a_person = what.startswith(prefix) and not what.startswith(f"{prefix}direct:")
        if not is_a_person:
            chosen = selection.of_key_or_pattern(what, config)
            own = [token for token in tokens if chosen.has(token.sessions)]  # It reaches no more.
            held = Held(None, await self._keys(chosen, surveys), (), tuple(own))
            found.append(_Found(held, chosen, surveys))
        if is_a_person or not ("*" in what or what.startswith("agent:")):
            person = what.removeprefix(prefix) if is_a_person else what
            with suppress(InvalidRequestError):  # It is too long to be anyone's id.
                found.append(await self._find_person(person, tokens, surveys))
        found = [
            each for each in found if any((each.held.sessions, each.held.chats, each.held.tokens))
        ]
        if len(found) > 1:
            raise InvalidRequestError(
                f"{what!r} is both a session and a person. Write "
                f"{keys.canonical_key(what, config)} or {prefix}{what}."
            )
        if not found:
            raise InvalidRequestError(f"There is no trace of a session or a person {what!r}.")
        return found[0]

    async def _find_person(
        self, person: str, tokens: Sequence[Token], surveys: dict[str, Survey]
    ) -> _Found:
        linked = tuple((await self._storage.links.chats_of(person)).values())
        own = tuple(token for token in tokens if token.sender.id == person)
        chats = (*linked, *selection.configured_chats(person, self._config))
        chosen = selection.of_person(person, chats, (token.sessions for token in own), self._config)
        held = Held(person, await self._keys(chosen, surveys), linked, own)
        return _Found(held, chosen, surveys)

    async def _keys(self, chosen: Selection, surveys: dict[str, Survey]) -> tuple[str, ...]:
        """The selected sessions of which any trace is left, and then their sub-agents'."""
        storage = self._storage
        known = await storage.recorded_keys(chosen.prefixes)
        for survey in surveys.values():
            known |= await survey.keys_starting(chosen.prefixes)
        level = sorted(filter(chosen.has, known))
        found = dict.fromkeys(level)
        while level:
            below = await storage.rows_below(level)
            children = {
                each.key
                for each in below
                if each.row.spawned_by in found and each.agent_id in surveys
            }
            for key in level:
                children.update(await storage.children.of(key))
            found |= dict.fromkeys(level := sorted(children - found.keys()))
        return tuple(found)

    async def _sender_names(self, held: Held) -> set[str]:
        """What the ledger and the log call them, unless other tokens of theirs remain."""
        names = {token.sender.id for token in held.tokens}
        names -= {token.sender.id for token in await self._storage.tokens.every()}
        if held.person:
            names |= {held.person, *(f"{c.channel.lower()}:{c.peer}" for c in held.chats)}
        return names

    async def _forget_names(self, names: Collection[str]) -> None:
        for name in names:
            await self._storage.usage.forget_sender(name)
        if names:
            lines = [f"Sender {name[:200]!r} " for name in names]
            lines += [
                json.dumps(line, ensure_ascii=a)[1:-1] for line in lines for a in (True, False)
            ]
            mentions = re.compile("|".join(map(re.escape, lines)).encode())
            disk, layout = self._storage.disk, Layout(self._config.state_dir)
            await disk.run(partial(clean_logs, disk, layout, mentions))


def _check_name(name: object, what: str) -> None:
    is_text = isinstance(name, str) and name.strip() and name == jsontext.well_formed(name)
    if not is_text or "\0" in str(name):
        raise InvalidRequestError(f"{what} is text that is not blank, and has no null byte.")
