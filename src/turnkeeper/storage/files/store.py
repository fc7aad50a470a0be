"""The store actor: the only writer of one agent's `sessions.json`.

- A patch is durable once the journal has it. The file follows, whole and atomically, and only then
  may the journal forget the patch.
- `table` is always the file's rows, with the patches that are not written yet on top.
- The file is never overwritten while it holds an edit that has not been merged: its stamp is
  compared just before the rename.
- An edit that does not parse is set aside. It is never read as an empty store.
"""

import logging
import os
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial

import msgspec
import trio

from turnkeeper.clock import Clock
from turnkeeper.disk import Disk, Stamp
from turnkeeper.errors import CorruptStoreError, TurnkeeperError
from turnkeeper.storage.format.layout import archive_path
from turnkeeper.storage.format.patches import RowPatch, read_facts
from turnkeeper.storage.format.table import RowTable, parse_store, store_chunks

logger = logging.getLogger(__name__)

REWRITE_DELAY_SECONDS = 0.7
REWRITE_SHARE = 0.05
"""The most of its time that a large store spends being rewritten."""
_EDITOR_SECONDS = 0.1  # How long a file that does not parse may be half saved.
_KEPT_EDITS = 10


class Merge(msgspec.Struct, frozen=True):
    rows: dict[str, bytes | None]
    """What each row that the editor touched is now; `None` where it is deleted."""
    stale: list[str]
    """Rows of which the editor saved an older copy. The store's own rows are kept."""


def merge_edit(
    written: Mapping[str, bytes], edited: Mapping[str, bytes], unwritten: Iterable[RowPatch]
) -> Merge:
    """The editor's rows, with the patches since our last write on top."""
    rows: dict[str, bytes | None] = dict.fromkeys(key for key in written if key not in edited)
    stale: list[str] = []
    for key, theirs in edited.items():
        ours = written.get(key)
        if ours is None:
            rows[key] = theirs
        elif theirs == ours or msgspec.json.decode(theirs) == msgspec.json.decode(ours):
            continue
        elif 0 < (read_facts(theirs).updated_at or 0) < (read_facts(ours).updated_at or 0):
            stale.append(key)
        else:
            rows[key] = theirs
    for patch in unwritten:
        if patch.key in rows:
            rows[patch.key] = patch.applied_to(rows[patch.key])
    return Merge(rows, stale)


