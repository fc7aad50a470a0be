"""The routes under `/api/chat`, for the AI SDK's `useChat`.

A chat's id names one of the caller's own sessions. Of the client's copy of the history, only the
message that a request is about is read. A response only watches its run, so a closed tab stops
nothing.
"""

import re
from contextlib import ExitStack
from http import HTTPStatus

import msgspec

from turnkeeper.access import own_sessions
from turnkeeper.errors import InvalidRequestError
from turnkeeper.http import ui_messages
from turnkeeper.http.approvals import Approvals
from turnkeeper.http.chat_history import asking_runs, history_page
from turnkeeper.http.chat_stream import ReplyStream, Watched
from turnkeeper.http.completion_format import inline_file
from turnkeeper.http.request import HttpRequest
from turnkeeper.http.ui_messages import ChatPost, UiMessage
from turnkeeper.methods import chat, dispatch
from turnkeeper.methods.call import Call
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
from turnkeeper.protocol.params.waits import Approve, Deny
from turnkeeper.protocol.reading import read_params
from turnkeeper.runs.waits import MAX_OPEN
from turnkeeper.runtime.handles.run import Run
from turnkeeper.sessions.listing import Query

_CHAT_ID = re.compile(r"[\w-][\w.-]{0,127}", re.ASCII)


class _Page(Params, frozen=True, forbid_unknown_fields=False):
    limit: PageSize = 100
    offset: Count = 0


class _Rename(Params, frozen=True):
    title: Name | None


class _Identified(msgspec.Struct, frozen=True):
    id: str = ""


_ID = msgspec.json.Decoder(_Identified)
_POST = msgspec.json.Decoder(ChatPost)
_MESSAGE = msgspec.json.Decoder(UiMessage)
_RENAME = msgspec.json.Decoder(_Rename)


async def post(request: HttpRequest) -> None:
    """Send, edit, regenerate or decide an approval, and stream the reply."""
    body = request.read(_POST)
    key, message = _key(request, body.id), _message_of(body)
    if message.role != "user":
        await _decide(request, key, message)
        return
    is_edit = body.trigger == "submit-message" and body.message_id == message.id
    is_again = is_edit or body.trigger == "regenerate-message"
    # A client also "regenerates" a message whose first POST failed, and so was never stored.
    stored = await _find_message(request, key, message.id) if is_again else None
    run_id = message.id
    if stored or is_edit:
        run_id = ui_messages.run_id_again(message.id, request.call.runtime.clock.new_id())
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
        stream = ReplyStream(request, [Watched(run, watch)])
        await (stream.replay() if run.repeated else stream.send_new())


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
        await ReplyStream(request, [Watched(run, watch)]).replay()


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


async def _decide(request: HttpRequest, key: str, message: UiMessage) -> None:
    """Settle the approvals that the client has answered. Only ids and verdicts are read."""
    answered = (part.approval for part in message.parts if part.state == "approval-responded")
    decisions = [each for each in answered if each and each.approved is not None][:MAX_OPEN]
    if not decisions:
        raise InvalidRequestError("The message is not the user's, and answers no approval request.")
    approvals, runs = Approvals(request.call, key), list[Watched]()
    with ExitStack() as watching:
        for decision in {each.id: each for each in decisions}.values():
            wait = await approvals.find(decision.id)
            reply_id = wait and ui_messages.reply_id_of(await approvals.first_run(wait.run_id))
            if not wait or reply_id != message.id:
                raise InvalidRequestError(f"That message has no approval request {decision.id!r}.")
            watch = watching.enter_context(request.watches.watch(key, wait.follow_up_id))
            if decision.approved:
                await dispatch.invoke(request.call, "waits.approve", Approve(id=wait.id))
            else:
                denial = Deny(id=wait.id, reason=decision.reason)
                await dispatch.invoke(request.call, "waits.deny", denial)
            if not (run := await request.call.find_run(wait.follow_up_id, key)):
                raise InvalidRequestError(f"{wait.id} was decided over a day ago. Reload the chat.")
            runs.append(Watched(run, watch))
        await ReplyStream(request, runs).carry_on()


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
    newest = (await call.history(session, 10)).entries  # Notes and summaries may follow a reply.
    if runs := asking_runs(session):
        return runs[0]
    run_id = next((e.run_id for e in reversed(newest) if e.message and e.run_id), None)
    return await call.find_run(run_id, session.key) if run_id else None


async def _answer(request: HttpRequest, method: str, params: Params) -> None:
    await request.exchange.respond_json(await dispatch.invoke(request.call, method, params))


def _key(request: HttpRequest, chat_id: str) -> str:
    if not _CHAT_ID.fullmatch(chat_id):
        raise InvalidRequestError("A chat's id has 1 to 128 letters, digits, '-', '_' or '.'.")
    call = request.call
    pattern = own_sessions.chat_pattern(call.caller.grant, call.config)
    return call.runtime.session(own_sessions.key_of(pattern, chat_id)).key


def _message_of(body: ChatPost) -> UiMessage:
    """The message that the request is about. An approval may be in one that is not the last."""
    if body.message:
        return body.message
    if not body.messages:
        raise InvalidRequestError("invalid request params: must have required property 'messages'")
    wanted = body.message_id if body.trigger == "submit-message" else None
    newest_first = map(bytes, reversed(body.messages))
    named = (it for it in newest_first if wanted in (None, read_params("message", it, _ID).id))
    return read_params("message", next(named, bytes(body.messages[-1])), _MESSAGE)


def _page(request: HttpRequest) -> _Page:
    try:
        return msgspec.convert(request.exchange.query, _Page, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"invalid query: {error}") from None
