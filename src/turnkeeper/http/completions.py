"""The routes under `/v1`: OpenAI's Chat Completions, with agents as models.

A request that names a session adds only its new message to that session, and its run goes on if
the client leaves. One that names none is answered from its own messages, and is stopped if the
client leaves.
"""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import replace

from turnkeeper.access import own_sessions
from turnkeeper.errors import InvalidRequestError, RunAbortedError, RunFailedError
from turnkeeper.http import open_webui, retries
from turnkeeper.http.completion_format import Answer, CompletionPost, error_of
from turnkeeper.http.exchange import HttpError
from turnkeeper.http.request import HttpRequest
from turnkeeper.http.retries import Attempt
from turnkeeper.http.run_watch import RunWatch
from turnkeeper.methods import chat, dispatch
from turnkeeper.methods.call import Call
from turnkeeper.protocol.messages import Json
from turnkeeper.protocol.params import sessions
from turnkeeper.protocol.params.chat import ChatEdit, ChatHistory, ChatSend, Person
from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.handles.run import Run
from turnkeeper.sessions import keys
from turnkeeper.transcript.history import History

_POST = msgspec.json.Decoder(CompletionPost)
_MODEL = re.compile(r"(?:(?:openclaw|turnkeeper|agent)(?:[/:]|$))?(.*)", re.DOTALL)
_RESERVED_KEYS = ("subagent:", "cron:", "acp:")
_RECENT_ENTRIES = 200


async def post(request: HttpRequest) -> None:
    """`POST /v1/chat/completions`, streamed or not."""
    body = request.read(_POST)
    body.check()
    agent_id = _agent_id(request, request.exchange.headers.get("x-openclaw-agent-id") or body.model)
    key = _session_key(request, body, agent_id)
    if key is None or open_webui.CHAT_HEADER not in request.exchange.headers:
        recent = None
    else:
        recent = await _recent(request, key)
    if recent and open_webui.is_task(body, request.exchange.headers, bool(recent.entries)):
        await _answer_alone(request, body, agent_id, with_tools=False)
    elif key is None:
        await _answer_alone(request, body, agent_id, with_tools=True)
    else:
        await _answer_in_session(request, body, key, recent)


async def models(request: HttpRequest) -> None:
    """`GET /v1/models`: the agents that the caller can reach, under OpenClaw's names for them."""
    ids = ["openclaw", "openclaw/default", *(f"openclaw/{id_}" for id_ in await _agents(request))]
    await request.exchange.respond_json(
        {"object": "list", "data": [_model(request, i) for i in ids]}
    )


async def model(request: HttpRequest) -> None:
    await _agents(request)
    _agent_id(request, request.name)
    await request.exchange.respond_json(_model(request, request.name))


async def _answer_in_session(
    request: HttpRequest, body: CompletionPost, key: str, recent: History | None
) -> None:
    attempt, is_retry = await _attempt(request, key)
    send = _message(request, body, key, attempt.run_id)
    run = await _earlier_run(request, send) if is_retry or recent else None
    replaced = recent and open_webui.replaced_entry(body, request.exchange.headers, recent)
    with request.watches.watch(key, attempt.run_id) as watch:
        if run:
            watch.text = run.text
        elif replaced:
            edit = ChatEdit.of(send, replaced.id)
            run = await request.as_method("chat.edit", edit, chat.edit_message)
        else:
            run = await request.as_method("chat.send", send, chat.send_message)
        await _respond(request, body, watch, partial(_wait_for_answer, request.call, run, watch))


async def _wait_for_answer(call: Call, run: Run, watch: RunWatch) -> None:
    """A message that was collected or steered into another's turn gets that turn's reply."""
    outcome = await run.outcome()
    if leader := outcome.answered_by and await call.find_run(outcome.answered_by, run.session_key):
        outcome = await leader.outcome()
    watch.end(outcome)


