"""Which of a store's files are one session's, whether or not it still has a row."""

from collections.abc import Collection, Iterable

from turnkeeper.sessions.inventory import ARCHIVES, Inventory, StoredFile


def own_transcripts(
    inventory: Inventory, key: str, names: Iterable[str], ids: Collection[str]
) -> set[str]:
    """The names of the session's transcripts, starting from `names` and `ids` known to be its.

    A file that names another session, or that another row names, is not added.
    """
    files = inventory.files
    own = set(names)
    others = {file.transcript for file in files if file.owner not in (None, key)}
    others |= {row.transcript for row in inventory.rows if row.key != key}
    claimed = [file for file in files if file.owner == key or file.session_id in ids]
    own |= {name for file in claimed for name in (file.transcript, file.previous) if name} - others
    stems = {*ids, *(name.removesuffix(".jsonl") for name in own)}
    snapshots = (file.name for file in files if file.kind == "checkpoint")
    own |= {name for name in snapshots if name.rpartition(".checkpoint.")[0] in stems}
    return own | {f"{session_id}.jsonl" for session_id in ids} - others


def forks_of(inventory: Inventory, key: str, own: Collection[str]) -> set[str]:
    """The other sessions whose files descend from these transcripts, deleted ones included."""
    children: dict[str | None, list[StoredFile]] = {}
    for file in inventory.files:
        children.setdefault(file.parent, []).append(file)
    owners = {row.transcript: row.key for row in inventory.rows}
    forks, seen, waiting = set[str | None](), set(own), list(own)
    while waiting:
        for file in children.get(waiting.pop(), ()):
            forks.add(file.owner or owners.get(file.transcript))
            if file.transcript not in seen:
                seen.add(file.transcript)
                waiting.append(file.transcript)
    return {fork for fork in forks if fork and fork != key}


def unattributed(inventory: Inventory) -> list[StoredFile]:
    """The archives that nothing connects with any session."""
    names = {row.transcript for row in inventory.rows}
    names |= {
        name for f in inventory.files if f.owner for name in (f.transcript, f.previous) if name
    }
    ids = {session_id for row in inventory.rows for session_id in row.earlier_ids}
    return [
        file
        for file in inventory.files
        if file.kind in ARCHIVES and file.size and file.transcript not in names
        if file.session_id not in ids
    ]
