"""The handlers of `chat.*`."""

from functools import partial

from msgspec import to_builtins
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.errors import InvalidRequestError
from turnkeeper.methods.agents import agents_list, commands_list, models_list
from turnkeeper.methods.call import Call
from turnkeeper.methods.submission import aborted, acknowledgement, model_ref, start_run, submit
from turnkeeper.protocol.attachments import blocks_of
from turnkeeper.protocol.frames import MAX_FRAME_BYTES
from turnkeeper.protocol.messages import Json, message_of, page_of
from turnkeeper.protocol.params import Params
from turnkeeper.protocol.params.chat import (
    ChatAbort,
    ChatEdit,
    ChatHistory,
    ChatInject,
    ChatPending,
    ChatRegenerate,
    ChatRetry,
    ChatSay,
    ChatSend,
    MessageGet,
)
from turnkeeper.protocol.params.system import Commands, Models, OfAgent
from turnkeeper.protocol.rows import defaults_of, in_flight, parked_of, row_of
from turnkeeper.runs.record import Request
from turnkeeper.runtime.actor.edits import Change
from turnkeeper.runtime.handles.run import Run
from turnkeeper.runtime.handles.session import Session
from turnkeeper.transcript.messages import Sender

_ENVELOPE_BYTES = 8192


async def chat_send(call: Call, params: ChatSend) -> Json:
    """Send a message. Gives `{runId, status, sessionKey}` once the message is durable.

    `model` is for this run only, and needs admin.
    """
    return acknowledgement(await send_message(call, params))


async def send_message(call: Call, params: ChatSend) -> Run:
    """`chat.send`, for a transport that follows the run itself."""
    session, request = call.session(*params.target), request_of(call, params)
    return await submit(call, session, request, params.idempotency_key, params.commands_count)


def request_of(call: Call, params: ChatSend) -> Request:
    return Request(
        text=params.message,
        files=blocks_of(params.attachments),
        settings=params.settings,
        sender=Sender(params.sender.id, params.sender.name) if params.sender else None,
        metadata=params.metadata,
        route=params.inbound,
        respond=params.respond,
        thinking_level=params.thinking,
        timeout_seconds=params.timeout_ms / 1000 or None,
        resume_session_id=params.session_id,
        model=params.model and model_ref(call, call.session(*params.target), params.model),
        extra_instructions=params.extra_system_prompt,
    )


async def chat_say(call: Call, params: ChatSay) -> Json:
    """Send a colleague's reply: it is stored and delivered as the model's would be.

    Gives what `chat.send` does. To keep the model out, set `paused` with `sessions.patch`.
    """
    session, run_id = call.session(*params.target), params.idempotency_key
    sender = Sender(params.sender.id, params.sender.name) if params.sender else None
    say = partial(session.say, params.message, sender=sender, idempotency_key=run_id)
    return acknowledgement(await start_run(call, session, run_id, say))


async def chat_edit(call: Call, params: ChatEdit) -> Json:
    """Replace a person's message, and answer the new one. Gives what `chat.send` does.

    The old message and all after it are withdrawn, and earlier runs are aborted. Without
    `attachments` the old ones stay. With `by`, the old message must be from that sender.
    """
    return acknowledgement(await edit_message(call, params))


async def edit_message(call: Call, params: ChatEdit) -> Run:
    session, run_id = call.session(*params.target), params.idempotency_key
    files = None if params.attachments is None else blocks_of(params.attachments)
    change = Change(params.message_id, params.message, files, params.by)
    model = params.model and model_ref(call, session, params.model)
    instructions = params.extra_system_prompt
    options = Request(
        text="", model=model, extra_instructions=instructions, settings=params.settings
    )
    return await start_run(
        call, session, run_id, partial(session.resubmit, change, options, run_id)
    )


async def chat_regenerate(call: Call, params: ChatRegenerate) -> Json:
    """Have a person's message answered again, by default the last. Otherwise as `chat.edit`."""
    return acknowledgement(await regenerate_reply(call, params))


async def regenerate_reply(call: Call, params: ChatRegenerate) -> Run:
    session, run_id = call.session(*params.target), params.idempotency_key
    again = partial(session.regenerate, params.message_id, idempotency_key=run_id, by=params.by)
    return await start_run(call, session, run_id, again)


async def chat_abort(call: Call, params: ChatAbort) -> Json:
    """End one run, or all of a session's and any compaction. Gives `{aborted, runIds}`."""
    return aborted(await call.session(*params.target).abort(params.run_id))


async def chat_retry(call: Call, params: ChatRetry) -> Json:
    """Give the failed run `runId` a new one, which goes on from its last stored entry.

    Gives what `chat.send` does. It is refused once a later message has come.
    """
    session, new_id = call.session(*params.target), params.idempotency_key
    retry = partial(session.retry, params.run_id, idempotency_key=new_id)
    return acknowledgement(await start_run(call, session, new_id, retry))


