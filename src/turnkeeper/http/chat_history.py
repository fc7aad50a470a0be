"""A session's history as the AI SDK's UI messages."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from turnkeeper.http import ui_messages
from turnkeeper.http.approvals import Approvals
from turnkeeper.methods.call import Call
from turnkeeper.methods.history import newest_first
from turnkeeper.protocol.messages import MAX_PAGE_BYTES, Json
from turnkeeper.protocol.params.chat import ChatHistory
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.history import is_note
from turnkeeper.transcript.messages import UserMessage


async def history_page(call: Call, params: ChatHistory) -> Json:
    """The newest `limit` messages after `offset`, oldest first. Large files shorten a page."""
    session, offset = call.session(params.session_key), params.offset or 0
    found: list[Json] = []
    was_running = bool(asking_runs(session))  # A run may end while the page is read.
    to_skip, room, has_more = offset, MAX_PAGE_BYTES, False
    async with aclosing(_messages(call, session)) as messages:
        async for message in messages:
            if has_more := len(found) == params.limit or room < 0:
                break
            if (to_skip := to_skip - 1) < 0:
                found.append(message)
                room -= sum(len(p.get("url") or p.get("text", "")) for p in message["parts"])
    return {
        "title": call.info(session).row.title,
        "isRunning": bool(asking_runs(session)) or was_running,
        "messages": found[::-1],
        "hasMore": has_more,
        "nextOffset": offset + len(found) if has_more else None,
    }


def asking_runs(session: Session) -> list[Run]:
    """The active runs whose reply a person waits for, oldest first."""
    runs = session.active_runs()
    return [r for r in runs if r.request and r.request.respond and r.request.origin == "person"]


async def _messages(call: Call, session: Session) -> AsyncGenerator[Json]:
    """The conversation, newest first, with the messages that still wait for their turn."""
    waiting = {run.id: run.request.blocks for run in asking_runs(session) if run.request}
    async with aclosing(_stored(call, session)) as stored:
        newest = []
        async for message in stored:  # Only the last few can be of runs that are still active.
            newest.append(message)
            if len(newest) > len(waiting):
                break
        ids = {message["id"] for message in newest}
        for run_id, blocks in reversed(waiting.items()):
            message = ui_messages.user_message(run_id, blocks)
            if blocks and message["id"] not in ids:
                yield message
        for message in newest:
            yield message
        async for message in stored:
            yield message


async def _stored(call: Call, session: Session) -> AsyncGenerator[Json]:
    """The stored messages, newest first."""
    view, approvals = call.caller.grant.view, Approvals(call, session.key)
    follow_ups: dict[str, list[Entry]] = {}
    """The entries of approvals' follow-ups, by the run whose reply they continue."""

    async def reply(run_id: str, entries: list[Entry]) -> list[Json]:
        await approvals.look_up(entries)
        message = ui_messages.reply(run_id, entries, view, approvals.by_id)
        return [message] if message["parts"] or "metadata" in message else []

    async with aclosing(_runs(session)) as runs:
        async for entries in runs:
            run_id, said = entries[0].run_id or entries[0].id, entries[0].message
            if isinstance(said, UserMessage):
                yield ui_messages.user_message(run_id, said.blocks)
            elif (first := await approvals.first_run(run_id)) != run_id:
                follow_ups[first] = entries + follow_ups.get(first, [])
            else:
                for message in await reply(run_id, entries + follow_ups.pop(run_id, [])):
                    yield message
    for run_id, entries in follow_ups.items():  # A rotation has left their start behind.
        for message in await reply(run_id, entries):
            yield message


async def _runs(session: Session) -> AsyncGenerator[list[Entry]]:
    """Each person's message by itself, and each run's other entries together; the newest first.

    A run's entries come after the messages that were steered into its turn.
    """
    reply: list[Entry] = []
    asked: list[Entry] = []

    def take() -> list[list[Entry]]:
        groups = [reply[::-1], *([entry] for entry in asked)]
        reply.clear()
        asked.clear()
        return list(filter(None, groups))

    async with aclosing(newest_first(session)) as entries:
        async for entry in entries:
            if isinstance(entry.message, UserMessage):
                asked.append(entry)
                for group in take() if not reply or reply[0].run_id in (None, entry.run_id) else ():
                    yield group
            elif entry.message and not is_note(entry):
                for group in take() if reply and reply[0].run_id != entry.run_id else ():
                    yield group
                reply.append(entry)
    for group in take():
        yield group
