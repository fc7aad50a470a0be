"""The waits that are approval requests of the AI SDK: those that their own sender decides.

The SDK continues the message that asked for an approval, even if the chat has gone on. So the
follow-up of such a wait belongs to the reply that opened it, in the stream and in the history.
"""

from collections.abc import Iterable

from turnkeeper.methods.call import Call
from turnkeeper.runs.waits import Wait, approval_named_in, wait_of_follow_up
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import ToolResultMessage


class Approvals:
    """The caller's approvals in one session, each read from storage when it is first met."""

    def __init__(self, call: Call, session_key: str) -> None:
        self._call, self._key = call, session_key
        token = call.caller.grant.token
        self._person = token.sender.id if token else None
        self._looked_up: set[str] = set()
        self.by_id: dict[str, Wait] = {}

    async def find(self, wait_id: str | None) -> Wait | None:
        """The wait with this id, if it is an approval that the caller decides in this session."""
        if wait_id and wait_id not in self._looked_up:
            self._looked_up.add(wait_id)
            wait = await self._call.runtime.waits.get(wait_id)
            is_here = wait and (wait.approver, wait.session_key) == ("user", self._key)
            if wait and is_here and wait.person == self._person and self._call.reaches(wait):
                self.by_id[wait_id] = wait
        return self.by_id.get(wait_id or "")

    async def look_up(self, entries: Iterable[Entry]) -> None:
        """Put the approvals that these entries' tool results name into `by_id`."""
        for entry in entries:
            if isinstance(entry.message, ToolResultMessage):
                await self.find(approval_named_in(entry.message.text))

    async def first_run(self, run_id: str) -> str:
        """The run that began the reply which `run_id` is part of."""
        while wait := await self.find(wait_of_follow_up(run_id)):
            run_id = wait.run_id
        return run_id
