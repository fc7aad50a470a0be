"""The routes under `/api/chat`, for the AI SDK's `useChat`.

A chat's id names one of the caller's own sessions. Of the client's copy of the history, only the
message that a request is about is read. A response only watches its run, so a closed tab stops
nothing.
"""

import re
from contextlib import aclosing
from http import HTTPStatus

import msgspec

from turnkeeper.access import own_sessions
from turnkeeper.errors import InvalidRequestError
from turnkeeper.http import ui_messages
from turnkeeper.http.chat_history import asking_runs, history_page
from turnkeeper.http.completion_format import inline_file
from turnkeeper.http.request import HttpRequest
from turnkeeper.http.run_watch import RunWatch
from turnkeeper.http.ui_messages import ChatPost, Chunker, UiMessage
from turnkeeper.methods import chat, dispatch
from turnkeeper.methods.call import Call
from turnkeeper.methods.history import newest_first
from turnkeeper.protocol.frames import Failure
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import Count, Name, Params, sessions
from turnkeeper.protocol.params.chat import (
    ChatAbort,
    ChatEdit,
    ChatHistory,
    ChatRegenerate,
    ChatSend,
    PageSize,
)
from turnkeeper.protocol.reading import read_params
from turnkeeper.runtime.handles.run import Run
from turnkeeper.sessions.listing import Query
from turnkeeper.transcript.entries import Entry
from turnkeeper.transcript.messages import UserMessage

_CHAT_ID = re.compile(r"[\w-][\w.-]{0,127}", re.ASCII)


class _Page(Params, frozen=True, forbid_unknown_fields=False):
    limit: PageSize = 100
    offset: Count = 0


class _Rename(Params, frozen=True):
    title: Name | None


_POST = msgspec.json.Decoder(ChatPost)
_MESSAGE = msgspec.json.Decoder(UiMessage)
_RENAME = msgspec.json.Decoder(_Rename)


async def post(request: HttpRequest) -> None:
    """Send, edit or regenerate, and stream the reply."""
    body = request.read(_POST)
    key, message = _key(request, body.id), body.message or _last_message(body)
    if message.role != "user":
        raise InvalidRequestError("The last message must be the user's.")
    is_edit = body.trigger == "submit-message" and body.message_id == message.id
    is_again = is_edit or body.trigger == "regenerate-message"
    # A client also "regenerates" a message whose first POST failed, and so was never stored.
    stored = await _find_message(request, key, message.id) if is_again else None
    nonce = request.call.runtime.clock.new_id() if stored else ""
    run_id = ui_messages.run_id_again(message.id, nonce) if stored else message.id
    files = tuple(inline_file(p.url, p.filename) for p in message.parts if p.type == "file")
    with request.watches.watch(key, run_id) as watch:
        if stored is None:
            send = ChatSend(message.text, run_id, key, attachments=files)
            run = await request.as_method("chat.send", send, chat.send_message)
        elif is_edit:
            edit = ChatEdit(
                session_key=key,
                idempotency_key=run_id,
                message_id=stored,
                message=message.text,
                attachments=files,
            )
            run = await request.as_method("chat.edit", edit, chat.edit_message)
        else:
            again = ChatRegenerate(session_key=key, idempotency_key=run_id, message_id=stored)
            run = await request.as_method("chat.regenerate", again, chat.regenerate_reply)
        await _stream(request, run, watch, is_new=not run.repeated)


async def resume(request: HttpRequest) -> None:
    """Stream the reply in progress from its start, or else the latest one.

    A finished reply is replayed too, because it may have ended while the client was cut off.
    """
    params = ChatHistory(session_key=_key(request, request.name))
    run = await request.as_method("chat.history", params, _current_run)
    if run is None:
        await request.exchange.respond(HTTPStatus.NO_CONTENT)
        return
    with request.watches.watch(run.session_key, run.id) as watch:
        await _stream(request, run, watch, is_new=False)


async def history(request: HttpRequest) -> None:
    """The newest `limit` messages, oldest first. `offset` counts back from the newest."""
    page, key = _page(request), _key(request, request.name)
    params = ChatHistory(session_key=key, limit=page.limit, offset=page.offset)
    answer = await request.as_method("chat.history", params, history_page)
    await request.exchange.respond_json({"id": request.name, **answer})


async def listing(request: HttpRequest) -> None:
    """The caller's chats, pinned first and then newest first."""
    page, call = _page(request), request.call
    pattern = own_sessions.chat_pattern(call.caller.grant, call.config)

    async def chats(call: Call, params: sessions.List) -> Json:
        query = Query(key_pattern=pattern, limit=params.limit, offset=params.offset)
        found = await call.sessions(query)
        rows = [
            {"id": chat_id, "title": info.row.title, "updatedAt": info.row.updated_at}
            for info in found.sessions
            if _CHAT_ID.fullmatch(chat_id := own_sessions.name_in(pattern, info.key))
        ]
        end = params.offset + len(found.sessions)
        has_more = end < found.total
        return {"chats": rows, "hasMore": has_more, "nextOffset": end if has_more else None}

    params = sessions.List(limit=page.limit, offset=page.offset)
    await request.exchange.respond_json(await request.as_method("sessions.list", params, chats))


