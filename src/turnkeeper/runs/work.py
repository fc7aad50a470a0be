"""The kinds of work that wait in a session's queue. Their tags and field names are stored."""

from typing import Literal

import msgspec

from turnkeeper.transcript.messages import Document, Image, Text

Verdict = Literal["approved", "denied", "expired", "resolved", "failed"]


class Decision(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a wait was settled."""

    verdict: Verdict
    at: int
    by: str | None = None
    reason: str | None = None
    result: tuple[Text | Image | Document, ...] = ()


class _Work(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class Message(_Work, frozen=True, tag="message"):
    """Store the request's message, and answer it unless the request says not to."""

    as_assistant: bool = False
    """Store the text as the model's own message. The request must not ask for a response."""
    is_reply: bool = False
    """With `as_assistant`: a colleague wrote the text, and it is the run's reply."""


class Edit(_Work, frozen=True, tag="edit"):
    """Store the request's message in place of an earlier one, and answer it.

    A regenerate is an edit whose message is a copy.
    """

    replaced_id: str
    parent_id: str | None = None
    """The entry before the replaced one. `None` if the session has already moved back to there."""


class Retry(_Work, frozen=True, tag="retry"):
    """Answer the messages of a failed turn, from the last entry that the turn stored."""

    message_id: str
    """The entry of the last message that the failed turn had to answer."""


class FollowUp(_Work, frozen=True, tag="follow-up"):
    """Tell the model how a wait was settled, running its call first if that was approved."""

    wait_id: str
    decision: Decision


class Compact(_Work, frozen=True, tag="compact"):
    """Summarise the context."""

    focus: str | None = None


class Navigate(_Work, frozen=True, tag="navigate"):
    """Carry on from another entry of the transcript."""

    target_id: str
    summary: str | bool
    """What the model is told of the branch that is left: this text, one to write, or nothing."""


class Command(_Work, frozen=True, tag="command"):
    """A slash command. It is committed with its answer, and so never waits."""


class AbortOrder(_Work, frozen=True, tag="abort"):
    """An abort on its way to the runtime that owns the session.

    It is stored among the runs only so that it keeps its place in their order, and is obeyed even
    if that owner dies first. It never gets a turn, and is not one of the session's active runs.
    """

    run_id: str | None = None
    """The one run to abort, or else all that came before the order."""


Work = Message | Edit | Retry | FollowUp | Compact | Navigate | Command | AbortOrder


def asks_for_a_reply(work: Work) -> bool:
    """Whether the work is a turn of the conversation, as against a change to the session."""
    return isinstance(work, Message | Edit | Retry | FollowUp)


def is_colleagues_reply(work: Work) -> bool:
    return isinstance(work, Message) and work.is_reply