async def _answer_alone(
    request: HttpRequest, body: CompletionPost, agent_id: str, *, with_tools: bool
) -> None:
    """A retry carries on from the earlier attempt's last tool result, so no tool runs twice."""
    attempt, _ = await _attempt(request, None)
    key = _own_key(request, f"openai:{attempt.run_id[-36:]}", agent_id)
    earlier, watch = body.earlier_messages(), RunWatch(attempt.run_id)
    send = _message(request, body, key, attempt.run_id)
    # The gate is shown all of the text, because all of it is sent to the model.
    whole = replace(send, message="\n".join(each.text for each in body.conversation))

    async def answer(call: Call, params: ChatSend) -> None:
        one_off = attempt.one_off = attempt.one_off or call.runtime._one_off(
            key, attempt.run_id, with_tools=with_tools
        )
        asked = one_off.check(chat.request_of(call, replace(params, message=send.message)))

        async def work() -> None:
            watch.end(await one_off.answer(earlier, asked, watch.show))

        async with call.turn_without_a_session(key, replace(asked, text=params.message)):
            await _respond(request, body, watch, work)

    await request.as_method("chat.send", whole, answer)


async def _respond(
    request: HttpRequest,
    body: CompletionPost,
    watch: RunWatch,
    work: Callable[[], Awaitable[None]],
) -> None:
    """Answer with what `watch` sees. `work` gives it the outcome, and ends with the response."""
    exchange, call = request.exchange, request.call
    answer = Answer(watch.run_id, body.model or "openclaw", call.now_ms() // 1000)
    async with exchange.while_connected() as nursery:
        nursery.start_soon(work)
        if body.stream:
            await exchange.start_events()
            await _stream(request, body, watch, answer)
            return
        outcome = await watch.wait_for_outcome()
        if error := _failure(outcome):
            exchange.add_header("x-should-retry", "false")  # A retry would get the same outcome.
            raise error
        await exchange.respond_json(answer.whole(outcome))


async def _stream(
    request: HttpRequest, body: CompletionPost, watch: RunWatch, answer: Answer
) -> None:
    """This protocol cannot take text back, so text that starts again ends the stream."""
    exchange, sent = request.exchange, ""
    chunks = [answer.chunk({"role": "assistant", "content": ""})]
    while True:
        outcome = await watch.wait()
        text = outcome.text if outcome and outcome.status == "reply" else watch.text
        error = outcome and _failure(outcome)
        could_go_on = sent.startswith(text) and not (watch.parked or outcome)
        is_silenced = outcome and outcome.status == "silence"
        if not (error or is_silenced or text.startswith(sent) or could_go_on):
            why = "The model failed in the middle of its reply, and what was sent is not whole."
            error = RunFailedError("interrupted", why)
        if error:
            failure = dispatch.refusal(request.call, "chat.send", error)
            return await exchange.end_events([error_of(failure, HTTPStatus.BAD_GATEWAY)])
        if len(text) > len(sent) and not is_silenced:
            chunks.append(answer.chunk({"content": text[len(sent) :]}))
            sent = text
        if outcome:
            return await exchange.end_events(
                chunks + answer.last_chunks(outcome, body.stream_options)
            )
        await exchange.write_events(chunks)
        chunks = []


def _failure(outcome: Outcome) -> RunFailedError | None:
    if outcome.status == "error":
        return RunFailedError(outcome.error_kind or "internal", outcome.text)
    return RunAbortedError() if outcome.status == "aborted" else None


def _message(request: HttpRequest, body: CompletionPost, key: str, run_id: str) -> ChatSend:
    """The new message. What an end user may not set, such as instructions, is left out for them."""
    new, headers = body.new_messages, request.exchange.headers
    person = headers.get(open_webui.USER_HEADER) or body.user
    operators: dict[str, Any] = {
        "sender": Person(_checked(person, "A user's id")) if person else None,
        "extra_system_prompt": body.instructions,
        "model": headers.get("x-openclaw-model"),
        "temperature": body.temperature,
        "max_output_tokens": body.max_completion_tokens or body.max_tokens,
        "output_schema": body.output_schema,
    }
    return ChatSend(
        "\n\n".join(each.text for each in new),
        run_id,
        key,
        attachments=tuple(file for each in new for file in each.attachments),
        **request.call.hub.gate.settable(request.call.caller.grant, "chat.send", operators),
    )


async def _attempt(request: HttpRequest, key: str | None) -> tuple[Attempt, bool]:
    """The attempt that this request begins or repeats, and whether it may be a repeat."""
    exchange, token = request.exchange, request.call.caller.grant.token
    given = exchange.headers.get("idempotency-key")
    if given and key:
        return Attempt(_checked(given, "An idempotency key")), False
    body = exchange.body + (given or "").encode(errors="replace")
    digest = retries.digest_of(token.id if token else "", key, body)
    if given or exchange.headers.get("x-stainless-retry-count", "0") != "0":
        if earlier := request.retries.find(digest):
            return earlier, True
        if key and (run_id := await _stored_run_id(request, key, digest)):
            return request.retries.note(digest, run_id), True
    run_id = retries.run_id_start(digest) + request.call.runtime.clock.new_id()
    return request.retries.note(digest, run_id), False


async def _stored_run_id(request: HttpRequest, key: str, digest: str) -> str | None:
    """The latest run for `digest` that another gateway, or an earlier process, accepted."""
    session, start = request.call.session(key), retries.run_id_start(digest)
    entries = (await _recent(request, key)).entries
    since = request.call.now_ms() - retries.WINDOW_SECONDS * 1000
    ids = [e.run_id or "" for e in entries if e.message and e.message.timestamp >= since]
    ids += [run.id for run in session.active_runs()]
    return next((run_id for run_id in reversed(ids) if run_id.startswith(start)), None)


async def _earlier_run(request: HttpRequest, send: ChatSend) -> Run | None:
    """The run that an earlier attempt began, as a message or as an edit."""
    assert send.session_key
    params = ChatHistory(session_key=send.session_key)
    return await request.as_method(
        "chat.history",
        params,
        lambda call, _: call.find_run(send.idempotency_key, send.session_key),
    )


async def _recent(request: HttpRequest, key: str) -> History:
    params = ChatHistory(session_key=key, limit=_RECENT_ENTRIES)
    return await request.as_method(
        "chat.history", params, lambda call, _: call.history(call.session(key), _RECENT_ENTRIES)
    )


def _session_key(request: HttpRequest, body: CompletionPost, agent_id: str) -> str | None:
    """The session that the request names: as OpenClaw chooses it, or by Open WebUI's header."""
    headers = request.exchange.headers
    if named := headers.get("x-openclaw-session-key"):
        has_agent = named.strip().lower().startswith("agent:")
        key = request.call.session(named, None if has_agent else agent_id).key
        if keys.name_of(key).startswith(_RESERVED_KEYS):
            raise InvalidRequestError(f"A session key must not start with any of {_RESERVED_KEYS}.")
        return key
    if chat_id := headers.get(open_webui.CHAT_HEADER):
        return _own_key(request, f"openwebui:{chat_id}", agent_id)
    return _own_key(request, f"openai-user:{body.user}", agent_id) if body.user else None


def _own_key(request: HttpRequest, name: str, agent_id: str) -> str:
    pattern = own_sessions.pattern(request.call.caller.grant, agent_id)
    return request.call.session(own_sessions.key_of(pattern, name)).key


def _agent_id(request: HttpRequest, model_name: str | None) -> str:
    call = request.call
    reachable = own_sessions.agent_ids(call.caller.grant, call.config)
    match = _MODEL.fullmatch((model_name or "").strip().lower())
    name = match[1] if match else ""
    if name in ("", "default") and name not in reachable and reachable:
        return reachable[0]
    if name not in reachable:
        why = f"The model {(model_name or '')[:100]!r} does not exist. GET /v1/models lists them."
        raise HttpError(HTTPStatus.NOT_FOUND, why, "model_not_found")
    return name


async def _agents(request: HttpRequest) -> list[str]:
    async def reachable(call: Call, params: sessions.List) -> list[str]:
        return own_sessions.agent_ids(call.caller.grant, call.config)

    return await request.as_method("sessions.list", sessions.List(), reachable)


def _model(request: HttpRequest, model_id: str) -> Json:
    created = request.call.runtime.started_at // 1000
    return {"id": model_id, "object": "model", "created": created, "owned_by": "turnkeeper"}


def _checked(name: str, what: str) -> str:
    if len(name) > 512 or not name.isprintable():
        raise InvalidRequestError(f"{what} has at most 512 printable characters.")
    return name
