"""The approvals of a chat in a terminal. They are answered at the prompt, never by a message."""

import getpass
import json
from typing import TYPE_CHECKING

from turnkeeper.cli.terminal import one_line

if TYPE_CHECKING:
    from turnkeeper.client.waits import RemoteWaits
    from turnkeeper.runs.waits import Wait
    from turnkeeper.runtime.handles.run import Run
    from turnkeeper.runtime.handles.waits import Waits


class Approvals:
    """Asks about each of a session's open approvals once."""

    def __init__(self, waits: "Waits | RemoteWaits", key: str) -> None:
        self._waits, self._key = waits, key
        self._asked: set[str] = set()
        self._asking: Wait | None = None

    async def next_question(self) -> str | None:
        """The question that the next line may answer, if there is one that was not put yet."""
        self._asking = None
        for wait in await self._waits.list(self._key):
            is_for_this_terminal = wait.approver == "operator" or wait.person is None
            if wait.kind == "approval" and is_for_this_terminal and wait.id not in self._asked:
                self._asked.add(wait.id)
                self._asking = wait
                call = one_line(f"{wait.tool}({json.dumps(wait.arguments, ensure_ascii=False)})")
                return f"Approve {call}? Type y or n. Anything else leaves {wait.id} open."
        return None

    async def answer(self, line: str) -> "Run | None":
        """If `line` answers the question, settle its wait and return the follow-up."""
        wait, word = self._asking, line.strip().lower()
        if wait and word in ("y", "yes"):
            return await self._waits.approve(wait, by=getpass.getuser())
        if wait and word in ("n", "no"):
            return await self._waits.deny(wait, by=getpass.getuser())
        return None
