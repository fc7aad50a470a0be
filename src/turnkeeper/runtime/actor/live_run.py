"""A run as its session's actor holds it."""

from turnkeeper.runs.machine import Ended, Placement, Queued, RunState
from turnkeeper.runs.record import Request, RunRecord
from turnkeeper.runs.work import Edit, Message
from turnkeeper.runtime.services.run_feed import RunFeed

_DEFAULT_OPTIONS = Request(text="")


class LiveRun(RunFeed):
    """`RunQueue` alone changes `record` and `run_state`.

    `placement` is where the message is thought to be, if the record has one.
    """

    children: tuple["LiveRun", ...] = ()
    """The runs of the sub-agents that its turn has called. The turn's task writes this."""

    def __init__(self, record: RunRecord, placement: Placement = Placement.PENDING) -> None:
        super().__init__(record.session_key, record.run_id)
        self.record = record
        """The run as storage has it."""
        self.work = record.work
        self.request = record.request or _DEFAULT_OPTIONS
        """It outlives the record's copy. Work that nobody sent has the default options."""
        self.asked = record.request
        self.is_chat = record.request is not None
        """Whether a person or a job sent it. Listeners hear only of such runs."""
        has_message = self.is_chat and isinstance(record.work, Message | Edit)
        self.run_state = RunState(
            Ended(record.outcome) if record.outcome else Queued(),
            placement if has_message else Placement.NONE,
        )
        if record.outcome:
            self.end(record.outcome)
