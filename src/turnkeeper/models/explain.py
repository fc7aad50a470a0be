"""Errors for people: which model, where, why, and what to set. Never a credential."""

import re

from turnkeeper import jsontext
from turnkeeper.errors import ModelError, ModelFault
from turnkeeper.models.classify import Fault
from turnkeeper.models.model import ModelInfo
from turnkeeper.models.providers import Endpoint

_MAX_CHARS = 500
_KEY_LIKE = r"\bsk-[\w*.-]{6,}|(?<=Bearer )[\w.~+/=-]{12,}"
_HEADLINES: dict[ModelFault, str] = {
    "overflow": "cannot take a request this long",
    "rate_limit": "is over its rate limit",
    "overloaded": "is overloaded",
    "server_error": "failed",
    "timeout": "timed out",
    "unreachable": "is unreachable",
    "auth": "refused the API key",
    "billing": "is out of credit",
    "model_not_found": "was not found",
    "bad_request": "refused the request",
    "empty_reply": "gave an empty reply",
}


def explain(fault: Fault, info: ModelInfo, endpoint: Endpoint) -> ModelError:
    status = f" (HTTP {fault.status})" if fault.status else ""
    headline = f"{info.ref} at {endpoint.authority} {_HEADLINES[fault.kind]}{status}"
    cause = _presentable(fault.text, endpoint.secrets).rstrip(". ")
    message = f"{headline}: {cause}." if cause else f"{headline}."
    return ModelError(
        fault.kind,
        f"{message} {_advice(fault, info, endpoint)}".rstrip(),
        retry_after_seconds=fault.retry_after_seconds,
        waiting_helps=fault.waiting_helps,
        attempted_tokens=fault.attempted_tokens,
        limit_tokens=fault.limit_tokens,
        input_tokens=fault.input_tokens,
        output_tokens=fault.output_tokens,
        filtered=fault.filtered,
    )


def _advice(fault: Fault, info: ModelInfo, endpoint: Endpoint) -> str:
    block = f"models.providers.{info.provider}"
    match fault.kind:
        case "auth":
            return f"{'Check' if endpoint.api_key else 'Set'} {endpoint.key_setting}."
        case "billing":
            return "Top up the account, or choose another model."
        case "unreachable":
            return f"Check that the server is running, and {block}.baseUrl."
        case "model_not_found" if info.api == "ollama":
            return f"Run `ollama pull {info.id}`."
        case "model_not_found":
            return f"Check the model's id, and {block}.baseUrl."
        case "timeout" if fault.status is None:
            return f"To wait longer, set {block}.timeoutSeconds."
        case "rate_limit" if not fault.waiting_helps:
            return "The account's limit is too low for this request: raise it, or change model."
        case "bad_request" if fault.refused == "output":
            return f"Lower the model's maxTokens in {block}.models."
        case "bad_request" if fault.refused == "default_thinking":
            return f'Set {block}.api to "openai-responses".'
        case "bad_request" if fault.refused == "tools":
            return "This agent has tools of its own, so choose a model that can call them."
    return ""


def _presentable(text: str, secrets: tuple[str, ...]) -> str:
    """One line with no secret and no control character, cut only after the secrets are gone."""
    for secret in secrets:
        # Local servers are given keys such as `x`, which also occur inside words.
        edge = r"\b" if len(secret) < 8 and secret.isalnum() else ""
        text = re.sub(f"{edge}{re.escape(secret)}{edge}", "[redacted]", text)
    text = re.sub(_KEY_LIKE, "[redacted]", jsontext.well_formed(text))
    text = "".join(char if char.isprintable() else " " for char in text[: _MAX_CHARS + 1])
    return text if len(text) <= _MAX_CHARS else f"{text[:_MAX_CHARS]}…"
