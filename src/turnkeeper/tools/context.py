"""What a tool knows of the run that calls it."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from turnkeeper import jsontext
from turnkeeper.transcript.messages import Sender

MAX_PROGRESS_CHARS = 1000


class ToolProgress(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a tool call has come: a line for people, and perhaps `done` out of `total`."""

    text: str = ""
    done: float | None = None
    total: float | None = None


class ToolContext(msgspec.Struct, frozen=True):
    """Who and what a turn is for. The model neither sees nor sets it."""

    session_key: str
    agent_id: str
    run_id: str
    sender: Sender | None = None
    metadata: Mapping[str, Any] = msgspec.field(default_factory=dict)
    call_id: str = ""
    """Names this call and no other, and stays the same after a restart. Empty outside a tool."""
    on_progress: Callable[[ToolProgress], None] | None = None
    """Where `progress` reports to."""
    wait_id: str = ""
    """In a `deferred` tool, the wait to resolve when its job is done. It is stored already."""
    parent_keys: tuple[str, ...] = ()
    """In a sub-agent, the keys of the sessions above it, from the chat's down."""

    @property
    def chat_key(self) -> str:
        """The key of the session that the person is in. Only in a sub-agent is that another."""
        return self.parent_keys[0] if self.parent_keys else self.session_key

    def progress(
        self, text: str = "", *, done: float | None = None, total: float | None = None
    ) -> None:
        """Tell those who watch the run how far this call has come.

        It returns at once, from any thread or loop. The report is neither stored nor shown to the
        model, and of several in quick succession only the latest may be passed on.

        Args:
            text: A line for people. It is cut at 1,000 characters.
            done: How much is done, in any unit.
            total: How much there is to do, in the same unit.
        """
        if self.on_progress:
            line = jsontext.well_formed(str(text)[:MAX_PROGRESS_CHARS])
            amounts = (None if amount is None else float(amount) for amount in (done, total))
            self.on_progress(ToolProgress(line, *amounts))
