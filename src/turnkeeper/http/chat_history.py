"""A session's history as the AI SDK's UI messages."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from turnkeeper.access.token_filter import View
from turnkeeper.http import ui_messages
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
    async with aclosing(_messages(session, call.caller.grant.view)) as messages:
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


async def _messages(session: Session, view: View) -> AsyncGenerator[Json]:
    """The conversation, newest first, with the messages that still wait for their turn."""
    waiting = {run.id: run.request.blocks for run in asking_runs(session) if run.request}
    async with aclosing(_stored(session, view)) as stored:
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


async def _stored(session: Session, view: View) -> AsyncGenerator[Json]:
    """The stored messages, newest first. A reply follows those that were steered into its turn."""
    reply: list[Entry] = []
    asked: list[Entry] = []

    def finished() -> list[Json]:
        messages = [
            ui_messages.user_message(e.run_id or e.id, e.message.blocks) for e in asked if e.message
        ]
        if reply:
            said = ui_messages.reply(reply[-1].run_id or reply[-1].id, reply[::-1], view)
            messages[:0] = [said] if said["parts"] or "metadata" in said else []
        reply.clear()
        asked.clear()
        return messages

    async with aclosing(newest_first(session)) as entries:
        async for entry in entries:
            if isinstance(entry.message, UserMessage):
                asked.append(entry)
                is_whole = not reply or reply[0].run_id in (None, entry.run_id)
                for message in finished() if is_whole else ():
                    yield message
            elif entry.message and not is_note(entry):
                for message in finished() if reply and reply[0].run_id != entry.run_id else ():
                    yield message
                reply.append(entry)
    for message in finished():
        yield message