async def stop(request: HttpRequest) -> None:
    await _answer(request, "chat.abort", ChatAbort(session_key=_key(request, request.name)))


async def rename(request: HttpRequest) -> None:
    params = sessions.Patch(key=_key(request, request.name), title=request.read(_RENAME).title)
    await dispatch.invoke(request.call, "sessions.patch", params)
    await request.exchange.respond_json({"ok": True})


async def delete(request: HttpRequest) -> None:
    await _answer(request, "sessions.delete", sessions.Delete(key=_key(request, request.name)))


def error_body(failure: Failure, status: int) -> tuple[bytes, str]:
    """Plain text, because `useChat` makes the body its error's message."""
    return failure.message.encode(errors="replace"), "text/plain; charset=utf-8"


async def _stream(request: HttpRequest, run: Run, watch: RunWatch, *, is_new: bool) -> None:
    """Stream `run`'s reply from its start. Unless it `is_new`, the watch missed its beginning."""
    exchange, call = request.exchange, request.call
    view, chunker = call.caller.grant.view, Chunker()
    if not is_new:
        watch.text, watch.parked = run.text, run.parked.kind if run.parked else None
        await _catch_up(call, run, watch)
    exchange.add_header("x-vercel-ai-ui-message-stream", "v1")
    await exchange.start_events()
    chunks: list[Json] = [{"type": "start", "messageId": ui_messages.reply_id_of(run.id)}]
    async with exchange.while_connected() as nursery:
        nursery.start_soon(watch.wait_for_end, run)
        while not (outcome := await watch.wait()):
            entries = list(watch.entries.values())
            parts = ui_messages.reply_parts(entries, view, watch.text, watch.progress)
            chunks += [*chunker.chunks(parts), *chunker.outage(watch.parked)]
            await exchange.write_events(chunks)
            chunks = []
        if outcome.message_id and outcome.message_id not in watch.entries:
            await _catch_up(call, run, watch)  # Another gateway ran it, and an event was lost.
        parts = ui_messages.reply_parts(list(watch.entries.values()), view)
        if outcome.status == "reply" and not outcome.model:
            parts = ui_messages.said_by_gateway(outcome.text)
        chunks += [*chunker.chunks(parts), *chunker.outage(None)]
        await exchange.end_events([*chunks, ui_messages.last_chunk(outcome, view)])


async def _catch_up(call: Call, run: Run, watch: RunWatch) -> None:
    """Give the watch the entries that the run has stored."""
    outcome = run.outcome_nowait()
    stored: list[Entry] = []
    if outcome and outcome.status == "reply" and not outcome.model:  # A command stores nothing.
        return
    async with aclosing(newest_first(call.session(run.session_key))) as entries:
        async for entry in entries:
            is_request = isinstance(entry.message, UserMessage)
            if entry.run_id == run.id and is_request:
                break
            if entry.run_id == run.id:
                stored.append(entry)
            elif entry.run_id and not is_request and (stored or not outcome):
                break  # This is an earlier run's reply.
    watch.entries = {entry.id: entry for entry in reversed(stored)} | watch.entries


async def _find_message(request: HttpRequest, key: str, message_id: str) -> str | None:
    """The entry of the person's message that the client calls `message_id`."""

    async def find(call: Call, params: ChatAbort) -> str | None:
        session = call.session(key)
        for run in asking_runs(session):
            if ui_messages.message_id_of(run.id) == message_id:
                await run.abort()  # It may still be waiting, and an abort stores its message.
        entry = await session.find_message(
            lambda entry: ui_messages.message_id_of(entry.run_id or entry.id) == message_id
        )
        return entry.id if entry else None

    return await request.as_method("chat.abort", ChatAbort(session_key=key), find)


async def _current_run(call: Call, params: ChatHistory) -> Run | None:
    """The run in progress, or else the latest, if it ended in the last 24 hours."""
    session = call.session(params.session_key)
    newest = (await call.history(session, 1)).entries
    if runs := asking_runs(session):
        return runs[0]
    run_id = newest[-1].run_id if newest else None
    return await call.find_run(run_id, session.key) if run_id else None


async def _answer(request: HttpRequest, method: str, params: Params) -> None:
    await request.exchange.respond_json(await dispatch.invoke(request.call, method, params))


def _key(request: HttpRequest, chat_id: str) -> str:
    if not _CHAT_ID.fullmatch(chat_id):
        raise InvalidRequestError("A chat's id has 1 to 128 letters, digits, '-', '_' or '.'.")
    call = request.call
    pattern = own_sessions.chat_pattern(call.caller.grant, call.config)
    return call.runtime.session(own_sessions.key_of(pattern, chat_id)).key


def _last_message(body: ChatPost) -> UiMessage:
    if not body.messages:
        raise InvalidRequestError("invalid request params: must have required property 'messages'")
    return read_params("message", bytes(body.messages[-1]), _MESSAGE)


def _page(request: HttpRequest) -> _Page:
    try:
        return msgspec.convert(request.exchange.query, _Page, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"invalid query: {error}") from None
