"""Erasing a session together with its sub-agents' sessions, which hold parts of its chat."""

from msgspec.structs import replace

from turnkeeper.runtime.actor.lifecycle import Erased, erase
from turnkeeper.runtime.supervision.supervisor import Supervisor


async def erase_tree(supervisor: Supervisor, key: str, above: tuple[str, ...] = ()) -> Erased:
    """Erase a session and all below it. If this is cut short, calling it again finishes the work.

    A parent goes first, so that it starts no more children. A link goes last, so that a second
    attempt still finds the way to every child. `above` guards against a circle of `spawned_by`.
    """
    storage = supervisor.services.storage
    erased = await supervisor.ask(key, erase)
    supervisor.services.unfinished_summaries.forget(key)
    await storage.refresh()
    for each in await storage.rows_below([key]):  # A program, or OpenClaw, may have made some too.
        if each.row.spawned_by == key:
            await storage.children.link(key, each.key)
    for child_key in await storage.children.of(key):
        if child_key not in (*above, key):
            child = await erase_tree(supervisor, child_key, (*above, key))
            erased = replace(
                erased,
                removed_files=erased.removed_files + child.removed_files,
                forks=(*erased.forks, *child.forks),
                subagents=(*erased.subagents, child_key, *child.subagents),
            )
    await storage.children.unlink(key)
    forks = tuple(sorted(set(erased.forks) - set(erased.subagents)))
    return replace(erased, forks=forks)