class Store:
    def __init__(
        self,
        path: str,
        disk: Disk,
        clock: Clock,
        on_written: Callable[[int], Awaitable[None]],
        on_edited: Callable[[Collection[str]], None],
    ) -> None:
        """`on_written` is told the last patch that the file holds; `on_edited`, the keys."""
        self.path, self._disk, self._clock = path, disk, clock
        self._on_written, self._on_edited = on_written, on_edited
        self.table = RowTable({})
        self._written: Mapping[str, bytes] = {}
        self._stamp: Stamp | None = None
        self._unwritten: list[tuple[int, RowPatch]] = []
        self._changed = trio.Event()
        self._at_file = trio.Lock()

    def load(self) -> None:
        """Blocks. Raises `CorruptStoreError`, and touches nothing."""
        if found := self._disk.read(self.path, "read-link"):
            self._written, self._stamp = parse_store(found[0], self.path), found[1]
            self.table = RowTable(dict(self._written))

    def apply(self, number: int, patch: RowPatch) -> None:
        """Patches come from the journal, in its order."""
        self.table.apply(patch)
        self._unwritten.append((number, patch))
        self._changed.set()

    async def refresh(self) -> None:
        """Take in an edit, if there is one. Without one this is a single `stat`."""
        if self._disk.attempt(partial(self._disk.stamp, self.path)) != self._stamp:
            async with self._at_file:
                await self._take_in_edit()

    async def serve(self) -> None:
        pause = REWRITE_DELAY_SECONDS
        while True:
            await self._changed.wait()
            await trio.sleep(pause)
            started = trio.current_time()
            try:
                await self.flush()
            except Exception as error:
                message = "Could not save %s; the journal has the changes. %s"
                unexpected = not isinstance(error, TurnkeeperError)
                logger.error(message, self.path, error, exc_info=unexpected)
                pause = min(pause * 2, 10)
            else:
                pause = max(REWRITE_DELAY_SECONDS, (trio.current_time() - started) / REWRITE_SHARE)

    async def flush(self) -> None:
        """Bring the file up to date."""
        async with self._at_file:
            if not self._changed.is_set():
                return
            try:
                while not await self._rewrite():
                    pass
            except BaseException:
                self._changed.set()
                raise

    async def _rewrite(self) -> bool:
        await self._take_in_edit()
        self._changed = trio.Event()
        rows, count = dict(self.table.rows), len(self._unwritten)
        if not await self._disk.run(partial(self._replace_file, rows)):
            return False
        if count:
            number = self._unwritten[count - 1][0]
            del self._unwritten[:count]
            await self._on_written(number)
        return True

    async def _take_in_edit(self) -> None:
        while (stamp := await self._disk.run(partial(self._disk.stamp, self.path))) != self._stamp:
            found = await self._disk.run(partial(self._disk.read, self.path, "read-link"))
            data = found[0] if found else b""
            try:
                edited = await self._disk.run(partial(parse_store, data, self.path))
            except CorruptStoreError as error:
                await trio.sleep(_EDITOR_SECONDS)
                if await self._disk.run(partial(self._disk.stamp, self.path)) != stamp:
                    continue
                kept = await self._disk.run(partial(self._keep, "rejected", [data]))
                logger.error("%s The edit is kept as %s; carrying on from memory.", error, kept)
            else:
                await self._merge(data, edited)
            self._stamp = found[1] if found else None
            self._changed.set()

    async def _merge(self, data: bytes, edited: dict[str, bytes]) -> None:
        if edited == self._written:
            return
        await self._disk.run(partial(self._keep, "edited", [data]))
        ours = dict(self.table.rows)
        kept = await self._disk.run(lambda: self._keep("unedited", store_chunks(ours)))
        merge = merge_edit(self._written, edited, [patch for _, patch in self._unwritten])
        for key, row in merge.rows.items():
            self.table.put(key, row)
        self._written = edited | {key: self._written[key] for key in merge.stale}
        logger.warning(
            "%s was edited. Changed: %s. Deleted: %s. Older than ours, so ignored: %s. Before: %s",
            self.path,
            _some([key for key, row in merge.rows.items() if row]),
            _some([key for key, row in merge.rows.items() if not row]),
            _some(merge.stale),
            kept,
        )
        self._on_edited(merge.rows.keys())

    # The rest runs off the loop.

    def _replace_file(self, rows: Mapping[str, bytes]) -> bool:
        """`False`, with nothing changed, if the file was edited meanwhile."""
        folder, temporary = os.path.dirname(self.path), f"{self.path}.turnkeeper.tmp"
        self._disk.make_folder(folder)
        self._disk.remove(temporary)
        self._disk.write_new(temporary, store_chunks(rows))
        stamp = self._disk.stamp(temporary)
        if self._disk.stamp(self.path) != self._stamp:
            self._disk.remove(temporary)
            return False
        self._disk.rename(temporary, self.path)
        self._written, self._stamp = rows, stamp
        self._disk.sync_folder(folder)
        return True

    def _keep(self, kind: str, chunks: Iterable[bytes]) -> str:
        folder, name = os.path.split(self.path)
        self._disk.make_folder(folder)
        earlier = [old for old in self._disk.names(folder) if old.startswith(f"{name}.{kind}.")]
        path = archive_path(self.path, kind, self._clock.now_ms())
        if os.path.basename(path) in earlier:
            path += f".{self._clock.new_id()}"
        self._disk.write_new(path, chunks)
        self._disk.sync_folder(folder)
        for old in earlier[: 1 - _KEPT_EDITS]:
            self._disk.remove(f"{folder}/{old}")
        return path


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - 10} more" if len(keys) > 10 else ""
    return ", ".join(map(repr, keys[:10])) + more if keys else "none"
