"""Deleting an agent: its entry in the config, its sessions, and perhaps its files."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import msgspec
import trio

from turnkeeper.config.agents import agent_list, read_agents
from turnkeeper.config.cutting import settings_files, without
from turnkeeper.config.reader import Reader
from turnkeeper.config.schema import Config
from turnkeeper.config.tree import Node, build
from turnkeeper.disk import Disk
from turnkeeper.errors import InvalidRequestError, TurnkeeperError
from turnkeeper.runtime.actor import transcripts
from turnkeeper.runtime.actor.state import SessionState
from turnkeeper.runtime.supervision.supervisor import Supervisor
from turnkeeper.storage.backups import back_up_file, move_to_trash, replace_file, trash_folder
from turnkeeper.storage.format.layout import Layout
from turnkeeper.storage.given_agents import forget_given_agent

_SESSIONS_AT_ONCE = 32
_LOCKS = WeakKeyDictionary[Supervisor, trio.Lock]()  # Two edits of one file must not overlap.


class AgentDeleted(msgspec.Struct, frozen=True, rename="camel"):
    """What `Runtime.delete_agent` removed."""

    agent_id: str
    removed_bindings: int
    removed_sessions: int
    backups: tuple[str, ...]
    """Each config file that was changed, as it was. An agent given in code has none."""
    trash: str | None
    """Where its files are now."""


async def delete_agent(
    supervisor: Supervisor, agent_id: str, *, delete_files: bool
) -> AgentDeleted:
    """Its entry and its bindings are cut out of the config's text; every other byte stays.

    With `delete_files`, its folder goes to the trash, and so does a workspace that is in the
    state directory and is its alone.
    """
    config, storage = supervisor.services.config, supervisor.services.storage
    agent_id, disk = agent_id.strip().lower(), storage.disk
    now_ms = supervisor.services.clock.now_ms()
    if agent_id in ("main", config.default_agent_id):
        raise InvalidRequestError(f'"{agent_id}" cannot be deleted')
    async with _LOCKS.setdefault(supervisor, trio.Lock()):
        await storage.refresh(agent_id)
        agent = config.agents.get(agent_id)
        # One that has rows and no entry was being deleted when something went wrong.
        if not (agent or (await storage.row_counts()).get(agent_id)):
            raise InvalidRequestError(f'agent "{agent_id}" not found')
        bindings, backups = await disk.run(partial(_rewrite_config, config, disk, agent_id, now_ms))
        await disk.run(partial(forget_given_agent, config, disk, agent_id))
        config.agents.pop(agent_id, None)
        prefix, before = f"agent:{agent_id}:", await storage.keys_matching(agent_id, "*")
        keys = [k for k in dict.fromkeys((*supervisor.sessions, *before)) if k.startswith(prefix)]
        await _delete_sessions(supervisor, keys)
        removed = len(before) - (await storage.row_counts()).get(agent_id, 0)
        trash = trash_folder(Layout(config.state_dir), agent_id, now_ms) if delete_files else None
        workspace = await disk.run(
            partial(_if_unshared, agent.workspace if agent else None, config)
        )
        if trash and workspace:
            await disk.run(partial(move_to_trash, disk, trash, {str(workspace): "workspace"}))
        await storage.close_agent(agent_id, keys, trash)
    return AgentDeleted(agent_id, bindings, removed, backups, trash)


async def _delete_sessions(supervisor: Supervisor, keys: list[str]) -> None:
    waiting, failures = iter(keys), list[TurnkeeperError]()

    async def delete(state: SessionState) -> None:
        await transcripts.clear_for_good(state)
        if state.storage.row_json(state.key) is not None:
            await transcripts.move(state, None, "delete", "deleted")

    async def work() -> None:
        for key in waiting:
            try:
                await supervisor.ask(key, delete, urgent=True)
            except TurnkeeperError as error:
                failures.append(error)

    async with trio.open_nursery() as nursery:
        for _ in keys[:_SESSIONS_AT_ONCE]:
            nursery.start_soon(work)
    if failures:
        raise failures[0]


# The rest runs off the loop.


def _rewrite_config(
    config: Config, disk: Disk, agent_id: str, now_ms: int
) -> tuple[int, tuple[str, ...]]:
    entries, bindings = list[Node](), list[Node]()
    for root in settings_files(config.path):
        listed = agent_list(root["agents"])
        own = list(_naming(agent_id, listed, "id", config))
        # An empty list in `turnkeeper.json` would replace the list below it.
        entries += [listed] if own and len(own) == len(listed.elements) else own
        bindings += _naming(agent_id, root["bindings"], "agentId", config)
    backups = []
    for path, data in without([*entries, *reversed(bindings)]).items():
        real = path.resolve()
        backups.append(back_up_file(disk, str(real), now_ms))
        replace_file(disk, str(real), data)
    return len(bindings), tuple(backups)


def _naming(agent_id: str, listed: Node, field: str, config: Config) -> Iterator[Node]:
    """The elements whose `field` is this id, in any spelling that the loader takes for it."""
    reader = Reader(config.environ, config.path.parent, Node(None, ""))
    for element in listed.elements:
        if isinstance(written := element[field].value, str) and written.strip():
            alone = build({"list": [{"id": written}]}, element.source)
            if read_agents(reader, alone, config.state_dir)[1] == agent_id:
                yield element


def _if_unshared(workspace: Path | None, config: Config) -> Path | None:
    if workspace is None:
        return None
    real, state_dir = workspace.resolve(), config.state_dir.resolve()
    taken = [agent.workspace.resolve() for agent in config.agents.values()]
    taken += [state_dir / "agents", state_dir / "turnkeeper", config.path.resolve()]
    overlaps = any(real.is_relative_to(other) or other.is_relative_to(real) for other in taken)
    return real if real.is_relative_to(state_dir) and not overlaps else None
