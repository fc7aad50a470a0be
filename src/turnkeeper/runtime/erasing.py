"""The letter that erases a session. Deleting only renames its files."""

import msgspec
import trio

from turnkeeper.runtime.actor import transcripts
from turnkeeper.runtime.actor.state import SessionState

_CHILDREN_SECONDS = 5


class Erased(msgspec.Struct, frozen=True, rename="camel"):
    key: str
    had_row: bool
    removed_files: int
    forks: tuple[str, ...]
    """The sessions that began from this one. They may hold a copy of it, and are not erased."""
    unattributed: tuple[str, ...]
    """The agent's archives that OpenClaw left with no sign of whose they are. They stay."""


async def erase(state: SessionState) -> Erased:
    """If this is cut short, or raises, calling it again finishes the work."""
    had_row, erasure = state.row is not None, state.storage.erasure(state.key)
    try:
        await transcripts.clear(state)
        # A tool or a memory flush that was cancelled may still be writing a note.
        with trio.move_on_after(_CHILDREN_SECONDS):
            while state.nursery.child_tasks:  # noqa: ASYNC110
                await trio.sleep(0.005)
        await erasure.find()
        if state.storage.row_json(state.key) is not None:
            await transcripts.move(state, None, "delete", "deleted")
    finally:
        await state.release_if_idle()
    removed = await erasure.finish()
    forks = tuple(sorted(erasure.forks))
    return Erased(state.key, had_row, removed, forks, tuple(erasure.unattributed))
