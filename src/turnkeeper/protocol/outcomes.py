"""How a run ended, in each of the forms that the protocol has for that."""

import msgspec

from turnkeeper.protocol.messages import Json, said, said_by_gateway
from turnkeeper.runs.record import Outcome
from turnkeeper.runtime.handles.info import SessionInfo


def terminal(outcome: Outcome) -> Json:
    """The fields of a run's last `chat` event."""
    text, ended_at = outcome.text, outcome.ended_at
    fields: Json
    match outcome.status:
        case "reply":
            message = (said if outcome.model else said_by_gateway)(text, ended_at)
            fields = {"state": "final", "message": message}
        case "silence":
            fields = {"state": "final", "answeredBy": outcome.answered_by}
        case "aborted":
            fields = {"state": "aborted", "message": said(text, ended_at) if text else None}
        case "error":
            fields = {"state": "error", "message": said(f"Error: {text}", ended_at)}
            fields |= {"errorMessage": text, "errorKind": outcome.error_kind}
    fields |= {"stopReason": _stop_reason(outcome), "messageId": outcome.message_id}
    fields |= {"leftOut": outcome.left_out or None, "waitIds": outcome.waits or None}
    return _present(fields | {"model": outcome.model, "usage": outcome.usage}) | _output(outcome)


def lifecycle_end(outcome: Outcome) -> Json:
    """The `data` of a run's last `agent` event."""
    failed, aborted = outcome.status == "error", outcome.status == "aborted"
    return _present(
        {
            "phase": "error" if failed else "end",
            "status": "cancelled" if aborted else None,
            "aborted": aborted,
            "error": outcome.text if failed else None,
            **_timing(outcome),
        }
    )


def repeated(outcome: Outcome | None) -> Json:
    """The answer to an idempotency key that is known."""
    if outcome is None:
        return {"status": "in_flight"}
    status, summary = {"aborted": ("timeout", "aborted"), "error": ("error", outcome.text)}.get(
        outcome.status, ("ok", "completed")
    )
    return {"status": status, "summary": summary, "endedAt": outcome.ended_at}


def waited(outcome: Outcome) -> Json:
    """The answer to `agent.wait`."""
    status = "ok" if outcome.status in ("reply", "silence") else "error"
    error = outcome.text if outcome.status == "error" else None
    return _present({"status": status, "error": error, **_timing(outcome)}) | _output(outcome)


def agent_result(outcome: Outcome, info: SessionInfo) -> Json:
    """The second response of `agent`, for a run that did not fail."""
    provider, _, model = (outcome.model or "").partition("/")
    agent_meta: Json = {"sessionId": info.row.session_id, "sessionFile": info.row.session_file}
    agent_meta |= {"provider": provider, "model": model, "contextTokens": info.row.context_tokens}
    if usage := outcome.usage:
        agent_meta["usage"] = {
            "input": usage.input,
            "output": usage.output,
            "cacheRead": usage.cache_read,
            "cacheWrite": usage.cache_write,
            "total": usage.prompt_tokens + usage.output,
        }
    meta = {
        "durationMs": outcome.ended_at - (outcome.started_at or outcome.ended_at),
        "agentMeta": agent_meta,
        "aborted": outcome.status == "aborted",
        "stopReason": _stop_reason(outcome),
    }
    payloads = [{"text": outcome.text, "mediaUrl": None}] if outcome.status == "reply" else []
    meta["finalAssistantVisibleText"] = outcome.text if payloads else ""
    return repeated(outcome) | {"result": {"payloads": payloads, "meta": meta, **_output(outcome)}}


def _output(outcome: Outcome) -> Json:
    """A typed answer may be `null`, so it is the key that says that there is one."""
    return {"output": msgspec.json.decode(outcome.text)} if outcome.output_type else {}


def _timing(outcome: Outcome) -> Json:
    times = {"startedAt": outcome.started_at, "endedAt": outcome.ended_at}
    return {**times, "stopReason": _stop_reason(outcome)}


def _stop_reason(outcome: Outcome) -> str | None:
    return {"aborted": "rpc", "error": "error"}.get(outcome.status, outcome.stop_reason)


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