async def chat_history(call: Call, params: ChatHistory) -> Json:
    """Read a page of messages, oldest first: of a past with `pastId`, or the page that has the
    message `around` in its middle. The answer has the `offset` and any `pastId` that were read.

    Gives `{messages, hasMore, nextOffset?, totalMessages?, sessionInfo, defaults, inFlightRun?}`.
    """
    session = call.session(*params.target)
    if params.around:
        params = await _centred(session, params, params.around)
    history = await call.history(session, params.limit, params.offset, params.past_id)
    offset = params.offset or 0
    messages = page_of(history.entries, params.max_chars, history.total and history.total - offset)
    has_more = history.has_more or len(messages) < len(history.entries)
    info, agent = call.info(session), call.config.agents.get(session.agent_id)
    page: Json = {
        "sessionKey": session.key,
        "messages": messages,
        "pastId": params.past_id,
        "offset": offset,
        "nextOffset": offset + len(messages) if has_more else None,
        "hasMore": has_more,
        "totalMessages": history.total,
        "sessionId": info.row.session_id or None,
        "defaults": defaults_of(call.runtime.models.describe(agent) if agent else None),
        "sessionInfo": row_of(info),
        "thinkingLevel": info.row.thinking_level or "off",
        "verboseLevel": info.row.verbose_level,
    }
    if runs := session.active_runs():
        page["inFlightRun"] = in_flight(runs[0])
    return {name: value for name, value in page.items() if value is not None}


async def chat_pending(call: Call, params: ChatPending) -> Json:
    """Show what the history does not yet. Gives `{session, runs, isCompacting, lockPid?}`.

    Each run is `{runId, status}`, with `text` and `sender` until its message is stored. One that is
    `running` may have `parked`; or `model`, `silentMs` and the failed calls as `setbacks: [{model,
    cause}]`. One that is `failed` has its `cause`. `lockPid` is another process with the lock.
    """
    session = call.session(*params.target)
    locks = await call.runtime.storage.foreign_locks([session.key])
    pending = await session.pending()
    runs = [
        to_builtins(run) | ({"parked": parked_of(run.parked)} if run.parked else {})
        for run in pending.runs
    ]
    row = row_of(call.info(session))
    answer = {"session": row, "runs": runs, "isCompacting": pending.is_compacting}
    return answer | ({"lockPid": locks[session.key]} if locks else {})


async def chat_startup(call: Call, params: ChatHistory) -> Json:
    """Gives what `chat.history` does, with `agentsList` and `metadata`."""
    return await chat_history(call, params) | {
        "agentsList": await agents_list(call, Params()),
        "metadata": await chat_metadata(call, OfAgent()),
    }


async def chat_metadata(call: Call, params: OfAgent) -> Json:
    """Gives `{models, commands}`."""
    return await models_list(call, Models()) | await commands_list(call, Commands())


async def chat_message_get(call: Call, params: MessageGet) -> Json:
    """Read one whole message, with its attachments.

    Gives `{ok, message}`, or `{ok: false, unavailableReason}`.
    """
    entry = await call.session(*params.target).entry(params.message_id, past_id=params.past_id)
    if entry is None or not call.shows(entry):
        return {"ok": False, "unavailableReason": "not_visible" if entry else "not_found"}
    message = message_of(entry, params.max_chars)
    if len(jsontext.encode(message)) > MAX_FRAME_BYTES - _ENVELOPE_BYTES:
        return {"ok": False, "unavailableReason": "oversized"}
    return {"ok": True, "message": message}


async def chat_inject(call: Call, params: ChatInject) -> Json:
    """Add a staff note, which no model is sent and no end user sees. Gives `{messageId}`."""
    session = await call.existing(params.target)
    entry = await session.inject(params.message, params.label)
    fields = {"message": entry.message, "messageId": entry.id}
    call.hub.run_events.aside(session.key, f"inject-{entry.id}", fields, entry)
    return {"ok": True, "messageId": entry.id}


async def _centred(session: Session, params: ChatHistory, message_id: str) -> ChatHistory:
    """`params` for the page that has the message in its middle."""
    if not (found := await session.locate(message_id)):
        raise InvalidRequestError(f"message not found: {message_id}")
    # A page has a limit in bytes too, and loses its oldest first. So long messages that follow
    # this one must not push it off.
    later = min(params.limit // 2, found.offset)
    page = await session.history(
        later + 1, found.offset - later, attachments=False, past_id=found.past_id
    )
    if len(page_of(page.entries, params.max_chars, page.total)) < len(page.entries):
        later = 0
    return replace(params, offset=found.offset - later, past_id=found.past_id)
